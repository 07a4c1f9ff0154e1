"""Decides which device is behind a local address, and follows moves and takeovers.

The evidence, from the strongest: the firmware's id; a DHCP lease; an ARP or neighbour discovery
packet; a flow's MAC; and, with none of these, the address alone. A flow's MAC is the weakest
because a routed flow has the router's.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum

from edge_sdk.devices.identity import (
    RECENT_S,
    Claim,
    DeviceEvent,
    DeviceTable,
    KnownDevice,
    is_ipv4,
    is_link_local,
    remember,
)
from edge_sdk.devices.measures import DAY, HOUR, MINUTE
from edge_sdk.flows.layout import Batch

# New addresses in quick succession that mark a MAC as a router's. A flow's counts for more than
# an announced one, since a host that starts announces several.
_ROUTER_MOVES, _FLOW_MOVE = 8, 4
_ROUTER_RETURNS = 2


class SeenIn(Enum):
    """What says that a MAC has an address."""

    FLOW = "flow"
    NEIGHBOUR = "ARP or neighbour discovery"
    LEASE = "lease"


class AddressTracker:
    """Weighs each sighting of an address, and keeps the device table true."""

    def __init__(self, table: DeviceTable) -> None:
        self._table = table
        self._leases: Mapping[str, str] = {}
        self._relayed: dict[str, str] = {}  # for a MAC, another's address that its flow had
        self._batch: Batch | None = None
        self._starts: defaultdict[str, list[float]] | None = None

    def use_leases(self, leases: Mapping[str, str]) -> None:
        """A DHCP server's table from address to MAC, for the flows that carry no device's MAC."""
        if leases is not self._leases:
            self._table.moves += leases != self._leases
            self._leases = leases

    def note_batch(self, batch: Batch | None) -> None:
        """The flows that are being filed. `times` does not count them until the batch's end."""
        self._batch, self._starts = batch, None

    def find(
        self, address: str, mac: str, id_: str, ts: float, evidence: SeenIn = SeenIn.FLOW
    ) -> KnownDevice | None:
        """The device that uses this address, or None if it is a new one. It follows moves."""
        holder = self._table.holder(address, ts)
        if id_:
            return self._find_by_id(address, mac, id_, ts, holder)
        if evidence is SeenIn.FLOW and mac in self._table.routers:
            mac = ""
        if self._table.is_late(address, ts):
            return self._table.by_hardware.get(mac, holder)
        leased_to = self._leases.get(address)
        # A lease file keeps expired leases, so what a device itself announces counts for more.
        if leased_to and (mac == leased_to or not (mac or (holder and holder.announced))):
            device = self._find_by_mac(address, leased_to, ts, SeenIn.LEASE, holder)
        else:
            device = self._find_by_mac(address, mac, ts, evidence, holder) if mac else holder
        if device and mac and device.mac == mac and self._table.by_address.get(address) is device:
            self._note_heard(device, address, ts, evidence)
        return device

    def adopt(self, device: KnownDevice, mac: str, id_: str, evidence: SeenIn) -> None:
        """Name a new device, for which `find` returned None."""
        if mac in self._table.routers and evidence is not SeenIn.FLOW:
            device.mac = mac  # one of the router's own interfaces
        has_own = mac and mac not in self._table.routers
        own = mac if has_own else self._leases.get(device.addresses[0], "")
        if own or id_ or device.mac:
            self._table.name(device, own, id_)
        if mac and mac == device.mac:
            self._note_heard(device, device.address, device.first_seen, evidence)

    def _find_by_id(
        self, address: str, mac: str, id_: str, ts: float, holder: KnownDevice | None
    ) -> KnownDevice | None:
        if owner := self._table.by_hardware.get(id_):
            # Several ids may share an address, as the modules of one monitor do.
            if address not in owner.addresses and not (holder and holder.id):
                self._table.give(owner, address, ts, leased=True)
            return owner
        if holder and not holder.id:
            self._table.name(holder, mac, id_)
            return holder
        return None

    def _find_by_mac(
        self, address: str, mac: str, ts: float, evidence: SeenIn, holder: KnownDevice | None
    ) -> KnownDevice | None:
        owner = self._table.by_hardware.get(mac)
        if holder and holder.mac == mac and not (owner and _is_former(owner, address)):
            return holder
        if owner and evidence is SeenIn.FLOW and ts < owner.moved_at:
            return owner
        if holder and holder.mac in self._table.routers:
            contested = evidence is SeenIn.NEIGHBOUR
        else:
            contested = bool(holder and holder.mac not in ("", mac)) and evidence != SeenIn.LEASE
        if holder and contested and self._still_holds(holder, address, mac, ts):
            return self._contest(holder, address, mac, ts, evidence)
        if owner:
            return self._move(owner, address, ts, evidence, holder)
        if not holder or (holder.mac and holder.mac not in self._table.routers):
            return None
        if mac in self._table.routers:
            holder.mac = mac
        self._table.name(holder, mac, "")
        return holder

    def _move(
        self,
        owner: KnownDevice,
        address: str,
        ts: float,
        evidence: SeenIn,
        holder: KnownDevice | None,
    ) -> KnownDevice | None:
        is_flow = evidence is SeenIn.FLOW and is_ipv4(address) and bool(owner.ipv4)
        if is_flow and owner.announced and self._idle_s(owner, owner.ipv4, ts) < RECENT_S:
            return holder  # it would have announced a new address, so it relayed or forged this
        if ts - owner.moved_at > RECENT_S:
            owner.quick_moves = 0
        if is_flow:
            owner.quick_moves += _FLOW_MOVE
            owner.returns += address in owner.addresses
            self._table.moves += 1  # so that a flow from the other address is looked at again
        elif evidence is not SeenIn.LEASE and address not in owner.addresses:
            owner.quick_moves += not is_link_local(address)
        routed = is_flow and holder and not holder.mac and ts - holder.first_seen > RECENT_S
        if routed or owner.quick_moves >= _ROUTER_MOVES or owner.returns >= _ROUTER_RETURNS:
            self._table.mark_router(owner.mac)
            return self._table.by_address.get(address)
        self._table.give(owner, address, ts, leased=evidence is SeenIn.LEASE)
        return owner

    def _still_holds(self, holder: KnownDevice, address: str, claimant: str, ts: float) -> bool:
        """Whether the address is still its holder's, and not handed on by a lease unseen."""
        if _is_former(holder, address):
            return False
        request = self._table.lease_requests.get(claimant)
        if request and abs(ts - request.last) < RECENT_S:
            kept_s = RECENT_S
        else:  # a new MAC must not be an easy way to a new learning period
            kept_s = HOUR if claimant in self._table.by_hardware else DAY
        return self._idle_s(holder, address, ts) < kept_s

    def _contest(
        self, holder: KnownDevice, address: str, mac: str, ts: float, evidence: SeenIn
    ) -> KnownDevice | None:
        """The holder keeps the address, so that an unknown claimant is judged by its baseline."""
        owner, handover = self._table.by_hardware.get(mac), self._table.handovers.get(address)
        if evidence is SeenIn.FLOW:
            relayed = self._relayed.get(mac, address)
            remember(self._relayed, mac, address)
            if relayed != address or not holder.heard_at:
                self._table.mark_router(mac)
                return holder
        if owner and handover and handover.former is owner and not handover.leased:
            # The holder took the address while its owner was quiet, and the owner is back.
            self._table.give(owner, address, ts, leased=True)
            holder, mac = owner, holder.mac

        claim = self._table.claims.get(address)
        if claim and claim.mac == mac:
            if not owner and ts - claim.began > DAY and holder.heard_at < claim.began:
                self._table.name(holder, mac, "")  # the hardware was replaced
            is_new = evidence is not SeenIn.FLOW and ts - claim.last > HOUR
            is_new &= holder.heard_at > claim.last
        else:
            is_new = not claim or ts - claim.last > MINUTE  # a flood of MACs is one event
        if claim and not is_new:
            claim.last = max(claim.last, ts)
            return owner or holder
        remember(self._table.claims, address, Claim(mac, ts, ts))
        self._table.moves += (
            1  # so that the holder's next flow is looked at, and shows that it is there
        )
        # At first, the other MAC on a flow is probably a router that is not yet known as one.
        if evidence is not SeenIn.FLOW or ts - holder.first_seen > MINUTE:
            self._table.events.append(DeviceEvent("takeover", ts, holder, mac, address=address))
        return owner or holder

    def _note_heard(self, device: KnownDevice, address: str, ts: float, evidence: SeenIn) -> None:
        if evidence is not SeenIn.LEASE or address in self._table.claims:
            device.heard_at = max(device.heard_at, ts)
        if evidence is not SeenIn.FLOW and is_ipv4(address):
            device.announced, device.returns = address, 0

    def _idle_s(self, device: KnownDevice, address: str, ts: float) -> float:
        last = max(device.heard_at, self._table.times.rows["last_seen"].item(device.slot))
        if ts - last < RECENT_S or not self._batch:
            return ts - last
        if self._starts is None:
            self._starts, order = defaultdict(list), self._batch["ts"].argsort()
            flows = (self._batch[name][order].tolist() for name in ("src_ip", "ts"))
            for source, start in zip(*flows, strict=True):
                self._starts[source].append(start)
        starts = self._starts.get(address, [])
        earlier = bisect_left(starts, ts)
        return ts - max(last, starts[earlier - 1] if earlier else last)


def _is_former(device: KnownDevice, address: str) -> bool:
    """A host has one IPv4 address at a time, and several of IPv6."""
    return is_ipv4(address) and address != device.ipv4
