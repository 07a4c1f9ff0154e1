"""Which device is behind a local address. A device keeps its identity when its address changes."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from edge_sdk.devices.running import SlotTable

_KEPT_ADDRESSES = 8  # for each device: IPv6 hosts take a new one every day
_IN_USE_S = 600

_BLANK = np.zeros(
    1,
    [
        ("last_seen", "f8"),  # seconds since 1970
        # The rest is on the baseline's clock, which runs only while flows come.
        ("watched_from", "f8"),
        ("learned_at", "f8"),
        ("last_call", "f8"),
        ("longest_pause", "f8", (1,)),  # between its flows, while it was learned
        ("is_silent", "?"),  # and reported as such
        ("confirmed", "?"),  # it has held a conversation, so it is not just a spoofed source
    ],
)
_BLANK["last_call"] = np.nan


@dataclass(slots=True, eq=False)
class KnownDevice:
    """A local host that has been seen.

    Attributes:
        slot: Its row in `DeviceTable.times`.
        key: How other devices' behaviours refer to it. It is its first address, and never changes.
        id: The firmware's own id for it.
        addresses: The current one comes last.
        general_purpose: A workstation, server or proxy, which talks to anyone on the Internet.
        type: Equal for two devices of one model; empty if unknown.
    """

    slot: int
    key: str
    first_seen: float
    addresses: list[str] = field(default_factory=list)
    mac: str = ""
    id: str = ""
    general_purpose: bool = False
    type: str = ""
    moved_at: float = 0.0

    @property
    def address(self) -> str:
        return self.addresses[-1] if self.addresses else self.key


class DeviceEvent(NamedTuple):
    """Something that happened to a device, and that no single flow shows.

    Attributes:
        detail: For `takeover`, the MAC that the address had before. For `outage`, the server.
            For `finding`, what the flows looked like. For `network`, the added home network.
        seconds: For `silent` and `outage`, how long it has lasted.
        behaviour: For `outage` and `finding`, the slot of a behaviour that shows it.
    """

    kind: Literal["new device", "takeover", "silent", "outage", "finding", "network"]
    ts: float
    device: KnownDevice | None
    detail: str = ""
    seconds: float = 0.0
    behaviour: int = -1


class DeviceTable:
    """All the devices, by address, MAC and id.

    Attributes:
        events: What has not been collected yet.
        moves: Grows whenever an address comes to mean another device.
    """

    def __init__(self) -> None:
        self.times = SlotTable(_BLANK)
        self.by_slot: dict[int, KnownDevice] = {}
        self.by_key: dict[str, KnownDevice] = {}
        self.by_address: dict[str, KnownDevice] = {}
        self.by_hardware: dict[str, KnownDevice] = {}  # by MAC, and by id
        self.routers: set[str] = set()
        self.events: list[DeviceEvent] = []
        self.moves = 0

    def add(self, address: str, ts: float, *, clock: float, period: float) -> KnownDevice:
        """A device whose learning period begins now."""
        key = address
        while key in self.by_key:
            key += "+"
        device = KnownDevice(self.times.take(), key, ts)
        self.times.rows[device.slot] = ts, clock, clock + period, np.nan, 0, False, False
        self.by_slot[device.slot] = self.by_key[key] = device
        self._give(device, address)
        return device

    def remove(self, device: KnownDevice) -> None:
        del self.by_slot[device.slot], self.by_key[device.key]
        for table, keys in (
            (self.by_address, device.addresses),
            (self.by_hardware, (device.mac, device.id)),
        ):
            for key in keys:
                if table.get(key) is device:
                    del table[key]
        self.times.free([device.slot])
        self.moves += 1

    def find(self, address: str, mac: str, id_: str, ts: float) -> KnownDevice | None:
        """The device that sent from this address, or None if it is a new one.

        A new MAC at a known address stays that device, so that nobody gets a new learning period
        by changing a MAC.
        """
        holder = self.by_address.get(address)
        if mac in self.routers:
            mac = ""
        owner = self.by_hardware.get(id_ or mac)
        if owner and (owner is not holder or address != owner.address):
            if not id_ and self._is_routing(owner, address, holder, ts):
                self.mark_router(mac)
                return holder
            if holder and holder is not owner and self._is_in_use(holder, ts):
                self.events.append(DeviceEvent("takeover", ts, owner, holder.mac))
            self._give(owner, address)
            self.moves += 1
        if owner or not holder:
            return owner
        if id_ and holder.id:
            return None
        if mac and holder.mac and not id_:
            self.events.append(DeviceEvent("takeover", ts, holder, holder.mac))
        self.name(holder, mac, id_)
        return holder

    def name(self, device: KnownDevice, mac: str, id_: str) -> None:
        if mac and mac not in self.routers:
            self.by_hardware.pop(device.mac, None)
            device.mac, self.by_hardware[mac] = mac, device
        if id_:
            device.id, self.by_hardware[id_] = id_, device

    def mark_router(self, mac: str) -> None:
        """Flows with this MAC come from behind it, so it says nothing of who sent them."""
        if mac and mac not in self.routers and len(self.routers) < 4096:
            self.routers.add(mac)
            if device := self.by_hardware.pop(mac, None):
                device.mac = ""
                # It was given every address that it forwarded for.
                for address in [each for each in device.addresses if each != device.key]:
                    device.addresses.remove(address)
                    del self.by_address[address]
                self.moves += 1

    def _is_routing(
        self, owner: KnownDevice, address: str, holder: KnownDevice | None, ts: float
    ) -> bool:
        """A device seldom changes its IPv4 address. A router's MAC does all the time."""
        if ":" in address or address.startswith("169.254."):
            return False
        earlier = [each for each in owner.addresses if ":" not in each]
        if not earlier or address == earlier[-1]:
            return False
        moved_at, owner.moved_at = owner.moved_at, ts
        return ts - moved_at < _IN_USE_S or (holder is not None and not holder.mac)

    def _is_in_use(self, device: KnownDevice, ts: float) -> bool:
        return bool(device.mac and ts - self.times.rows["last_seen"][device.slot] < _IN_USE_S)

    def _give(self, device: KnownDevice, address: str) -> None:
        if former := self.by_address.get(address):
            former.addresses.remove(address)
            self.moves += former is not device
        self.by_address[address] = device
        device.addresses.append(address)
        if len(device.addresses) > _KEPT_ADDRESSES:
            del self.by_address[device.addresses.pop(0)]
