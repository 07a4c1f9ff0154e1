"""Keeps the coordinator's copy of the site's inventory current, by sending what has changed."""

import time
from collections import deque
from collections.abc import Callable
from hashlib import blake2b

from msgspec import DecodeError, json, msgpack
from msgspec.structs import asdict, replace
from nacl.utils import random

from edge_sdk.devices.measures import DAY
from edge_sdk.errors import FedwardError
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.link_budget import LinkBudget
from edge_sdk.gateway.pseudonyms import Pseudonyms
from edge_sdk.incidents.inventory import InventoryEntry, SharedDevice
from edge_sdk.protocol.envelope import CHUNK_BYTES
from edge_sdk.protocol.messages import MAX_DEVICE_BYTES, MAX_DEVICES, InventoryUpdate
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import Sharing
from edge_sdk.text import one_line

WITHDRAWAL = InventoryUpdate(b"", b"")
"""Has the coordinator delete its copy."""

TERMS_KEY, _SENT_KEY = "inventory terms", "inventory sent"
"""The first is stored while the coordinator may hold a copy."""

_HEARTBEATS_APART = 10
_LISTED_PEERS, _LISTED_ADDRESSES = 100, 16
_ENTRY_OVERHEAD = 16


class InventorySharer:
    """Use it from one thread. Each update is confirmed before the next is asked for.

    Args:
        terms: The sharing level and the fleet. A copy that was sent on others is withdrawn first.
        entries: Returns the inventory, or raises `FedwardError` if it cannot now. With None,
            the coordinator's copy is only withdrawn.
    """

    def __init__(
        self,
        level: Sharing,
        terms: str,
        entries: Callable[[], list[InventoryEntry]] | None,
        pseudonyms: Pseudonyms,
        link_budget: LinkBudget,
        database: GatewayDatabase,
        health: Health,
    ) -> None:
        self._level, self._terms, self._entries = level, terms, entries
        self._pseudonyms, self._link_budget = pseudonyms, link_budget
        self._database, self._health = database, health
        self._changes: deque[tuple[bytes, bytes]] = deque()
        self._due_at, self._confirmed_at = 0.0, -DAY
        self._must_withdraw = not entries or database.value(TERMS_KEY, terms) != terms
        self._saved = database.value(_SENT_KEY, b"")
        try:
            stored = msgpack.decode(self._saved, type=tuple[bytes, dict[bytes, bytes]])
        except DecodeError:  # there is none, or it is damaged: everything is sent again
            stored = b"", {}
        self._version, self._digests = stored

    @property
    def wait_s(self) -> float | None:
        return max(self._due_at - time.monotonic(), 0) if self._entries else None

    def next_update(self) -> InventoryUpdate | None:
        if self._must_withdraw:
            return WITHDRAWAL
        if not self._changes:
            if not self._entries or self.wait_s or not self._find_changes(self._entries):
                return None
            # An empty update each day tells the coordinator that its copy still holds.
            if not self._changes and time.monotonic() - self._confirmed_at < DAY:
                return None
        page: list[tuple[bytes, bytes]] = []
        size = 0
        while self._changes and len(page) < MAX_DEVICES and size < CHUNK_BYTES - MAX_DEVICE_BYTES:
            page.append(self._changes.popleft())
            size += len(page[-1][1]) + _ENTRY_OVERHEAD
        if not self._link_budget.affords_inventory(size):
            self._changes.clear()
            message = "the inventory is not shared now: the monthly link budget is nearly used up"
            self._health.raise_alarm("inventory", message)
            return None
        self._health.clear_alarm("inventory")
        self._database.put("state", TERMS_KEY, self._terms)
        return InventoryUpdate(self._version, random(8), tuple(page))

    def confirm(self, update: InventoryUpdate, held: bytes) -> None:
        """`held` is the version of the coordinator's copy, after it received the update."""
        if update is WITHDRAWAL:
            self._database.put("state", TERMS_KEY)
        if update is WITHDRAWAL or held != update.version:
            # One end was restored from a backup, or the copy has expired.
            self._version, self._digests, self._must_withdraw = b"", {}, False
            self._changes.clear()
            if update is WITHDRAWAL or update.base:
                self._due_at, self._confirmed_at = 0.0, -DAY
        else:
            self._version, self._confirmed_at = held, time.monotonic()
            for key, entry in update.devices:
                if entry:
                    self._digests[key] = _digest(entry)
                else:
                    del self._digests[key]
        if not self._changes:
            self.save()

    def save(self, *, final: bool = False) -> None:
        """If it is not saved, a crash costs only a full transfer."""
        stored = msgpack.encode((self._version, self._digests))
        if stored != self._saved and (final or self._database.has_flash_for(len(stored))):
            self._database.put("state", _SENT_KEY, stored)
            self._saved = stored

    def _find_changes(self, read: Callable[[], list[InventoryEntry]]) -> bool:
        self._due_at = time.monotonic() + _HEARTBEATS_APART * self._link_budget.heartbeat_s
        try:
            entries = read()
        except FedwardError as error:
            self._health.raise_alarm("inventory", f"the inventory is not shared now: {error}")
            return False
        self._health.clear_alarm("inventory")
        current: dict[bytes, bytes] = {}
        for entry in entries:
            identity = entry.mac or next(iter(entry.addresses), entry.name)
            while (key := self._pseudonyms.device_key(identity)) in current:
                identity += f" {entry.name} {entry.addresses}"
            current[key] = self._encode(entry)
        self._changes.extend((key, b"") for key in self._digests if key not in current)
        self._changes.extend(
            (key, text) for key, text in current.items() if self._digests.get(key) != _digest(text)
        )
        return True

    def _encode(self, entry: InventoryEntry) -> bytes:
        fields = asdict(entry)
        for name, value in fields.items():
            if isinstance(value, str | list):
                fields[name] = (
                    one_line(value) if isinstance(value, str) else [*map(one_line, value)]
                )
        device = SharedDevice(**fields, peers=len(entry.talks_to))
        del device.addresses[_LISTED_ADDRESSES:], device.talks_to[_LISTED_PEERS:]
        device.labels = [each for each in (device.name, device.mac) if each]
        # Otherwise every active device would change between any two updates.
        if time.time() - device.last_seen < DAY:
            device.last_seen = 0
        if self._level != "full":
            device = self._pseudonyms.pseudonymise_device(device)
        while len(text := json.encode(device)) > MAX_DEVICE_BYTES and device.talks_to:
            device = replace(device, talks_to=device.talks_to[: len(device.talks_to) // 2])
        return text[:MAX_DEVICE_BYTES]


def _digest(entry: bytes) -> bytes:
    return blake2b(entry, digest_size=8).digest()
