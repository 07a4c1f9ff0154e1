"""Describes what each type of device has been learned to do, as a MUD file (RFC 8520)."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from zlib import crc32

from edge_sdk.devices import services
from edge_sdk.devices.addresses import Scope
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import TIME_SERVERS, UPKEEP, Behaviour
from edge_sdk.devices.identity import KnownDevice
from edge_sdk.flows.flow import PROTOCOLS
from edge_sdk.incidents.devices import as_network
from edge_sdk.text import format_utc, one_line

_NUMBERS = {name: number for number, name in reversed(PROTOCOLS.items())}
_ICMPV6 = 58
_HIGH_PORTS = (1024, 65_535)
_DHCP_SERVER = 67
_HOST_NAME = re.compile(
    r"([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9])?\.)*[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
)
_ANYWHERE, _LOCAL = "", "local"


class _Permit(NamedTuple):
    """`peer` is a network, a name, `_ANYWHERE` or `_LOCAL`."""

    version: int
    inbound: bool
    proto: str
    ports: tuple[int, int]
    peer: str


def mud_files(baseline: Baseline) -> dict[str, dict[str, Any]]:
    """Each profile as JSON, by its file's name. A device of no known type gets its own.

    Changes and standing findings are left out, and so are general-purpose hosts.
    """
    permits: defaultdict[KnownDevice, set[_Permit]] = defaultdict(set)
    for device in baseline.devices():
        for whose, permit in _permits(baseline, device):
            permits[whose].add(permit)
    types: defaultdict[str, list[KnownDevice]] = defaultdict(list)
    for device in baseline.devices():
        if not device.general_purpose and permits[device]:
            types[device.type or device.address].append(device)
    files: dict[str, dict[str, Any]] = {}
    last_seen = baseline.catalogue.devices.times.rows["last_seen"]
    for type_, devices in sorted(types.items()):
        stem = re.sub("[^a-z0-9]+", "-", type_.lower()).strip("-")[:48]
        if not stem or f"{stem}.json" in files:
            stem = f"{stem or 'type'}-{crc32(type_.encode()):08x}"
        allowed = sorted(set[_Permit]().union(*(permits[each] for each in devices)))
        updated = max(last_seen.item(each.slot) for each in devices)
        files[f"{stem}.json"] = _document(stem, type_, allowed, updated)
    return files


def _permits(baseline: Baseline, device: KnownDevice) -> Iterator[tuple[KnownDevice, _Permit]]:
    """For the device, and for the local servers that it calls."""
    catalogue = baseline.catalogue
    repertoire, profile = catalogue.repertoire(device), catalogue.profiles[device]
    versions = {6 if ":" in each else 4 for each in device.addresses if each[:5] != "fe80:"} or {4}
    if device.description and device.description.dhcp_options:
        yield device, _Permit(4, False, "udp", (_DHCP_SERVER, _DHCP_SERVER), _LOCAL)
    for each in catalogue.learned(device):
        if each.peer == UPKEEP or (each.proto not in _NUMBERS and not each.proto.isdigit()):
            continue
        ports, is_internet = (each.port, each.port), each.scope is Scope.INTERNET
        roams = (each.proto, "" if is_internet else each.peer) in repertoire.roaming_ports
        if roams and services.is_unassigned(each.proto, each.port):
            ports = _HIGH_PORTS
        if server := catalogue.devices.by_key.get(each.peer):
            peers = _addresses(server)
            for client in _addresses(device):
                yield server, _Permit(_version(client), True, each.proto, ports, client)
        elif is_internet and (
            each.peer == TIME_SERVERS
            or (not each.is_named and (roams or each.service in repertoire.unnamed_services))
        ):
            peers = [_ANYWHERE]
        else:
            peers = _spell(each, profile.networks)
        for peer in peers:
            for version in {_version(peer)} if as_network(peer) else versions:
                yield device, _Permit(version, each.inbound, each.proto, ports, peer)


def _addresses(device: KnownDevice) -> list[str]:
    """Its current IPv4 address, and those of IPv6."""
    return [each for each in device.addresses if ":" in each or each == device.address]


def _spell(behaviour: Behaviour, networks: dict[str, str]) -> list[str]:
    if as_network(behaviour.peer) or _HOST_NAME.fullmatch(behaviour.peer):
        return [behaviour.peer]
    # MUD has no wildcard for a pool's numbered names.
    return [network for network, peer in networks.items() if peer == behaviour.peer]


def _version(address: str) -> int:
    return 6 if ":" in address else 4


def _document(stem: str, type_: str, permits: list[_Permit], updated: float) -> dict[str, Any]:
    mud: dict[str, Any] = {
        "mud-version": 1,
        "mud-url": f"https://mud.invalid/{stem}.json",  # a domain that never resolves
        "last-update": format_utc(updated, "%Y-%m-%dT%H:%M:%SZ"),
        "is-supported": True,
        "systeminfo": one_line(type_)[:60],
    }
    acls = []
    for side in "from", "to":
        names = []
        for version in sorted({each.version for each in permits}):
            name = f"{side}-ipv{version}-{stem[-48:]}"
            matches = [
                _matches(p, from_device=side == "from") for p in permits if p.version == version
            ]
            aces = [
                {"name": str(number), "matches": each, "actions": {"forwarding": "accept"}}
                for number, each in enumerate(matches, 1)
            ]
            acls.append({"name": name, "type": f"ipv{version}-acl-type", "aces": {"ace": aces}})
            names.append({"name": name})
        mud[f"{side}-device-policy"] = {"access-lists": {"access-list": names}}
    return {"ietf-mud:mud": mud, "ietf-access-control-list:acls": {"acl": acls}}


def _matches(permit: _Permit, *, from_device: bool) -> dict[str, Any]:
    """For the packets of one direction. An access list keeps no state, so replies need it too."""
    version, proto, (low, high) = permit.version, permit.proto, permit.ports
    number = _ICMPV6 if (proto, version) == ("icmp", 6) else _NUMBERS.get(proto) or int(proto)
    ip: dict[str, Any] = {"protocol": number}
    matches: dict[str, Any] = {f"ipv{version}": ip}
    if permit.peer == _LOCAL:
        matches["ietf-mud:mud"] = {"local-networks": [None]}
    elif network := as_network(permit.peer):
        ip[f"{'destination' if from_device else 'source'}-ipv{version}-network"] = str(network)
    elif permit.peer:
        ip[f"ietf-acldns:{'dst' if from_device else 'src'}-dnsname"] = permit.peer
    if proto in ("tcp", "udp"):
        ports: dict[str, object] = {"operator": "eq", "port": low}
        if low != high:
            ports = {"lower-port": low, "upper-port": high}
        end = "source" if from_device == permit.inbound else "destination"
        matches[proto] = {f"{end}-port": ports}
    if proto == "tcp":
        initiated = "to-device" if permit.inbound else "from-device"
        matches[proto]["ietf-mud:direction-initiated"] = initiated
    return matches
