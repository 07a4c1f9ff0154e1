"""What a flow is to its device: which behaviour, and whether the device has shown it before.

This runs once for each new combination of addresses, name and port, and never for each flow.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge_sdk.devices import services
from edge_sdk.devices.addresses import Scope, provider_of

UPKEEP, TIME_SERVERS = "network upkeep", "time servers"
ANY_PORT = -1

Service = tuple[bool, str, int]
"""Whether it is inbound, its protocol and its port."""

# What the learning period must show before a service counts as roaming.
_ROAMING_PROVIDERS, _ROAMING_PORTS = 3, 4
# Names that differ in their first label alone, and names that differ further up.
_ROAMING_SIBLINGS, _ROAMING_BRANCHES = 2, 4
_SHORTEST_DOMAIN = len("com.au") + 1  # anything shorter may be a public suffix
_FEW = 8
_Item = TypeVar("_Item")
_NUMBERED_LABEL = re.compile(r"(?<![^.])\d+(?=\.)")


class Behaviour(NamedTuple):
    """`peer` is a local device's key, a group's address, a name, or else a network."""

    inbound: bool
    proto: str
    port: int
    peer: str
    scope: Scope

    @property
    def service(self) -> Service:
        return self.inbound, self.proto, self.port

    @property
    def is_named(self) -> bool:
        return self.scope is Scope.INTERNET and "/" not in self.peer and " " not in self.peer

    @property
    def pool(self) -> "Behaviour":
        """The behaviour that sums this service over all the device's Internet peers."""
        port = ANY_PORT if services.is_unassigned(self.proto, self.port) else self.port
        return Behaviour(self.inbound, self.proto, port, "", self.scope)


class Standing(IntEnum):
    """What the baseline says of a flow."""

    KNOWN = 0  # learned, and inside its envelope
    OUTSIDE = 1  # learned, but outside its envelope
    ROAMING = 2  # a new peer or port of a service whose peers or ports keep changing
    NEW = 3
    UNJUDGED = 4  # its device is still being learned, or talks to anyone on the Internet
    FINDING = 5  # it looked like an attack already while its device was learned


def one_of(*codes: IntEnum) -> Callable[[NDArray[np.uint8]], NDArray[np.bool_]]:
    """A test for an array of codes. Comparing one with an enum's member takes ten times as long."""
    table = np.zeros(256, bool)
    table[list(codes)] = True
    return table.take


is_known, is_roaming, is_new = map(one_of, (Standing.KNOWN, Standing.ROAMING, Standing.NEW))
is_novel = one_of(Standing.NEW, Standing.FINDING)
is_unusual = one_of(Standing.OUTSIDE, Standing.ROAMING, Standing.NEW)


class Novelty(IntEnum):
    """What is new about a behaviour, from the least to the most."""

    NOTHING = 0
    PAIR = 1  # the device has used both the peer and the service, but not together
    PEER = 2
    SERVICE = 3
    PEER_AND_SERVICE = 4
    FIRST_INTERNET = 5
    FIRST_INBOUND = 6


class Naming(IntEnum):
    """How an Internet peer was identified."""

    NOT_NEEDED = 0  # it is local, or the feed has no names for this device
    LOOKED_UP = 1
    UNNAMED = 2  # though the device looks up its other peers
    FORGED = 3  # it claimed a known peer's name, at an address that the name never had


@lru_cache(1024)
def peer_name(name: str) -> str:
    """Numbered servers of one pool are one peer."""
    return _NUMBERED_LABEL.sub("*", name.lower().rstrip("."))


