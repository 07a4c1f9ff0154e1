"""Files each flow under a behaviour of a device, and judges a behaviour when it first shows."""

from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any
from zlib import crc32

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge_sdk.devices import services
from edge_sdk.devices.addresses import Scope, network_of, provider_of
from edge_sdk.devices.behaviours import (
    ANY_PORT,
    TIME_SERVERS,
    UPKEEP,
    Behaviour,
    Naming,
    Novelty,
    Standing,
    peer_name,
)
from edge_sdk.devices.catalogue import Catalogue, shared_counter
from edge_sdk.devices.identity import KnownDevice
from edge_sdk.devices.measures import DIRECTIONS, SHARED_COUNTERS
from edge_sdk.devices.probes import Run, find_runs
from edge_sdk.devices.running import Slots
from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.names import domain_of
from edge_sdk.flows.repeats import without_repeats

_NETWORKS_EACH, _SERVICES_EACH = 256, 512  # for each device
_SERVER_CLIENTS = 3  # with so many, one more client is no change for a server
_GENERAL_PURPOSE_DOMAINS = 32

CLAIMS = ("tls", "http")
"""The values of `named_by` for a name that is only the sender's word."""


class _Flow(Struct, gc=False):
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


_KEY = _Flow.__struct_fields__[: _Flow.__struct_fields__.index("src_port")]


