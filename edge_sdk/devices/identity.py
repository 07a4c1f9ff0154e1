"""Which device is behind a local address. A device keeps its identity when its address changes.

The evidence, from the strongest: the firmware's id; a DHCP lease; an ARP or neighbour discovery
packet; a flow's MAC; and, with none of these, the address alone. A flow's MAC is the weakest
because a routed flow has the router's.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from edge_sdk.devices.description import Description
from edge_sdk.devices.measures import DAY, HOUR, MINUTE
from edge_sdk.devices.running import SlotTable
from edge_sdk.flows.layout import Batch

_KEPT_ADDRESSES = 8  # for each device: IPv6 hosts take a new one every day
_REMEMBERED = 4096  # routers, requests for leases, and claims on others' addresses
_RECENT_S = 10 * MINUTE
# New addresses in quick succession that mark a MAC as a router's. A flow's counts for more than
# an announced one, since a host that starts announces several.
_ROUTER_MOVES, _FLOW_MOVE = 8, 4
_ROUTER_RETURNS = 2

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


class Evidence(Enum):
    """What says that a MAC has an address."""

    FLOW = "flow"
    NEIGHBOUR = "ARP or neighbour discovery"
    LEASE = "lease"


class Stated(NamedTuple):
    """What the operator says of a device. It overrules what the device says."""

    type: str = ""
    general_purpose: bool | None = None


@dataclass(slots=True, eq=False)
class KnownDevice:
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
        quick_moves: Counts towards `_ROUTER_MOVES`, as `returns` does towards `_ROUTER_RETURNS`.
    """

    slot: int
    key: str
    first_seen: float
    addresses: list[str] = field(default_factory=list)
    mac: str = ""
    id: str = ""
    general_purpose: bool = False
    type: str = ""
    description: Description | None = None
    stated: Stated = Stated()  # noqa: RUF009 (immutable)
    is_router: bool = False
    heard_at: float = 0.0
    announced: str = ""
    moved_at: float = 0.0
    quick_moves: int = 0
    returns: int = 0

    @property
    def ipv4(self) -> str:
        """Its current IPv4 address, if it has one."""
        return next((each for each in reversed(self.addresses) if _is_ipv4(each)), "")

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


@dataclass(slots=True)
class _Claim:
    """Another MAC's use of a device's address."""

    mac: str
    began: float
    last: float


@dataclass(slots=True)
class LeaseRequest:
    """When a MAC has asked for an address, and what it said before it had one."""

    first: float
    last: float
    description: Description | None = None


class _Handover(NamedTuple):
    former: KnownDevice
    ts: float
    leased: bool


