"""The table of a site's devices. A device keeps its identity when its address changes."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from edge_sdk.devices.description import Description
from edge_sdk.devices.measures import MINUTE
from edge_sdk.devices.running import SlotTable

_KEPT_ADDRESSES = 8  # for each device: IPv6 hosts take a new one every day
_REMEMBERED = 4096  # routers, requests for leases, and claims on others' addresses
RECENT_S = 10 * MINUTE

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

_Value = TypeVar("_Value")


class Stated(NamedTuple):
    """What the operator says of a device. It overrules what the device says."""

    type: str = ""
    general_purpose: bool | None = None


class KnownDevice(Struct, eq=False):
    """A local host that has been seen.

    Attributes:
        slot: Its row in `DeviceTable.times`.
        key: How other devices' behaviours refer to it. It never changes.
        id: The firmware's own id for it.
        addresses: The latest comes last.
        general_purpose: A workstation, server or proxy, which talks to anyone on the Internet.
        type: Equal for two devices of one model; empty if unknown.
        is_router: Its MAC is a router's, so other addresses may have it too.
        heard_at: When its own MAC was last seen to have its address.
        announced: The IPv4 address that it last announced or leased.
        moved_at: When it took its latest address.
        quick_moves: With `returns` to a former address, the signs that its MAC is a router's.
    """

    slot: int
    key: str
    first_seen: float
    addresses: list[str] = []
    mac: str = ""
    id: str = ""
    general_purpose: bool = False
    type: str = ""
    description: Description | None = None
    stated: Stated = Stated()
    is_router: bool = False
    heard_at: float = 0.0
    announced: str = ""
    moved_at: float = 0.0
    quick_moves: int = 0
    returns: int = 0

    @property
    def ipv4(self) -> str:
        """Its current IPv4 address, if it has one."""
        return next((each for each in reversed(self.addresses) if is_ipv4(each)), "")

    @property
    def address(self) -> str:
        """The address that people know it by."""
        return self.ipv4 or (self.addresses[-1] if self.addresses else self.key.partition("#")[0])


class DeviceEvent(NamedTuple):
    """Something that happened to a device, and that no single flow shows.

    Attributes:
        device: For `takeover`, the device whose address was taken.
        detail: For `takeover`, the MAC that took it. For `outage`, the server.
            For `finding`, what the flows looked like. For `network`, the added home network.
        seconds: For `silent` and `outage`, how long it has lasted.
        behaviour: For `outage` and `finding`, the slot of a behaviour that shows it.
        address: For `takeover`, the address that was taken.
    """

    kind: Literal["new device", "takeover", "silent", "outage", "finding", "network"]
    ts: float
    device: KnownDevice | None
    detail: str = ""
    seconds: float = 0.0
    behaviour: int = -1
    address: str = ""


class LeaseRequest(Struct):
    """When a MAC has asked for an address, and what it said before it had one."""

    first: float
    last: float
    description: Description | None = None


class Claim(Struct):
    """Another MAC's use of a device's address."""

    mac: str
    began: float
    last: float


class Handover(Struct):
    """When an address last passed from one device to another."""

    former: KnownDevice
    ts: float
    leased: bool


class DeviceTable:
    """All the devices, by address, MAC and id.

    Attributes:
        routers: MACs that say nothing of who sent a flow.
        claims: By address, like `handovers`.
        events: What has not been collected yet.
        moves: Grows whenever an address comes to mean another device.
        revision: Grows whenever a device's MAC, address or type changes.
        statements: Gives what the operator says of a device.
    """

    def __init__(self) -> None:
        self.times = SlotTable(_BLANK)
        self.by_slot: dict[int, KnownDevice] = {}
        self.by_key: dict[str, KnownDevice] = {}
        self.by_address: dict[str, KnownDevice] = {}
        self.by_hardware: dict[str, KnownDevice] = {}  # by MAC, and by id
        self.routers: dict[str, None] = {}
        self.lease_requests: dict[str, LeaseRequest] = {}
        self.events: list[DeviceEvent] = []
        self.moves = self.revision = 0
        self.statements: Callable[[KnownDevice], Stated] | None = None
        self.claims: dict[str, Claim] = {}
        self.handovers: dict[str, Handover] = {}

    def add(self, address: str, ts: float, *, clock: float, period: float) -> KnownDevice:
        """A device whose learning period begins now."""
        slot, key = self.times.take(), address
        while key in self.by_key:
            key += f"#{slot}"
        device = self.by_slot[slot] = self.by_key[key] = KnownDevice(slot, key, ts)
        self.times.rows[slot] = ts, clock, clock + period, np.nan, 0, False, False
        if address:
            self.give(device, address, ts, leased=True)
        return device

    def restart(self, device: KnownDevice, clock: float, period: float) -> None:
        """Begin its learning period again."""
        row = self.times.rows[device.slot]
        row["watched_from"], row["learned_at"], row["last_call"] = clock, clock + period, np.nan
        row["longest_pause"], row["is_silent"] = 0, False
        device.general_purpose = bool(device.stated.general_purpose)

    def remove(self, device: KnownDevice) -> None:
        del self.by_slot[device.slot], self.by_key[device.key]
        for table, keys in (
            (self.by_address, device.addresses),
            (self.by_hardware, (device.mac, device.id)),
        ):
            for key in keys:
                if table.get(key) is device:
                    del table[key]
        self.lease_requests.pop(device.mac, None)
        self.times.free([device.slot])
        self.moves += 1

    def brief(self) -> Iterator[KnownDevice]:
        """The hosts that were seen too briefly to be confirmed, and so may be spoofed."""
        confirmed = self.times.rows["confirmed"]
        return (d for n, d in self.by_slot.items() if not confirmed[n] and (d.addresses or d.mac))

    def unaddressed(self) -> Iterator[tuple[str, LeaseRequest]]:
        """The MACs that have asked for an address, and have not been seen with one."""
        for mac, request in self.lease_requests.items():
            if mac not in self.by_hardware and mac not in self.routers:
                yield mac, request

    def name(self, device: KnownDevice, mac: str, id_: str) -> None:
        """Give it a MAC that is no other device's and no router's, and an id."""
        if mac and mac not in self.routers and mac not in self.by_hardware:
            self.by_hardware.pop(device.mac, None)
            device.mac, self.by_hardware[mac] = mac, device
            if not device.description and (request := self.lease_requests.get(mac)):
                device.description = request.description
        if id_:
            device.id, self.by_hardware[id_] = id_, device
        self.refresh(device)

    def refresh(self, device: KnownDevice) -> None:
        """Work out its type again, after a change to what it or the operator says."""
        if self.statements:
            device.stated = self.statements(device)
        device.is_router, types = device.mac in self.routers, self.types_of(device)
        device.type = types[0] if types else ""
        if device.stated.general_purpose:
            device.general_purpose = True
        self.revision += 1

    def types_of(self, device: KnownDevice) -> list[str]:
        """The operator's type for it, or else every type that its own words have given it."""
        if device.stated.type:
            return [device.stated.type]
        if not (device.mac or device.description):
            return []
        return (device.description or Description()).types(device.mac)

    def note_lease_request(self, mac: str, ts: float) -> LeaseRequest:
        """In a feed of flows alone, this is the only sign that an address was handed on."""
        request = self.lease_requests.get(mac) or LeaseRequest(ts, ts)
        request.last = ts
        remember(self.lease_requests, mac, request)
        return request

    def mark_router(self, mac: str) -> None:
        """Flows with this MAC come from behind it, so it says nothing of who sent them."""
        if not mac or mac in self.routers:
            return
        remember(self.routers, mac, None)
        if device := self.by_hardware.pop(mac, None):
            # It was given every address that it forwarded for.
            own = device.announced or device.key.partition("#")[0]
            for address in [a for a in device.addresses if a != own and not is_link_local(a)]:
                device.addresses.remove(address)
                del self.by_address[address]
            if not device.announced:
                device.mac = ""
            self.refresh(device)
            self.moves += 1

    def holder(self, address: str, ts: float) -> KnownDevice | None:
        """The device that had this address then. A flow is late if it outlasts a lease."""
        handover = self.handovers.get(address)
        if handover and ts < handover.ts and self._exists(handover.former):
            return handover.former
        return self.by_address.get(address)

    def was_used(self, address: str) -> bool:
        return address in self.by_address or address in self.handovers

    def is_late(self, address: str, ts: float) -> bool:
        was_handed_on = address in self.handovers
        return was_handed_on and self.holder(address, ts) is not self.by_address.get(address)

    def sender(self, address: str, mac: str, id_: str, ts: float) -> KnownDevice | None:
        """The device that a flow was attributed to. It changes nothing."""
        holder, owner = self.holder(address, ts), self.by_hardware.get(id_ or mac)
        if owner and (id_ or not holder or holder.mac or address in owner.addresses):
            return owner
        return holder

    def _exists(self, device: KnownDevice) -> bool:
        return self.by_slot.get(device.slot) is device

    def give(self, device: KnownDevice, address: str, ts: float, *, leased: bool) -> None:
        if former := self.by_address.get(address):
            former.addresses.remove(address)
        if former and former is not device:
            remember(self.handovers, address, Handover(former, ts, leased))
            self.claims.pop(address, None)
            if not (former.mac or former.id or former.addresses):
                # It was this device all along, seen a moment before its MAC was.
                self.times.rows["confirmed"][former.slot] &= ts - former.first_seen > RECENT_S
        # Flows to the address may have been filed under no device.
        self.moves += former is not device and bool(former or device.addresses)
        self.by_address[address], device.moved_at = device, ts if device.addresses else 0
        device.addresses.append(address)
        if len(device.addresses) > _KEPT_ADDRESSES:
            oldest = next(each for each in device.addresses if each != device.ipv4)
            device.addresses.remove(oldest)
            del self.by_address[oldest]
        self.refresh(device)


def is_link_local(address: str) -> bool:
    return address.startswith(("169.254.", "fe80:"))


def is_ipv4(address: str) -> bool:
    return ":" not in address and not is_link_local(address)


def remember(table: dict[str, _Value], key: str, value: _Value) -> None:
    """Set a key, and drop the oldest if the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