class FlowFiler:
    """Works out the first flow with given addresses, name and port, and looks up the rest."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._devices, self._table = catalogue, catalogue.devices, catalogue.table
        self._profiles, self._filed = catalogue.profiles, catalogue.filed
        self._moves = 0
        self._names_came = self._names_missed = False

    def file(self, batch: Batch, clock: NDArray[np.float64]) -> Slots:
        """Each flow's row in the catalogue's table. Call its `make_room` between batches."""
        self._forget_moved()
        if len(clock) == 1:
            key = tuple([batch[n].item() if n in batch else "" for n in _KEY])
            if slot := self._filed.get(key):
                return np.array([slot], np.intp)
        keys = {name: batch[name] for name in _KEY if name in batch}
        kept, places = without_repeats(*keys.values())
        found = map(self._filed.get, zip(*_columns(select(keys, kept), _KEY)), repeat(0))  # noqa: B905
        slots = np.fromiter(found, np.intp, len(kept))[places]
        (rows,) = (slots == 0).nonzero()
        if len(rows):
            flows = {n: batch[n][rows] for n in _Flow.__struct_fields__ if n in batch}
            flows["clock"] = clock[rows]
            flows["conversed"] = (flows["src_packets"] > 2) & (flows["dst_packets"] > 1)
            slots[rows] = self._file_all(flows)
        return slots

    def _file_all(self, flows: Batch) -> Slots:
        """In their order, except that a run of probes is filed when its first flow is reached."""
        slots, done = np.zeros(len(flows["ts"]), np.intp), 0

        def file_until(end: int) -> None:
            rows = done + np.flatnonzero(slots[done:end] == 0)
            slots[rows] = self._file_each(select(flows, rows))

        for rows in find_runs(flows, self._catalogue):
            file_until(rows[0] + 1)
            done, probes = rows[0] + 1, select(flows, rows)
            run = Run(probes, slots.item(rows[0]), self._catalogue)
            slots[rows[1:]] = run.file(partial(self._file_row, probes))[1:]
        file_until(len(slots))
        return slots

    def _file_row(self, flows: Batch, row: int) -> int:
        return self._file_each(select(flows, slice(row, row + 1)))[0]

    def _file_each(self, flows: Batch) -> list[int]:
        columns = _columns(flows, _Flow.__struct_fields__)
        return [
            self._filed.get(key) or self._file_anew(flow, key)
            for key, flow in zip(zip(*columns[: len(_KEY)]), map(_Flow, *columns))  # noqa: B905
        ]

    def _file_anew(self, flow: _Flow, key: tuple[Any, ...]) -> int:
        self._names_came |= bool(flow.dst_name or flow.query)
        src, dst = self._scopes(flow)
        sender, receiver = self._ends(flow, src, dst)
        self._forget_moved()

        if services.is_upkeep(flow.proto, flow.src_port, flow.dst_port, dst):
            return self._upkeep(
                sender or receiver or self._catalogue.nobody, flow, inbound=not sender
            )
        if receiver and self._is_late_reply(flow, receiver, sender):
            return self._upkeep(receiver, flow, inbound=True)
        if sender and dst is Scope.INTERNET and self._is_connections_end(flow, sender):
            return self._upkeep(sender, flow, inbound=False)

        if receiver and flow.conversed:
            self._catalogue.confirm(receiver, flow.ts, flow.clock, conversed=True)
        if sender:
            slot = self._outbound(flow, sender, receiver, dst)
            if not self._catalogue.confirm(sender, flow.ts, flow.clock, conversed=flow.conversed):
                return slot
        elif receiver:
            behaviour = Behaviour(True, flow.proto, flow.dst_port, network_of(flow.src_ip), src)
            slot = self._slot(receiver, behaviour, flow)
        else:
            ends = f"{flow.src_ip} {flow.dst_ip}"
            behaviour = Behaviour(False, flow.proto, flow.dst_port, ends, dst)
            slot = self._slot(self._catalogue.nobody, behaviour, flow)
        is_late = self._devices.is_late
        if not (is_late(flow.src_ip, flow.ts) or is_late(flow.dst_ip, flow.ts)):
            self._catalogue.note_filed(key, slot, sender or receiver or self._catalogue.nobody)
        return slot

    def _scopes(self, flow: _Flow) -> tuple[Scope, Scope]:
        src, dst = self._catalogue.home.scope(flow.src_ip), self._catalogue.home.scope(flow.dst_ip)
        if dst is Scope.LOCAL and flow.dst_ip.endswith(".255"):
            return src, Scope.GROUP
        if src is dst is Scope.LOCAL and services.is_media(
            flow.proto, flow.src_port, flow.dst_port
        ):
            # To cross a NAT, a device also tries its peer's private address on the far side.
            ends = flow.src_ip, flow.dst_ip
            src_known, dst_known = (end in self._devices.by_address for end in ends)
            if src_known != dst_known and len({end.partition(".")[0] for end in ends}) > 1:
                return (src, Scope.INTERNET) if src_known else (Scope.INTERNET, dst)
        return src, dst

    def _forget_moved(self) -> None:
        if self._moves != self._devices.moves:
            self._moves = self._devices.moves
            self._catalogue.forget_filed()

    def _ends(
        self, flow: _Flow, src: Scope, dst: Scope
    ) -> tuple[KnownDevice | None, KnownDevice | None]:
        devices, sender, receiver = self._devices, None, None
        if flow.conversed and {src, dst} == {Scope.LOCAL, Scope.INTERNET}:
            devices.mark_router(flow.dst_mac if src is Scope.LOCAL else flow.src_mac)
        if src is Scope.LOCAL:
            sender = self._catalogue.identify(
                flow.src_ip, flow.src_mac, flow.device, flow.ts, flow.clock
            )
        elif flow.src_ip == "0.0.0.0" and flow.src_mac:
            devices.note_lease_request(flow.src_mac, flow.ts)
        if dst is Scope.LOCAL and flow.conversed:
            on_link = flow.dst_mac != flow.src_mac and network_of(flow.src_ip) == network_of(
                flow.dst_ip
            )
            mac = flow.dst_mac if on_link else ""
            receiver = self._catalogue.identify(flow.dst_ip, mac, "", flow.ts, flow.clock)
        elif dst is Scope.LOCAL:
            receiver = devices.holder(flow.dst_ip, flow.ts)
        return sender, receiver

    def _is_late_reply(self, flow: _Flow, receiver: KnownDevice, src: KnownDevice | None) -> bool:
        """Packets of the receiver's own connection, after the sensor had closed its record."""
        if not services.is_unassigned(flow.proto, flow.dst_port):
            return False
        profile = self._profiles[receiver]
        network = src.key if src else network_of(flow.src_ip)
        scope = Scope.LOCAL if src else Scope.INTERNET
        for peer in network, profile.networks.get(network, TIME_SERVERS):
            called = Behaviour(False, flow.proto, flow.src_port, peer, scope)
            if called in profile.slots:
                return True
        if src or self._catalogue.is_learning(receiver, flow.clock):
            return False
        # The connection may be older than the baseline, and its server one never seen.
        return (False, flow.proto, flow.src_port) in self._catalogue.repertoire(receiver).services

    def _is_connections_end(self, flow: _Flow, sender: KnownDevice) -> bool:
        """The last packets of an old connection: answered, yet too few to open one and use it."""
        if flow.proto != "tcp" or flow.dst_name or self._catalogue.is_learning(sender, flow.clock):
            return False
        is_fragment = flow.src_packets < min(flow.dst_packets, 3)
        return (
            is_fragment
            and (False, "tcp", flow.dst_port) in self._catalogue.repertoire(sender).services
        )

    def _upkeep(self, device: KnownDevice, flow: _Flow, *, inbound: bool) -> int:
        behaviour = Behaviour(inbound, flow.proto, ANY_PORT, UPKEEP, Scope.GROUP)
        return self._profiles[device].slots.get(behaviour) or self._create(
            device, behaviour, flow, Standing.KNOWN
        )

    def _outbound(
        self, flow: _Flow, sender: KnownDevice, receiver: KnownDevice | None, scope: Scope
    ) -> int:
        learning = self._catalogue.is_learning(sender, flow.clock)
        undecided = not sender.general_purpose and sender.stated.general_purpose is None
        if learning and undecided and (name := flow.query or flow.dst_name):
            self._count_domain(sender, name)
        peer, naming = receiver.key if receiver else flow.dst_ip, Naming.NOT_NEEDED
        if scope is Scope.INTERNET:
            peer, naming = self._internet_peer(flow, sender, learning=learning)
        behaviour = Behaviour(False, flow.proto, flow.dst_port, peer, scope)
        return self._slot(sender, behaviour, flow, naming, receiver)

    def _count_domain(self, device: KnownDevice, name: str) -> None:
        domains, domain = self._profiles[device].domains, crc32(domain_of(name.lower()).encode())
        if domain not in domains and "." in name and not name.endswith((".local", ".arpa")):
            domains.append(domain)
            if len(domains) >= _GENERAL_PURPOSE_DOMAINS:
                self._catalogue.make_general_purpose(device)

    def _internet_peer(
        self, flow: _Flow, device: KnownDevice, *, learning: bool
    ) -> tuple[str, Naming]:
        if services.asks_the_time(flow.proto, flow.dst_port, flow.src_bytes, flow.src_packets):
            return TIME_SERVERS, Naming.NOT_NEEDED
        network, profile = network_of(flow.dst_ip), self._profiles[device]
        if device.general_purpose:
            return network, Naming.LOOKED_UP if flow.dst_name else Naming.NOT_NEEDED
        networks, name = profile.networks, peer_name(flow.dst_name)
        if learning:
            if name and flow.named_by not in CLAIMS and name not in profile.looked_up:
                profile.looked_up = [*profile.looked_up[-_NETWORKS_EACH:], name]
            if (
                flow.named_by in CLAIMS
                and networks.get(network) != name
                and (fleet := self._catalogue.fleet)
            ):
                claimed = Behaviour(False, flow.proto, flow.dst_port, name, Scope.INTERNET)
                if fleet.disputes(device, claimed, network):
                    return network, Naming.FORGED
        else:
            repertoire, service = (
                self._catalogue.repertoire(device),
                (False, flow.proto, flow.dst_port),
            )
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
        slots = self._profiles[device].slots
        if slot := slots.get(behaviour):
            return slot
        # The device may have been learned while the feed had no name for this peer.
        unnamed = behaviour.is_named and behaviour._replace(peer=network_of(flow.dst_ip))
        rows = self._table.rows
        if unnamed and unnamed in slots and rows["standing"].item(slots[unnamed]) == Standing.KNOWN:
            slots[behaviour] = slot = slots.pop(unnamed)
            self._catalogue.behaviours[slot], self._profiles[device].repertoire = behaviour, None
            return slot
        standing, novelty = self._judge(device, behaviour, flow, receiver)
        if naming in (Naming.UNNAMED, Naming.FORGED):
            standing = Standing.NEW
        slot = self._create(
            device, behaviour, flow, standing, novelty=int(novelty), naming=int(naming)
        )
        # Only a device that is being learned has a new behaviour that is known.
        if standing is Standing.KNOWN and (fleet := self._catalogue.fleet):
            fleet.judge_new(self._catalogue, device, behaviour)
        return slot

    def _judge(
        self, device: KnownDevice, new: Behaviour, flow: _Flow, receiver: KnownDevice | None
    ) -> tuple[Standing, Novelty]:
        browsing = device.general_purpose and new.scope is Scope.INTERNET and not new.inbound
        if browsing or device is self._catalogue.nobody:
            return Standing.UNJUDGED, Novelty.NOTHING
        learning = self._catalogue.is_learning(device, flow.clock)
        if receiver and learning:
            if not self._admits(receiver, device, new, flow.clock):
                serves = self._profiles[receiver].clients
                return Standing.NEW, Novelty.PEER if serves else Novelty.FIRST_INBOUND
        elif receiver and services.kind_of(new.proto, new.port) in ("names", "time"):
            clients = self._profiles[receiver].clients.get((new.proto, new.port), ())
            if len(clients) > 1:
                return Standing.ROAMING, Novelty.PEER  # the site's own resolver or time server
        if learning:
            self._profiles[device].repertoire = None
            return Standing.KNOWN, Novelty.NOTHING
        repertoire = self._catalogue.repertoire(device)
        novelty = repertoire.novelty(new)
        serves_nobody = receiver and not self._profiles[receiver].clients
        if receiver and serves_nobody and not self._catalogue.is_learning(receiver, flow.clock):
            novelty = Novelty.FIRST_INBOUND
        return Standing.ROAMING if repertoire.roams_to(new) else Standing.NEW, novelty

    def _admits(
        self, server: KnownDevice, client: KnownDevice, new: Behaviour, clock: float
    ) -> bool:
        """Whether a client that is still being learned may use this service unremarked."""
        offered, service = self._profiles[server].clients, (new.proto, new.port)
        clients, kind = offered.get(service, []), services.kind_of(*service)
        if not self._catalogue.is_learning(server, clock):
            shared = len(clients) >= _SERVER_CLIENTS and kind != "login"
            # Only the operator's types count: what a device says of itself relaxes nothing.
            types = {each.stated.type for key in clients if (each := self._devices.by_key.get(key))}
            return shared or client.stated.type in types - {""} or kind in ("names", "time")
        if len(clients) < _SERVER_CLIENTS and len(offered) < _SERVICES_EACH:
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
        from_outside = behaviour.inbound or device is self._catalogue.nobody
        kind = "upkeep" if behaviour.peer == UPKEEP else services.kind_of(flow.proto, flow.dst_port)
        if behaviour.scope is Scope.INTERNET and standing is not Standing.UNJUDGED:
            pool = behaviour.pool
            values["pool"] = self._profiles[device].slots.get(pool) or self._catalogue.add(
                device, pool
            )
        return self._catalogue.add(
            device,
            behaviour,
            standing=int(standing),  # numpy is slow to store an enum
            source=shared_counter(flow.src_ip) if from_outside else SHARED_COUNTERS + device.slot,
            target=shared_counter(flow.dst_ip),
            kind=services.SERVICE_KINDS.index(kind),
            direction=len(DIRECTIONS) - 1 if behaviour.inbound else int(behaviour.scope),
            created=flow.clock,
            first_seen=flow.ts,
            **values,
        )


def _columns(flows: Batch, names: Iterable[str]) -> list[Iterable[Any]]:
    return [flows[name].tolist() if name in flows else repeat("") for name in names]
