"""Holds the devices and their behaviours, and keeps the numbers of both bounded."""

from collections import defaultdict
from itertools import compress
from typing import Any
from zlib import crc32

import numpy as np
from msgspec import Struct

from edge_sdk.devices.addresses import HomeNetworks, Scope
from edge_sdk.devices.attribution import AddressTracker, SeenIn
from edge_sdk.devices.behaviours import (
    Behaviour,
    Repertoire,
    Standing,
)
from edge_sdk.devices.fleet_knowledge import FleetKnowledge, Prevalence
from edge_sdk.devices.identity import DeviceEvent, DeviceTable, KnownDevice
from edge_sdk.devices.measures import ANSWER_BYTES, BLANK_BEHAVIOUR, SHARED_COUNTERS
from edge_sdk.devices.running import SlotTable

MAX_DEVICES = 20_000
"""Confirmed ones. Past it, a new device is guarded by the detector alone."""

_MAX_UNCONFIRMED = 8192
_MAX_BEHAVIOURS = 250_000
# For each device. The second applies while the table is over `_MAX_BEHAVIOURS`.
_UNLEARNED_EACH = (256, 16)
_LEARNED_EACH = 512
_SPARE_KEYS = 16_384
CONFIRMED_AFTER_S = 60


class Profile(Struct):
    """One device's behaviours.

    Attributes:
        networks: For each Internet network, the named peer that it served. It names the flows
            whose look-up the sensor missed.
        looked_up: The named peers that came from DNS, and not only from what the device sent.
        clients: For each service that it offers, the keys of its first few clients.
    """

    slots: dict[Behaviour, int] = {}
    networks: dict[str, str] = {}
    clients: dict[tuple[str, int], list[str]] = {}
    domains: list[int] = []  # checksums, while it is learned
    looked_up: list[str] = []
    repertoire: Repertoire | None = None