class DeviceTable:
    """All the devices, by address, MAC and id.

    Attributes:
        routers: MACs that say nothing of who sent a flow.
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
        self._leases: Mapping[str, str] = {}
        self._claims: dict[str, _Claim] = {}
        self._relayed: dict[str, str] = {}  # for a MAC, another's address that its flow had
        self._handovers: dict[str, _Handover] = {}
        self._batch: Batch | None = None
        self._starts: defaultdict[str, list[float]] | None = None

    def add(self, address: str, ts: float, *, clock: float, period: float) -> KnownDevice:
        """A device whose learning period begins now."""
        slot, key = self.times.take(), address
        while key in self.by_key:
            key += f"#{slot}"
        device = self.by_slot[slot] = self.by_key[key] = KnownDevice(slot, key, ts)
        self.times.rows[slot] = ts, clock, clock + period, np.nan, 0, False, False
        if address:
            self._give(device, address, ts, leased=True)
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
        device.is_router = device.mac in self.routers
        device.type = next(iter(self.types_of(device)), "")
        if device.stated.general_purpose:
            device.general_purpose = True
        self.revision += 1

    def types_of(self, device: KnownDevice) -> list[str]:
        """The operator's type for it, or else every type that its own words have given it."""
        if device.stated.type:
            return [device.stated.type]
        return (device.description or Description()).types(device.mac)

    def use_leases(self, leases: Mapping[str, str]) -> None:
        """A DHCP server's table from address to MAC, for the flows that carry no device's MAC."""
        if leases is not self._leases:
            self.moves += leases != self._leases
            self._leases = leases

    def note_lease_request(self, mac: str, ts: float) -> LeaseRequest:
        """In a feed of flows alone, this is the only sign that an address was handed on."""
        request = self.lease_requests.get(mac) or LeaseRequest(ts, ts)
        request.last = ts
        _remember(self.lease_requests, mac, request)
        return request

    def note_batch(self, batch: Batch | None) -> None:
        """The flows that are being filed. `times` does not count them until the batch's end."""
        self._batch, self._starts = batch, None

    def mark_router(self, mac: str) -> None:
        """Flows with this MAC come from behind it, so it says nothing of who sent them."""
        if not mac or mac in self.routers:
            return
        _remember(self.routers, mac, None)
        if device := self.by_hardware.pop(mac, None):
            # It was given every address that it forwarded for.
            own = device.announced or device.key.partition("#")[0]
            for address in [a for a in device.addresses if a != own and not _is_link_local(a)]:
                device.addresses.remove(address)
                del self.by_address[address]
            if not device.announced:
                device.mac = ""
            self.refresh(device)
            self.moves += 1

    def holder(self, address: str, ts: float) -> KnownDevice | None:
        """The device that had this address then. A flow is late if it outlasts a lease."""
        handover = self._handovers.get(address)
        if handover and ts < handover.ts and self._exists(handover.former):
            return handover.former
        return self.by_address.get(address)

    def is_late(self, address: str, ts: float) -> bool:
        return self.holder(address, ts) is not self.by_address.get(address)

    def sender(self, address: str, mac: str, id_: str, ts: float) -> KnownDevice | None:
        """The device that `find` gave for a flow. It changes nothing."""
        holder, owner = self.holder(address, ts), self.by_hardware.get(id_ or mac)
        if owner and (id_ or not holder or holder.mac or address in owner.addresses):
            return owner
        return holder

    def find(
        self, address: str, mac: str, id_: str, ts: float, evidence: Evidence = Evidence.FLOW
    ) -> KnownDevice | None:
        """The device that uses this address, or None if it is a new one. It follows moves."""
        holder = self.holder(address, ts)
        if id_:
            return self._find_by_id(address, mac, id_, ts, holder)
        if evidence is Evidence.FLOW and mac in self.routers:
            mac = ""
        if self.is_late(address, ts):
            return self.by_hardware.get(mac, holder)
        leased_to = self._leases.get(address)
        # A lease file keeps expired leases, so what a device itself announces counts for more.
        if leased_to and (mac == leased_to or not (mac or (holder and holder.announced))):
            device = self._find_by_mac(address, leased_to, ts, Evidence.LEASE, holder)
        else:
            device = self._find_by_mac(address, mac, ts, evidence, holder) if mac else holder
        if device and mac and device.mac == mac and self.by_address.get(address) is device:
            self._note_heard(device, address, ts, evidence)
        return device

    def adopt(self, device: KnownDevice, mac: str, id_: str, evidence: Evidence) -> None:
        """Name a new device, for which `find` returned None."""
        if mac in self.routers and evidence is not Evidence.FLOW:
            device.mac = mac  # one of the router's own interfaces
        has_own = mac and mac not in self.routers
        self.name(device, mac if has_own else self._leases.get(device.address, ""), id_)
        if mac and mac == device.mac:
            self._note_heard(device, device.address, device.first_seen, evidence)

    def _find_by_id(
        self, address: str, mac: str, id_: str, ts: float, holder: KnownDevice | None
    ) -> KnownDevice | None:
        if owner := self.by_hardware.get(id_):
            # Several ids may share an address, as the modules of one monitor do.
            if address not in owner.addresses and not (holder and holder.id):
                self._give(owner, address, ts, leased=True)
            return owner
        if holder and not holder.id:
            self.name(holder, mac, id_)
            return holder
        return None

    def _find_by_mac(
        self, address: str, mac: str, ts: float, evidence: Evidence, holder: KnownDevice | None
    ) -> KnownDevice | None:
        owner = self.by_hardware.get(mac)
        if holder and holder.mac == mac and not (owner and _is_former(owner, address)):
            return holder
        if owner and evidence is Evidence.FLOW and ts < owner.moved_at:
            return owner
        if holder and holder.mac in self.routers:
            contested = evidence is Evidence.NEIGHBOUR
        else:
            contested = bool(holder and holder.mac not in ("", mac)) and evidence != Evidence.LEASE
        if holder and contested and self._still_holds(holder, address, mac, ts):
            return self._contest(holder, address, mac, ts, evidence)
        if owner:
            return self._move(owner, address, ts, evidence, holder)
        if not holder or (holder.mac and holder.mac not in self.routers):
            return None
        if mac in self.routers:
            holder.mac = mac
        self.name(holder, mac, "")
        return holder

    def _move(
        self,
        owner: KnownDevice,
        address: str,
        ts: float,
        evidence: Evidence,
        holder: KnownDevice | None,
    ) -> KnownDevice | None:
        is_flow = evidence is Evidence.FLOW and _is_ipv4(address) and bool(owner.ipv4)
        if is_flow and owner.announced and self._idle_s(owner, owner.ipv4, ts) < _RECENT_S:
            return holder  # it would have announced a new address, so it relayed or forged this
        if ts - owner.moved_at > _RECENT_S:
            owner.quick_moves = 0
        if is_flow:
            owner.quick_moves += _FLOW_MOVE
            owner.returns += address in owner.addresses
            self.moves += 1  # so that a flow from the other address is looked at again
        elif evidence is not Evidence.LEASE and address not in owner.addresses:
            owner.quick_moves += not _is_link_local(address)
        routed = is_flow and holder and not holder.mac and ts - holder.first_seen > _RECENT_S
        if routed or owner.quick_moves >= _ROUTER_MOVES or owner.returns >= _ROUTER_RETURNS:
            self.mark_router(owner.mac)
            return self.by_address.get(address)
        self._give(owner, address, ts, leased=evidence is Evidence.LEASE)
        return owner

    def _still_holds(self, holder: KnownDevice, address: str, claimant: str, ts: float) -> bool:
        """Whether the address is still its holder's, and not handed on by a lease unseen."""
        if _is_former(holder, address):
            return False
        request = self.lease_requests.get(claimant)
        if request and abs(ts - request.last) < _RECENT_S:
            kept_s = _RECENT_S
        else:  # a new MAC must not be an easy way to a new learning period
            kept_s = HOUR if claimant in self.by_hardware else DAY
        return self._idle_s(holder, address, ts) < kept_s

    def _contest(
        self, holder: KnownDevice, address: str, mac: str, ts: float, evidence: Evidence
    ) -> KnownDevice | None:
        """The holder keeps the address, so that an unknown claimant is judged by its baseline."""
        owner, handover = self.by_hardware.get(mac), self._handovers.get(address)
        if evidence is Evidence.FLOW:
            relayed = self._relayed.get(mac, address)
            _remember(self._relayed, mac, address)
            if relayed != address or not holder.heard_at:
                self.mark_router(mac)
                return holder
        if owner and handover and handover.former is owner and not handover.leased:
            # The holder took the address while its owner was quiet, and the owner is back.
            self._give(owner, address, ts, leased=True)
            holder, mac = owner, holder.mac

        claim = self._claims.get(address)
        if claim and claim.mac == mac:
            if not owner and ts - claim.began > DAY and holder.heard_at < claim.began:
                self.name(holder, mac, "")  # the hardware was replaced
            is_new = evidence is not Evidence.FLOW and ts - claim.last > HOUR
            is_new &= holder.heard_at > claim.last
        else:
            is_new = not claim or ts - claim.last > MINUTE  # a flood of MACs is one event
        if claim and not is_new:
            claim.last = max(claim.last, ts)
            return owner or holder
        _remember(self._claims, address, _Claim(mac, ts, ts))
        self.moves += 1  # so that the holder's next flow is looked at, and shows that it is there
        # At first, the other MAC on a flow is probably a router that is not yet known as one.
        if evidence is not Evidence.FLOW or ts - holder.first_seen > MINUTE:
            self.events.append(DeviceEvent("takeover", ts, holder, mac, address=address))
        return owner or holder

    def _note_heard(self, device: KnownDevice, address: str, ts: float, evidence: Evidence) -> None:
        if evidence is not Evidence.LEASE or address in self._claims:
            device.heard_at = max(device.heard_at, ts)
        if evidence is not Evidence.FLOW and _is_ipv4(address):
            device.announced, device.returns = address, 0

    def _idle_s(self, device: KnownDevice, address: str, ts: float) -> float:
        last = max(device.heard_at, self.times.rows["last_seen"].item(device.slot))
        if ts - last < _RECENT_S or not self._batch:
            return ts - last
        if self._starts is None:
            self._starts, order = defaultdict(list), self._batch["ts"].argsort()
            flows = (self._batch[name][order].tolist() for name in ("src_ip", "ts"))
            for source, start in zip(*flows, strict=True):
                self._starts[source].append(start)
        starts = self._starts.get(address, [])
        earlier = bisect_left(starts, ts)
        return ts - max(last, starts[earlier - 1] if earlier else last)

    def _exists(self, device: KnownDevice) -> bool:
        return self.by_slot.get(device.slot) is device

    def _give(self, device: KnownDevice, address: str, ts: float, *, leased: bool) -> None:
        if former := self.by_address.get(address):
            former.addresses.remove(address)
        if former and former is not device:
            _remember(self._handovers, address, _Handover(former, ts, leased))
            self._claims.pop(address, None)
            if not (former.mac or former.id or former.addresses):
                # It was this device all along, seen a moment before its MAC was.
                self.times.rows["confirmed"][former.slot] &= ts - former.first_seen > _RECENT_S
        # Flows to the address may have been filed under no device.
        self.moves += former is not device and bool(former or device.addresses)
        self.by_address[address], device.moved_at = device, ts if device.addresses else 0
        device.addresses.append(address)
        if len(device.addresses) > _KEPT_ADDRESSES:
            oldest = next(each for each in device.addresses if each != device.ipv4)
            device.addresses.remove(oldest)
            del self.by_address[oldest]
        self.refresh(device)


def _is_link_local(address: str) -> bool:
    return address.startswith(("169.254.", "fe80:"))


def _is_ipv4(address: str) -> bool:
    return ":" not in address and not _is_link_local(address)


def _is_former(device: KnownDevice, address: str) -> bool:
    """A host has one IPv4 address at a time, and several of IPv6."""
    return _is_ipv4(address) and address != device.ipv4


def _remember(table: dict[str, _Value], key: str, value: _Value) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
