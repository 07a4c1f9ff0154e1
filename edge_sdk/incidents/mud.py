"""Reads a Manufacturer Usage Description (RFC 8520), and says whether it permits a flow."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, field

from edge_sdk.devices.addresses import HomeNetworks, Scope
from edge_sdk.devices.behaviours import peer_name
from edge_sdk.errors import InputError
from edge_sdk.flows.flow import PROTOCOLS
from edge_sdk.incidents.selectors import End

MAX_CHARACTERS = 4_000_000

_ALL_PORTS = range(65_536)
_IP_ETHERTYPES = ("0x0800", "0x86dd", "2048", "34525", "ipv4", "ipv6")
_LOCAL_SERVICES = (("udp", 53), ("tcp", 53), ("udp", 123))  # which every profile permits
_LOCAL_CONTROLLERS = "urn:ietf:params:mud:"


class _Ports(Struct, rename="kebab"):
    operator: str = "eq"
    port: int | None = None
    lower_port: int = 0
    upper_port: int = 65_535

    def as_ranges(self) -> list[range]:
        if self.port is None:
            return [range(self.lower_port, self.upper_port + 1)]
        below, above = _ALL_PORTS[: self.port], _ALL_PORTS[self.port + 1 :]
        choices = {
            "eq": [range(self.port, self.port + 1)],
            "neq": [below, above],
            "lte": [_ALL_PORTS[: self.port + 1]],
            "gte": [_ALL_PORTS[self.port :]],
        }
        if self.operator not in choices:
            raise ValueError(f"there is no port operator {self.operator!r}")
        return choices[self.operator]


class _Transport(Struct, rename="kebab"):
    source_port: _Ports = field(default_factory=_Ports)
    destination_port: _Ports = field(default_factory=_Ports)
    initiated: str = field(default="", name="ietf-mud:direction-initiated")


class _Icmp(Struct):
    type: int | None = None


class _Ip(Struct, rename="kebab"):
    protocol: int | None = None
    source_ipv4_network: str = ""
    source_ipv6_network: str = ""
    destination_ipv4_network: str = ""
    destination_ipv6_network: str = ""
    source_name: str = field(default="", name="ietf-acldns:src-dnsname")
    destination_name: str = field(default="", name="ietf-acldns:dst-dnsname")


class _Ethernet(Struct):
    ethertype: str | int = "ipv4"


class _Matches(Struct):
    ipv4: _Ip | None = None
    ipv6: _Ip | None = None
    tcp: _Transport | None = None
    udp: _Transport | None = None
    icmp: _Icmp | None = None
    eth: _Ethernet | None = None
    classes: dict[str, Any] = field(default_factory=dict, name="ietf-mud:mud")


class _Actions(Struct):
    forwarding: str


class _Ace(Struct):
    actions: _Actions
    matches: _Matches = field(default_factory=_Matches)


class _Aces(Struct):
    ace: list[_Ace] = []


class _Acl(Struct):
    name: str
    type: str = ""
    aces: _Aces = field(default_factory=_Aces)


class _Acls(Struct):
    acl: list[_Acl] = []


class _AclName(Struct):
    name: str


class _AclNames(Struct, rename="kebab"):
    access_list: list[_AclName] = []


class _Policy(Struct, rename="kebab"):
    access_lists: _AclNames = field(default_factory=_AclNames)


class _Mud(Struct, rename="kebab"):
    mud_url: str
    from_device_policy: _Policy = field(default_factory=_Policy)
    to_device_policy: _Policy = field(default_factory=_Policy)


class _MudFile(Struct):
    mud: _Mud = field(name="ietf-mud:mud")
    acls: _Acls | None = field(default=None, name="ietf-access-control-list:acls")
    # The container's name in the drafts, which many published profiles follow.
    draft_acls: _Acls | None = field(default=None, name="ietf-access-control-list:access-lists")


class Opening(NamedTuple):
    """A flow's first packet, as a profile sees it. An ICMP flow's source port is its type.

    Attributes:
        peer_urls: The profiles that the operator has given to the peer.
        has_look_ups: The feed shows DNS, so a peer with no verified name was not looked up.
    """

    peer: End
    proto: str
    src_port: int
    dst_port: int
    from_device: bool
    peer_is_controller: bool
    peer_urls: list[str]
    has_look_ups: bool


class _Entry(NamedTuple):
    accepts: bool
    proto: str
    src_ports: list[range]
    dst_ports: list[range]
    tests: list[Callable[[Opening], bool]]


class MudProfile:
    """Matches that a flow record cannot show, such as flags or a TTL, are taken as met.

    Attributes:
        source_port_edges: Source ports between the same two edges are treated alike.

    Raises:
        InputError: It is no MUD file.
    """

    def __init__(self, text: str, source: str) -> None:
        try:
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"it is larger than {MAX_CHARACTERS // 10**6} MB")
            file = msgspec.json.decode(text, type=_MudFile, strict=False)
            self.url = file.mud.mud_url
            self._maker = urlsplit(self.url).hostname
            acls = {acl.name: acl for acl in (file.acls or file.draft_acls or _Acls()).acl}
            self._entries = {
                True: list(self._compile(file.mud.from_device_policy, acls, from_device=True)),
                False: list(self._compile(file.mud.to_device_policy, acls, from_device=False)),
            }
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(f"{source}: is not a MUD file (RFC 8520): {error}") from None
        ranges = [r for side in self._entries.values() for each in side for r in each.src_ports]
        self.source_port_edges = {edge for each in ranges for edge in (each.start, each.stop)}

    def permits(self, flow: Opening) -> bool:
        """The first entry that matches decides, and what no entry matches is denied."""
        for entry in self._entries[flow.from_device]:
            if (
                entry.proto in ("", flow.proto)
                and any(flow.dst_port in ports for ports in entry.dst_ports)
                and any(flow.src_port in ports for ports in entry.src_ports)
                and all(test(flow) for test in entry.tests)
            ):
                return entry.accepts
        is_local = flow.from_device and flow.peer.scope is Scope.LOCAL
        return is_local and (flow.proto, flow.dst_port) in _LOCAL_SERVICES

    def _compile(
        self, policy: _Policy, acls: dict[str, _Acl], *, from_device: bool
    ) -> Iterator[_Entry]:
        for listed in policy.access_lists.access_list:
            if not (acl := acls.get(listed.name)):
                raise ValueError(f"it names the access list {listed.name!r}, and has none such")
            for ace in acl.aces.ace:
                matches = ace.matches
                transport = matches.tcp or matches.udp or _Transport()
                is_ip = not matches.eth or str(matches.eth.ethertype).lower() in _IP_ETHERTYPES
                # An entry for the replies to the other side's connections opens nothing.
                if is_ip and transport.initiated != ("to-device" if from_device else "from-device"):
                    yield self._entry(ace, transport, acl.type, from_device=from_device)

    def _entry(self, ace: _Ace, transport: _Transport, kind: str, *, from_device: bool) -> _Entry:
        matches, accepts = ace.matches, ace.actions.forwarding.endswith("accept")
        ip = matches.ipv4 or matches.ipv6 or _Ip()
        proto = next((name for name in ("tcp", "udp", "icmp") if getattr(matches, name)), "")
        if ip.protocol is not None:
            proto = PROTOCOLS.get(ip.protocol, str(ip.protocol))
        if from_device:
            name = ip.destination_name
            network = ip.destination_ipv4_network or ip.destination_ipv6_network
        else:
            name, network = ip.source_name, ip.source_ipv4_network or ip.source_ipv6_network
        tests = [self._class_test(*each) for each in matches.classes.items()]
        if name:
            tests.append(_name_test(name, accepts=accepts))
        if network:
            ranges = HomeNetworks([network])
            tests.append(lambda flow: flow.peer.address in ranges)
        elif matches.ipv4 or matches.ipv6 or "ipv" in kind:
            is_ipv6 = bool(matches.ipv6) or (not matches.ipv4 and "ipv6" in kind)
            tests.append(lambda flow: (":" in flow.peer.address) == is_ipv6)
        sources = _Ports(port=matches.icmp.type) if matches.icmp else transport.source_port
        ports = sources.as_ranges(), transport.destination_port.as_ranges()
        return _Entry(accepts, proto, *ports, tests)

    def _class_test(self, kind: str, value: object) -> Callable[[Opening], bool]:
        if kind == "local-networks" or str(value).startswith(_LOCAL_CONTROLLERS):
            return lambda flow: flow.peer.scope is not Scope.INTERNET
        if kind in ("controller", "my-controller"):
            return lambda flow: flow.peer_is_controller
        if kind == "model":
            return lambda flow: value in flow.peer_urls
        if kind in ("manufacturer", "same-manufacturer"):
            maker = str(value).lower() if kind == "manufacturer" else self._maker
            return lambda flow: any(urlsplit(url).hostname == maker for url in flow.peer_urls)
        raise ValueError(f"there is no class of hosts {kind!r}")


def _name_test(name: str, *, accepts: bool) -> Callable[[Opening], bool]:
    expected = peer_name(name)

    def test(flow: Opening) -> bool:
        peer = flow.peer
        if peer.address == name:  # the type allows an address
            return True
        if peer.name:
            is_believed = peer.name_is_verified or not flow.has_look_ups or not accepts
            return is_believed and peer_name(peer.name) == expected
        # With no names in the feed, only the protocol and the port can be checked.
        return accepts and not flow.has_look_ups and peer.scope is not Scope.GROUP

    return test