class Repertoire(Struct):
    """A summary of what a device has learned, from which a new behaviour is judged.

    Attributes:
        announces_to: The groups that it has sent to on an unassigned port, by protocol. Firmware
            may pick that port anew at each start.
        named_providers: For a service and a provider, the named peer that was found there.
        roaming_providers: The services that have moved between one provider's networks.
        unnamed_services: Those that roam among servers which the device never looks up.
    """

    peers: Collection[str]
    services: Collection[Service]
    roaming_services: Collection[Service]
    roaming_domains: Collection[str]
    roaming_ports: Collection[tuple[str, str]]  # protocol and peer
    announces_to: Collection[tuple[str, str]]
    roaming_providers: Collection[tuple[Service, str]]
    unnamed_services: Collection[Service]
    named_providers: dict[tuple[Service, str], str]
    uses_internet: bool
    uses_names: bool

    @classmethod
    def of(
        cls, learned: Iterable[Behaviour], networks: dict[str, str], dead: Container[Behaviour]
    ) -> "Repertoire":
        """Summarise the learned behaviours.

        Args:
            networks: The named peer that each Internet network has served.
            dead: Connections that were never answered, and so show no server that moves.
        """
        peer_providers = defaultdict(set)
        for network, peer in networks.items():
            peer_providers[peer].add(provider_of(network))
        providers: defaultdict[Service, set[str]] = defaultdict(set)
        ports: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        names, unnamed = set(), Counter[tuple[Service, str]]()
        peers, used, groups, named_providers, uses_internet = set(), set(), set(), {}, False
        for each in learned:
            if each.peer in ("", UPKEEP):
                continue
            peers.add(each.peer)
            used.add(each.service)
            if each.scope is Scope.INTERNET:
                uses_internet = True
            if each.scope is Scope.INTERNET and (each.is_named or each not in dead):
                if each.is_named:
                    names.add(each.peer)
                    for provider in peer_providers[each.peer]:
                        named_providers[_shared((each.service, provider))] = each.peer
                else:
                    unnamed[each.service, provider_of(each.peer)] += 1
                providers[each.service] |= peer_providers[each.peer] or {provider_of(each.peer)}
            if services.is_unassigned(each.proto, each.port):
                peer = "" if each.scope is Scope.INTERNET else each.peer
                ports[each.proto, peer].add(each.port)
                if each.scope is Scope.GROUP:
                    groups.add((each.proto, peer))
        counts = Counter(service for service, _ in unnamed)
        return cls(
            _compact(peers),
            _compact(used),
            _compact([s for s, at in providers.items() if len(at) >= _ROAMING_PROVIDERS]),
            _compact(_branching_domains(names)),
            _compact([key for key, each in ports.items() if len(each) >= _ROAMING_PORTS]),
            _compact(groups),
            _compact([key for key, count in unnamed.items() if count > 1]),
            _compact([s for s, count in counts.items() if count >= _ROAMING_PROVIDERS]),
            named_providers,
            uses_internet,
            uses_names=bool(names),
        )

    def novelty(self, new: Behaviour) -> Novelty:
        if new.inbound and not any(inbound for inbound, _, _ in self.services):
            return Novelty.FIRST_INBOUND
        if new.scope is Scope.INTERNET and not self.uses_internet:
            return Novelty.FIRST_INTERNET
        if new.service in self.services:
            return Novelty.PAIR if new.peer in self.peers else Novelty.PEER
        return Novelty.SERVICE if new.peer in self.peers else Novelty.PEER_AND_SERVICE

    def expects_name(self, proto: str, port: int) -> bool:
        """Whether the device would have looked up an Internet peer of this service."""
        roams = services.is_unassigned(proto, port) and (proto, "") in self.roaming_ports
        by_address = services.kind_of(proto, port) in ("names", "ping")
        return self.uses_names and not (
            roams or by_address or (False, proto, port) in self.unnamed_services
        )

    def roams_to(self, new: Behaviour) -> bool:
        kind = services.kind_of(new.proto, new.port)
        if kind in services.ADMINISTRATION:
            return False
        unassigned = services.is_unassigned(new.proto, new.port)
        if new.scope is Scope.GROUP and unassigned and (new.proto, new.peer) in self.announces_to:
            return True
        if new.scope is not Scope.INTERNET:
            return unassigned and (new.proto, new.peer) in self.roaming_ports
        is_look_up = kind == "names" and (new.proto == "udp" or new.peer in self.peers)
        if not new.inbound and (is_look_up or new.peer == TIME_SERVERS):
            return self.uses_internet  # firmware has fallback servers for both
        if new.is_named and new.peer not in self.peers:
            labels = new.peer.split(".")
            return any(".".join(labels[n:]) in self.roaming_domains for n in range(1, len(labels)))
        if kind == "ping" and new.peer in self.peers:
            return True
        if (new.service, provider_of(new.peer)) in self.roaming_providers:
            return True
        return new.service in self.roaming_services or (
            unassigned and (new.proto, "") in self.roaming_ports
        )


def _compact(items: Collection[_Item]) -> Collection[_Item]:
    """Every device has a repertoire, and even an empty set takes over 200 bytes."""
    return _shared(tuple(items)) if len(items) <= _FEW else frozenset(items)


@lru_cache(1024)
def _shared(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """One copy for all the devices of a model."""
    return items


def _branching_domains(names: set[str]) -> set[str]:
    """The domains under which a device has used several names."""
    siblings = Counter(name.partition(".")[2] for name in names)
    suffixes = {name.split(".", n)[-1] for name in names for n in range(name.count("."))}
    branches = Counter(suffix.partition(".")[2] for suffix in suffixes)
    return {
        domain
        for domain, count in branches.items()
        if "." in domain
        and len(domain) >= _SHORTEST_DOMAIN
        and (siblings[domain] >= _ROAMING_SIBLINGS or count >= _ROAMING_BRANCHES)
    }
