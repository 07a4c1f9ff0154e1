"""The devices of the sites that share their inventory."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec import DecodeError, Struct, json

from coordinator.store.run_time import RunTime
from coordinator.store.schema import Store
from edge_sdk.errors import InputError
from edge_sdk.flows.limits import MAX_SECONDS
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.inventory import SharedDevice
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.protocol.messages import InventoryUpdate
from edge_sdk.text import MAX_TEXT, in_prose
from edge_sdk.trust.refusal import RefusedError

KEPT_DAYS, KEPT_CHANGES = 30, 20
KEPT_DEVICES, KEPT_BYTES = 25_000, 32_000_000  # per gateway
_MOST_WORDS = 8
_COLUMNS = "gateway, lower(hex(key)), entry, changes, time"
_ORDER = "ORDER BY findings DESC, label, gateway, key"  # that of the index which covers a search

_Changes = list[tuple[float, str]]


class FleetDevice(Struct, frozen=True):
    """Its texts come from a site's network, so a page must escape them.

    Attributes:
        changes: How its entry has changed, and when the coordinator heard of it. Newest first.
        updated: When its gateway last confirmed the inventory.
    """

    gateway: str
    key: str
    device: SharedDevice
    changes: _Changes
    updated: float


class DeviceFilter(Struct):
    """A device must match all that is given, and each word of `find`."""

    find: str = ""
    gateway: str = ""
    findings: bool = False

    def sql(self) -> tuple[str, list[str]]:
        words = self.find.casefold().split()
        if len(words) > _MOST_WORDS:
            raise InputError(f"search for at most {_MOST_WORDS} words")
        tests = ["instr(words, ?)"] * len(words) + ["+gateway = ?"] * bool(self.gateway)
        tests += ["findings > 0"] * self.findings
        return " AND ".join(tests) or "1", [*words, *filter(None, [self.gateway])]


class Inventories(Store):
    def sites(self) -> int:
        return self._number("SELECT count(*) FROM inventories")

    def count(self, only: DeviceFilter) -> int:
        where, values = only.sql()
        return self._number(f"SELECT count(*) FROM devices WHERE {where}", *values)

    def find(self, only: DeviceFilter, count: int = -1, offset: int = 0) -> list[FleetDevice]:
        """Those with the most findings first, and then by name."""
        where, values = only.sql()
        page = f"SELECT rowid FROM devices WHERE {where} {_ORDER} LIMIT ? OFFSET ?"
        return self._devices(f"devices.rowid IN ({page}) {_ORDER}", *values, count, offset)

    def page(self, only: DeviceFilter, size: int, number: int) -> tuple[int, list[FleetDevice]]:
        """How many match, and those on that page or the nearest. A search reads the table once."""
        where, values = only.sql()
        query = f"SELECT rowid FROM devices WHERE {where} {_ORDER}"
        with self._snapshot():
            found = self._rows(query, *values) if only.find else None
            count = self.count(only) if found is None else len(found)
            start = size * max(min(number - 1, (count - 1) // size), 0)
            if found is None:
                return count, self.find(only, size, start)
            chosen = ",".join(str(row) for (row,) in found[start : start + size])
            return count, self._devices(f"devices.rowid IN ({chosen}) {_ORDER}")

    def get(self, gateway: str, key: str) -> FleetDevice:
        """Raises `InputError` if there is no such device."""
        with suppress(ValueError, IndexError):
            return self._devices("gateway = ? AND key = ?", gateway, bytes.fromhex(key))[0]
        raise InputError("no site shares such a device now")

    def incidents_of(self, it: FleetDevice, most: int) -> list[tuple[int, Incident]]:
        """The latest shared incidents with this device at either end, each with its case."""
        names = list({*it.device.labels, *it.device.addresses})
        mentions = " OR ".join(["instr(incident, ?)"] * len(names)) or "0"
        serials = self._rows(
            f"SELECT serial FROM shared WHERE gateway = ? AND ({mentions}) ORDER BY serial DESC",
            it.gateway,
            *map(json.encode, names),
        )
        found = []
        for (serial,) in serials:
            query = "SELECT case_id, incident FROM shared WHERE serial = ?"
            for case, text in self._rows(query, serial):
                incident = json.decode(text, type=Incident)
                # Not by its `addresses`: a lease may since have given those to another device.
                if not {incident.host, *incident.devices, *incident.peers}.isdisjoint(names):
                    found.append((case, incident))
            if len(found) >= most:
                break
        return found

    def apply(self, gateway: str, update: InventoryUpdate) -> tuple[bytes, list[RefusedError]]:
        """Returns the version now held, and what was refused.

        An update that follows another version than the stored one changes nothing.
        """
        now, refused = time.time(), []
        with self._ledger.transaction() as database:
            query = "SELECT version FROM inventories WHERE gateway = ?"
            (held,) = database.execute(query, (gateway,)).fetchone() or (b"",)
            if held == update.version or update.base not in (b"", held):
                return held, []
            if not update.base:
                _delete(database, gateway)
            if update.version:
                row = gateway, update.version, now
                database.execute("REPLACE INTO inventories VALUES (?, ?, ?)", row)
                refused = list(_store(database, gateway, update, now))
        if held and not update.base:
            self._ledger.erase_deleted_rows()
        return update.version, refused

    def expire(self, run_time: RunTime) -> None:
        """Delete the inventories of gateways that have gone, such as revoked ones."""
        query = "SELECT gateway FROM inventories WHERE time < ?"
        oldest = min(run_time.ago(KEPT_DAYS).time, time.time() - KEPT_DAYS * DAY_S)
        for (gateway,) in self._rows(query, oldest):
            self.apply(gateway, InventoryUpdate(b"", b""))

    def _devices(self, where: str, *values: object) -> list[FleetDevice]:
        query = (
            f"SELECT {_COLUMNS} FROM devices CROSS JOIN inventories USING (gateway) WHERE {where}"
        )
        return [
            FleetDevice(gateway, key, _DEVICE.decode(entry), _CHANGES.decode(changes), updated)
            for gateway, key, entry, changes, updated in self._rows(query, *values)
        ]


_DEVICE, _CHANGES = json.Decoder(SharedDevice), json.Decoder(_Changes)


def _delete(database: sqlite3.Connection, gateway: str) -> None:
    for table in "devices", "inventories":
        database.execute(f"DELETE FROM {table} WHERE gateway = ?", (gateway,))


def _store(
    database: sqlite3.Connection, gateway: str, update: InventoryUpdate, now: float
) -> Iterator[RefusedError]:
    execute, this = database.execute, "FROM devices WHERE gateway = ? AND key = ?"
    totals = "SELECT count(*), total(length(entry)) FROM devices WHERE gateway = ?"
    count, size = execute(totals, (gateway,)).fetchone()
    for key, entry in update.devices:
        if old := execute(f"SELECT entry, changes {this}", (gateway, key)).fetchone():
            execute(f"DELETE {this}", (gateway, key))
            count, size = count - 1, size - len(old[0])
        if not entry:
            continue
        if not (device := _validated(entry)):
            yield RefusedError("malformed", f"an invalid device from {gateway}")
        elif count >= KEPT_DEVICES or size + len(entry) > KEPT_BYTES:
            yield RefusedError("unsaved", f"the inventory of {gateway} is too large")
        else:
            changes: _Changes = []
            if old:
                latest = [(now, each) for each in _differences(_DEVICE.decode(old[0]), device)]
                changes = [*latest, *_CHANGES.decode(old[1])][:KEPT_CHANGES]
            texts = device.name, device.mac, device.type, device.vendor, device.location
            words = " ".join([gateway, *texts, device.owner, *device.addresses, *device.talks_to])
            index = len(device.findings), device.label.casefold(), words.casefold()
            row = gateway, key, *index, entry, json.encode(changes)
            execute("INSERT INTO devices VALUES (?,?,?,?,?,?,?)", row)
            count, size = count + 1, size + len(entry)


def _validated(untrusted: bytes) -> SharedDevice | None:
    with suppress(DecodeError, UnicodeDecodeError, RecursionError):
        it = _DEVICE.decode(untrusted)
        is_timely = all(abs(each) <= 2 * MAX_SECONDS for each in (it.first_seen, it.last_seen))
        if is_timely and len(it.labels) + len(it.addresses) <= 32:
            return it
    return None


def _differences(old: SharedDevice, new: SharedDevice) -> Iterator[str]:
    for what, before, after in (
        ("name", old.name, new.name),
        ("type", old.type, new.type),
        ("address", in_prose(old.addresses[:1]), in_prose(new.addresses[:1])),
    ):
        if before != after:
            yield f"its {what} changed from {before or 'none'} to {after or 'none'}"[: 3 * MAX_TEXT]
    # In a list that was cut short, an old peer can come into view.
    is_whole = old.peers <= len(old.talks_to)
    if is_whole and (peers := sorted(set(new.talks_to) - set(old.talks_to))):
        yield f"it began to call {in_prose(peers, 3)}"[: 3 * MAX_TEXT]
