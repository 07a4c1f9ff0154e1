"""Files each flow under a behaviour of a device, and keeps the number of behaviours bounded."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices import services
from edge_sdk.devices.addresses import HomeNetworks, Scope, network_of, provider_of
from edge_sdk.devices.attribution import AddressTracker, SeenIn
from edge_sdk.devices.behaviours import (
    ANY_PORT,
    TIME_SERVERS,
    UPKEEP,
    Behaviour,
    Naming,
    Novelty,
    Repertoire,
    Standing,
    peer_name,
)
from edge_sdk.devices.fleet_knowledge import FleetKnowledge, Prevalence
from edge_sdk.devices.identity import DeviceEvent, DeviceTable, KnownDevice
from edge_sdk.devices.measures import ANSWER_BYTES, BLANK_BEHAVIOUR, DIRECTIONS, SHARED_COUNTERS
from edge_sdk.devices.running import Slots, SlotTable
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.names import domain_of

MAX_DEVICES = 20_000
"""Confirmed ones. Past it, a new device is guarded by the detector alone."""

_MAX_UNCONFIRMED = 8192
_MAX_BEHAVIOURS = 250_000
# For each device. The second applies while the table is over `_MAX_BEHAVIOURS`.
_UNLEARNED_EACH = (256, 16)
_LEARNED_EACH, _NETWORKS_EACH = 512, 256
_SPARE_KEYS = 16_384
_GENERAL_PURPOSE_DOMAINS = 32
_CONFIRMED_AFTER_S = 60
_SERVER_CLIENTS = 3  # with so many, one more client is no change for a server

CLAIMS = ("tls", "http")
"""The values of `named_by` for a name that is only the sender's word."""

_KEY_COLUMNS = ("src_ip", "dst_ip", "proto", "dst_port")
_OPTIONAL_KEY_COLUMNS = ("src_mac", "device", "dst_name", "named_by", "query")


class _Flow(NamedTuple):
    src_ip: str
    dst_ip: str
    proto: str
    dst_port: int
    src_mac: str
    device: str
    dst_name: str
    named_by: str
    query: str
    src_port: int
    dst_mac: str
    ts: float
    clock: float
    conversed: bool
    src_packets: int
    dst_packets: int
    src_bytes: int


@dataclass(slots=True)
class Profile:
    """One device's behaviours.

    Attributes:
        networks: For each Internet network, the named peer that it served. It names the flows
            whose look-up the sensor missed.
        looked_up: The named peers that came from DNS, and not only from what the device sent.
        clients: For each service that it offers, the keys of its first few clients.
    """

    slots: dict[Behaviour, int] = field(default_factory=dict)
    networks: dict[str, str] = field(default_factory=dict)
    clients: dict[tuple[str, int], list[str]] = field(default_factory=dict)
    domains: list[int] = field(default_factory=list)  # checksums, while it is learned
    looked_up: list[str] = field(default_factory=list)
    repertoire: Repertoire | None = None