class Catalogue:
    """The devices and their behaviours. Times named `clock` are on the baseline's clock.

    Attributes:
        nobody: Stands in for the device where neither end of a flow is one. Its learning period
            is the site's: until that ends, no device is reported as new.
        fleet: What each type of device does elsewhere. Any thread may replace it.
        filed: The slot for each combination of addresses, name and port that came lately.
        forgotten: Behaviours that were dropped to stay within the limits.
        forgotten_hosts: Unconfirmed devices, likewise.
    """

    def __init__(self, home: HomeNetworks, period_s: float) -> None:
        self.home, self.period_s = home, period_s
        self.devices = DeviceTable()
        self.attribution = AddressTracker(self.devices)
        self.table = SlotTable(BLANK_BEHAVIOUR)
        self.table.take()  # so that no behaviour has slot 0, which stands for none
        self.behaviours: dict[int, Behaviour] = {}
        self.profiles: defaultdict[KnownDevice, Profile] = defaultdict(Profile)
        self.nobody = self.devices.add("", 0, clock=0, period=period_s)
        self.fleet: FleetKnowledge | None = None
        self.forgotten = self.forgotten_hosts = 0
        self.filed: dict[tuple[Any, ...], int] = {}
        self._filed_for: defaultdict[int, list[tuple[Any, ...]]] = defaultdict(list)  # by device
        self._grown: set[KnownDevice] = set()

    def is_learning(self, device: KnownDevice, clock: float) -> bool:
        return bool(clock < self.devices.times.rows["learned_at"].item(device.slot))

    def learned(self, device: KnownDevice) -> list[Behaviour]:
        slots = self.profiles[device].slots
        known = self.table.rows["standing"][list(slots.values())] == Standing.KNOWN
        return [each for each in compress(slots, known.tolist()) if each.peer]

    def repertoire(self, device: KnownDevice) -> Repertoire:
        profile = self.profiles[device]
        if profile.repertoire is None:
            received = self.table.rows["largest"][:, 1]
            calls = ((each, n) for each, n in profile.slots.items() if each.proto == "tcp")
            dead = {each for each, slot in calls if received[slot] < ANSWER_BYTES}
            profile.repertoire = Repertoire.of(self.learned(device), profile.networks, dead)
        return profile.repertoire

    def prevalence(self, device: KnownDevice, behaviour: Behaviour) -> Prevalence:
        fleet = self.fleet
        return fleet.prevalence(self, device, behaviour) if fleet else Prevalence.UNKNOWN

    def add(self, device: KnownDevice, behaviour: Behaviour, **values: Any) -> int:
        slot = self.profiles[device].slots[behaviour] = self.table.take()
        self.behaviours[slot] = behaviour
        rows = self.table.rows
        rows["device"][slot] = device.slot
        for name, value in values.items():
            rows[name][slot] = value
        self._grown.add(device)
        return slot

    def add_many(self, device: KnownDevice, behaviours: list[Behaviour]) -> list[int]:
        """The caller fills in their rows."""
        slots = self.table.take_many(len(behaviours))
        self.profiles[device].slots.update(zip(behaviours, slots, strict=True))
        self.behaviours.update(zip(slots, behaviours, strict=True))
        self._grown.add(device)
        return slots

    def note_filed(self, key: tuple[Any, ...], slot: int, device: KnownDevice) -> None:
        self.filed[key] = slot
        self._filed_for[device.slot].append(key)

    def forget_filed(self) -> None:
        self.filed.clear()
        self._filed_for.clear()

    def drop(self, device: KnownDevice, behaviours: list[Behaviour]) -> None:
        profile = self.profiles[device]
        slots = list(map(profile.slots.pop, behaviours))
        for slot in slots:
            del self.behaviours[slot]
        self.table.free(slots)
        # Only its own, or one device's scan would have every device's flows worked out again.
        for key in self._filed_for.pop(device.slot, ()):
            self.filed.pop(key, None)

    def clear(self, device: KnownDevice) -> None:
        self.drop(device, list(self.profiles[device].slots))
        del self.profiles[device]
        self._grown.discard(device)

    def remove(self, device: KnownDevice) -> None:
        self.clear(device)
        self.devices.remove(device)

    def make_general_purpose(self, device: KnownDevice) -> None:
        """From now on its Internet peers are someone's browsing history, and are not kept."""
        profile, device.general_purpose = self.profiles[device], True
        profile.networks, profile.domains, profile.looked_up, profile.repertoire = {}, [], [], None
        for behaviour, slot in profile.slots.items():
            if behaviour.scope is Scope.INTERNET and not behaviour.inbound:
                self.table.rows["standing"][slot] = Standing.UNJUDGED

    def identify(
        self,
        address: str,
        mac: str,
        id_: str,
        ts: float,
        clock: float,
        evidence: SeenIn = SeenIn.FLOW,
    ) -> KnownDevice:
        """The device that uses this local address, which may be a new one."""
        if not (device := self.attribution.find(address, mac, id_, ts, evidence)):
            device = self.devices.add(address, ts, clock=clock, period=self.period_s)
            self.attribution.adopt(device, mac, id_, evidence)
            self._grown.add(device)
        return device

    def confirm(
        self, device: KnownDevice, ts: float, clock: float, *, conversed: bool = False
    ) -> bool:
        times = self.devices.times.rows
        if times["confirmed"][device.slot]:
            return True
        if not conversed and ts - device.first_seen < CONFIRMED_AFTER_S:
            return False
        if len(self.devices.by_slot) > MAX_DEVICES and times["confirmed"].sum() >= MAX_DEVICES:
            return False
        times["confirmed"][device.slot] = True
        if not (self.is_learning(self.nobody, clock) or self._has_served(device)):
            self.devices.events.append(DeviceEvent("new device", ts, device))
        return True

    def _has_served(self, device: KnownDevice) -> bool:
        """A resolver may answer throughout learning, and yet never hold a conversation."""
        rows = self.table.rows
        (slots,) = (rows["target"] == shared_counter(device.address)).nonzero()
        slots = slots[rows["standing"][slots] == Standing.KNOWN]
        slots = slots[rows["largest"][slots, 1] >= ANSWER_BYTES]
        older = slots[
            rows["created"][slots] < self.devices.times.rows["learned_at"][self.nobody.slot]
        ]
        return any(self.behaviours[slot].peer == device.key for slot in older.tolist())

    def make_room(self) -> None:
        """Between batches, since a slot must not change its meaning within one."""
        if len(self.filed) > _SPARE_KEYS + 2 * len(self.table):
            self.forget_filed()
        if not self._grown:
            return
        quota = _UNLEARNED_EACH[len(self.table) > _MAX_BEHAVIOURS]
        for device in self._grown:
            if len(self.profiles[device].slots) > quota:
                self._trim(device, 16 * quota if device is self.nobody else quota)
        self._grown.clear()
        times = self.devices.times.rows
        if len(self.devices.by_slot) - np.count_nonzero(times["confirmed"]) > _MAX_UNCONFIRMED:
            unconfirmed = [d for n, d in self.devices.by_slot.items() if not times["confirmed"][n]]
            for device in unconfirmed[1 : -_MAX_UNCONFIRMED // 2]:  # the first is `nobody`
                self.remove(device)
                self.forgotten_hosts += 1

    def _trim(self, device: KnownDevice, quota: int) -> None:
        """Drop the behaviours with the fewest calls: a scan's targets, and not a beacon."""
        held, rows = self.profiles[device].slots, self.table.rows
        slots = np.fromiter(held.values(), np.intp, len(held))
        learned = np.isin(rows["standing"][slots], (Standing.KNOWN, Standing.FINDING))
        # A poller's local peers are many, and each of them matters.
        remote = rows["direction"][slots] != Scope.LOCAL
        for chosen, most in (
            (slots[~learned], quota),
            (slots[learned & remote], _LEARNED_EACH),
            (slots[learned & ~remote], 2 * MAX_DEVICES),
        ):
            if len(chosen) > most:
                order = np.lexsort((rows["last_end"][chosen], rows["totals"][chosen, 1]))
                every = map(self.behaviours.__getitem__, chosen[order].tolist())
                if len(candidates := [each for each in every if each.peer]) > most:
                    self.drop(device, candidates[: -most // 2])
                    self.forgotten += len(candidates) - most // 2


def shared_counter(address: str) -> int:
    """The row of the fan-out counters for an address that may be no device's."""
    return crc32(address.encode()) % SHARED_COUNTERS