class Catalogue:
    """The devices and their behaviours. Times named `clock` are on the baseline's clock.

    Attributes:
        nobody: Stands in for the device where neither end of a flow is one. Its learning period
            is the site's: until that ends, no device is reported as new.
        fleet: What each type of device does elsewhere. Any thread may replace it.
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
        self._slots: dict[tuple[Any, ...], int] = {}
        self._moves = 0
        self._grown: set[KnownDevice] = set()
        self._names_came = self._names_missed = False

    def file(self, batch: Batch, clock: NDArray[np.float64]) -> Slots:
        """Each flow's row in `table`. Call `make_room` between batches."""
        self._forget_moved()
        names = _KEY_COLUMNS + _OPTIONAL_KEY_COLUMNS
        if len(clock) == 1:
            key = tuple([batch[n].item() if n in batch else "" for n in names])
            if slot := self._slots.get(key):
                return np.array([slot], np.intp)
        keys = zip(*(batch[n].tolist() if n in batch else repeat("") for n in names))  # noqa: B905
        slots = np.fromiter(map(self._slots.get, keys, repeat(-1)), np.intp, len(clock))
        (rows,) = (slots < 0).nonzero()
        if len(rows):
            flows = {name: column[rows] for name, column in batch.items()}
            flows["clock"] = clock[rows]
            flows["conversed"] = (flows["src_packets"] > 2) & (flows["dst_packets"] > 1)
            columns = [flows[n].tolist() if n in flows else repeat("") for n in _Flow._fields]
            size = len(names)
            slots[rows] = [
                self._slots.get(values[:size]) or self._file_anew(_Flow._make(values), size)
                for values in zip(*columns)  # noqa: B905
            ]
        return slots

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

    def drop(self, device: KnownDevice, behaviours: list[Behaviour]) -> None:
        profile = self.profiles[device]
        slots = [profile.slots.pop(behaviour) for behaviour in behaviours]
        for slot in slots:
            del self.behaviours[slot]
        self.table.free(slots)
        self._slots.clear()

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

    def _file_anew(self, flow: _Flow, key_size: int) -> int:
        self._names_came |= bool(flow.dst_name or flow.query)
        src, dst = self._scopes(flow)
        sender, receiver = self._ends(flow, src, dst)
        self._forget_moved()

        if services.is_upkeep(flow.proto, flow.src_port, flow.dst_port, dst):
            return self._upkeep(sender or receiver or self.nobody, flow, inbound=not sender)
        if receiver and self._is_late_reply(flow, receiver, sender):
            return self._upkeep(receiver, flow, inbound=True)
        if sender and dst is Scope.INTERNET and self._is_connections_end(flow, sender):
            return self._upkeep(sender, flow, inbound=False)

        if receiver and flow.conversed:
            self.confirm(receiver, flow.ts, flow.clock, conversed=True)
        if sender:
            slot = self._outbound(flow, sender, receiver, dst)
            if not self.confirm(sender, flow.ts, flow.clock, conversed=flow.conversed):
                return slot
        elif receiver:
            behaviour = Behaviour(True, flow.proto, flow.dst_port, network_of(flow.src_ip), src)
            slot = self._slot(receiver, behaviour, flow)
        else:
            behaviour = Behaviour(False, *flow[2:4], f"{flow.src_ip} {flow.dst_ip}", dst)
            slot = self._slot(self.nobody, behaviour, flow)
        is_late = self.devices.is_late
        if not (is_late(flow.src_ip, flow.ts) or is_late(flow.dst_ip, flow.ts)):
            self._slots[flow[:key_size]] = slot
        return slot

    def _scopes(self, flow: _Flow) -> tuple[Scope, Scope]:
        src, dst = self.home.scope(flow.src_ip), self.home.scope(flow.dst_ip)
        if dst is Scope.LOCAL and flow.dst_ip.endswith(".255"):
            return src, Scope.GROUP
        if src is dst is Scope.LOCAL and services.is_media(
            flow.proto, flow.src_port, flow.dst_port
        ):
            # To cross a NAT, a device also tries its peer's private address on the far side.
            ends = flow.src_ip, flow.dst_ip
            src_known, dst_known = (end in self.devices.by_address for end in ends)
            if src_known != dst_known and len({end.partition(".")[0] for end in ends}) > 1:
                return (src, Scope.INTERNET) if src_known else (Scope.INTERNET, dst)
        return src, dst

    def _forget_moved(self) -> None:
        if self._moves != self.devices.moves:
            self._moves = self.devices.moves
            self._slots.clear()

    def _ends(
        self, flow: _Flow, src: Scope, dst: Scope
    ) -> tuple[KnownDevice | None, KnownDevice | None]:
        devices, sender, receiver = self.devices, None, None
        if flow.conversed and {src, dst} == {Scope.LOCAL, Scope.INTERNET}:
            devices.mark_router(flow.dst_mac if src is Scope.LOCAL else flow.src_mac)
        if src is Scope.LOCAL:
            sender = self.identify(flow.src_ip, flow.src_mac, flow.device, flow.ts, flow.clock)
        elif flow.src_ip == "0.0.0.0" and flow.src_mac:
            devices.note_lease_request(flow.src_mac, flow.ts)
        if dst is Scope.LOCAL and flow.conversed:
            on_link = flow.dst_mac != flow.src_mac and network_of(flow.src_ip) == network_of(
                flow.dst_ip
            )
            mac = flow.dst_mac if on_link else ""
            receiver = self.identify(flow.dst_ip, mac, "", flow.ts, flow.clock)
        elif dst is Scope.LOCAL:
            receiver = devices.holder(flow.dst_ip, flow.ts)
        return sender, receiver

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
        if not conversed and ts - device.first_seen < _CONFIRMED_AFTER_S:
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
        (slots,) = (rows["target"] == _shared(device.address)).nonzero()
        slots = slots[rows["standing"][slots] == Standing.KNOWN]
        slots = slots[rows["largest"][slots, 1] >= ANSWER_BYTES]
        older = slots[
            rows["created"][slots] < self.devices.times.rows["learned_at"][self.nobody.slot]
        ]
        return any(self.behaviours[slot].peer == device.key for slot in older.tolist())

    def _is_late_reply(self, flow: _Flow, receiver: KnownDevice, src: KnownDevice | None) -> bool:
        """Packets of the receiver's own connection, after the sensor had closed its record."""
        if not services.is_unassigned(flow.proto, flow.dst_port):
            return False
        profile = self.profiles[receiver]
        network = src.key if src else network_of(flow.src_ip)
        scope = Scope.LOCAL if src else Scope.INTERNET
        for peer in network, profile.networks.get(network, TIME_SERVERS):
            called = Behaviour(False, flow.proto, flow.src_port, peer, scope)
            if called in profile.slots:
                return True
        if src or self.is_learning(receiver, flow.clock):
            return False
        # The connection may be older than the baseline, and its server one never seen.
        return (False, flow.proto, flow.src_port) in self.repertoire(receiver).services

    def _is_connections_end(self, flow: _Flow, sender: KnownDevice) -> bool:
        """The last packets of an old connection: answered, yet too few to open one and use it."""
        if flow.proto != "tcp" or flow.dst_name or self.is_learning(sender, flow.clock):
            return False
        is_fragment = flow.src_packets < min(flow.dst_packets, 3)
        return is_fragment and (False, "tcp", flow.dst_port) in self.repertoire(sender).services

    def _upkeep(self, device: KnownDevice, flow: _Flow, *, inbound: bool) -> int:
        behaviour = Behaviour(inbound, flow.proto, ANY_PORT, UPKEEP, Scope.GROUP)
        return self.profiles[device].slots.get(behaviour) or self._create(
            device, behaviour, flow, Standing.KNOWN
        )

    def _outbound(
        self, flow: _Flow, sender: KnownDevice, receiver: KnownDevice | None, scope: Scope
    ) -> int:
        learning = self.is_learning(sender, flow.clock)
        undecided = not sender.general_purpose and sender.stated.general_purpose is None
        if learning and undecided and (name := flow.query or flow.dst_name):
            self._count_domain(sender, name)
        peer, naming = receiver.key if receiver else flow.dst_ip, Naming.NOT_NEEDED
        if scope is Scope.INTERNET:
            peer, naming = self._internet_peer(flow, sender, learning=learning)
        behaviour = Behaviour(False, flow.proto, flow.dst_port, peer, scope)
        return self._slot(sender, behaviour, flow, naming, receiver)

    def _count_domain(self, device: KnownDevice, name: str) -> None:
        domains, domain = self.profiles[device].domains, crc32(domain_of(name.lower()).encode())
        if domain not in domains and "." in name and not name.endswith((".local", ".arpa")):
            domains.append(domain)
            if len(domains) >= _GENERAL_PURPOSE_DOMAINS:
                self.make_general_purpose(device)

    def _internet_peer(
        self, flow: _Flow, device: KnownDevice, *, learning: bool
    ) -> tuple[str, Naming]:
        if services.asks_the_time(flow.proto, flow.dst_port, flow.src_bytes, flow.src_packets):
            return TIME_SERVERS, Naming.NOT_NEEDED
        network, profile = network_of(flow.dst_ip), self.profiles[device]
        if device.general_purpose:
            return network, Naming.LOOKED_UP if flow.dst_name else Naming.NOT_NEEDED
        networks, name = profile.networks, peer_name(flow.dst_name)
        if learning:
            if name and flow.named_by not in CLAIMS and name not in profile.looked_up:
                profile.looked_up = [*profile.looked_up[-_NETWORKS_EACH:], name]
            if flow.named_by in CLAIMS and networks.get(network) != name and (fleet := self.fleet):
                claimed = Behaviour(False, flow.proto, flow.dst_port, name, Scope.INTERNET)
                if fleet.disputes(device, claimed, network):
                    return network, Naming.FORGED
        else:
            repertoire, service = self.repertoire(device), (False, flow.proto, flow.dst_port)
            nearby = repertoire.named_providers.get((service, provider_of(network)), "")
            if not name and (name := networks.get(network, nearby)):
                self._names_missed = True
            if not name:
                # The baseline may have been learned from a feed that had names, unlike this one.
                has_names = self._names_came or not self._names_missed
                expected = has_names and repertoire.expects_name(flow.proto, flow.dst_port)
                return network, Naming.UNNAMED if expected else Naming.NOT_NEEDED
            if name not in repertoire.peers:
                if len(networks) < _NETWORKS_EACH:
                    networks.setdefault(network, name)
                return name, Naming.LOOKED_UP
            # An intruder can send any name, but cannot make the resolver return its address.
            if flow.named_by in CLAIMS and name not in (nearby, networks.get(network)):
                return network, Naming.FORGED if name in profile.looked_up else Naming.NOT_NEEDED
        if not (name := name or networks.get(network, "")):
            return network, Naming.NOT_NEEDED
        networks.pop(network, None)
        networks[network] = name
        if len(networks) > _NETWORKS_EACH:
            del networks[next(iter(networks))]
        return name, Naming.LOOKED_UP

    def _slot(
        self,
        device: KnownDevice,
        behaviour: Behaviour,
        flow: _Flow,
        naming: Naming = Naming.NOT_NEEDED,
        receiver: KnownDevice | None = None,
    ) -> int:
        slots = self.profiles[device].slots
        if slot := slots.get(behaviour):
            return slot
        # The device may have been learned while the feed had no name for this peer.
        unnamed = behaviour.is_named and behaviour._replace(peer=network_of(flow.dst_ip))
        rows = self.table.rows
        if unnamed and unnamed in slots and rows["standing"].item(slots[unnamed]) == Standing.KNOWN:
            slots[behaviour] = slot = slots.pop(unnamed)
            self.behaviours[slot], self.profiles[device].repertoire = behaviour, None
            return slot
        standing, novelty = self._judge(device, behaviour, flow, receiver)
        if naming in (Naming.UNNAMED, Naming.FORGED):
            standing = Standing.NEW
        slot = self._create(
            device, behaviour, flow, standing, novelty=int(novelty), naming=int(naming)
        )
        if standing is Standing.KNOWN and (fleet := self.fleet):  # its device is being learned
            fleet.judge_new(self, device, behaviour)
        return slot

    def _judge(
        self, device: KnownDevice, new: Behaviour, flow: _Flow, receiver: KnownDevice | None
    ) -> tuple[Standing, Novelty]:
        browsing = device.general_purpose and new.scope is Scope.INTERNET and not new.inbound
        if browsing or device is self.nobody:
            return Standing.UNJUDGED, Novelty.NOTHING
        learning = self.is_learning(device, flow.clock)
        if receiver and learning:
            if not self._admits(receiver, device, new, flow.clock):
                serves = self.profiles[receiver].clients
                return Standing.NEW, Novelty.PEER if serves else Novelty.FIRST_INBOUND
        elif receiver and services.kind_of(new.proto, new.port) in ("names", "time"):
            clients = self.profiles[receiver].clients.get((new.proto, new.port), ())
            if len(clients) > 1:
                return Standing.ROAMING, Novelty.PEER  # the site's own resolver or time server
        if learning:
            self.profiles[device].repertoire = None
            return Standing.KNOWN, Novelty.NOTHING
        repertoire = self.repertoire(device)
        novelty = repertoire.novelty(new)
        serves_nobody = receiver and not self.profiles[receiver].clients
        if receiver and serves_nobody and not self.is_learning(receiver, flow.clock):
            novelty = Novelty.FIRST_INBOUND
        return Standing.ROAMING if repertoire.roams_to(new) else Standing.NEW, novelty

    def _admits(
        self, server: KnownDevice, client: KnownDevice, new: Behaviour, clock: float
    ) -> bool:
        """Whether a client that is still being learned may use this service unremarked."""
        offered, service = self.profiles[server].clients, (new.proto, new.port)
        clients, kind = offered.get(service, []), services.kind_of(*service)
        if not self.is_learning(server, clock):
            shared = len(clients) >= _SERVER_CLIENTS and kind != "login"
            # Only the operator's types count: what a device says of itself relaxes nothing.
            types = {each.stated.type for key in clients if (each := self.devices.by_key.get(key))}
            return shared or client.stated.type in types - {""} or kind in ("names", "time")
        if len(clients) < _SERVER_CLIENTS and len(offered) < _LEARNED_EACH:
            offered[service] = [*clients, client.key]
        return True

    def _create(
        self,
        device: KnownDevice,
        behaviour: Behaviour,
        flow: _Flow,
        standing: Standing,
        **values: Any,
    ) -> int:
        from_outside = behaviour.inbound or device is self.nobody
        kind = "upkeep" if behaviour.peer == UPKEEP else services.kind_of(*flow[2:4])
        if behaviour.scope is Scope.INTERNET and standing is not Standing.UNJUDGED:
            pool = behaviour.pool
            values["pool"] = self.profiles[device].slots.get(pool) or self.add(device, pool)
        return self.add(
            device,
            behaviour,
            standing=int(standing),  # numpy is slow to store an enum
            source=_shared(flow.src_ip) if from_outside else SHARED_COUNTERS + device.slot,
            target=_shared(flow.dst_ip),
            kind=services.SERVICE_KINDS.index(kind),
            direction=len(DIRECTIONS) - 1 if behaviour.inbound else int(behaviour.scope),
            created=flow.clock,
            first_seen=flow.ts,
            **values,
        )

    def make_room(self) -> None:
        """Between batches, since a slot must not change its meaning within one."""
        if len(self._slots) > _SPARE_KEYS + 2 * len(self.table):
            self._slots.clear()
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
        profile = self.profiles[device]
        behaviours = [each for each in profile.slots if each.peer]
        rows = self.table.rows.take([profile.slots[each] for each in behaviours])
        order = np.lexsort((rows["last_end"], rows["totals"][:, 1]))
        learned = np.isin(rows["standing"], (Standing.KNOWN, Standing.FINDING))
        # A poller's local peers are many, and each of them matters.
        remote = rows["direction"] != Scope.LOCAL
        for chosen, most in (
            (~learned, quota),
            (learned & remote, _LEARNED_EACH),
            (learned & ~remote, 2 * MAX_DEVICES),
        ):
            if len(candidates := order[chosen[order]]) > most:
                self.drop(device, [behaviours[n] for n in candidates[: -most // 2]])
                self.forgotten += len(candidates) - most // 2


def _shared(address: str) -> int:
    return crc32(address.encode()) % SHARED_COUNTERS
