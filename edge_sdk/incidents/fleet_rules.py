"""The rules that a fleet's operator publishes: their format, their limits, and a site's choice.

A gateway does not trust them. They name no file, lists arrive already packed, and the limits
bound both the memory and the work for each flow. docs/fleet-settings.md explains them.
"""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Annotated, NamedTuple, TypeVar, get_args

from msgspec import DecodeError, Meta, Struct, msgpack
from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.incidents.blocklist import PackedBlocklist
from edge_sdk.incidents.devices import Device, Text, as_network, is_mac
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.selectors import Selectors
from edge_sdk.incidents.site_rules import (
    Forbid,
    Maintenance,
    Quieting,
    RuleSeverity,
    SiteRules,
    Zone,
    words,
)
from edge_sdk.text import format_bytes, quoted

KEYS = ("forbid", "blocklist", *get_args(Quieting))

_MAX_RULES_BYTES = 200_000
_MAX_UNPACKED_BYTES = 4_000_000
_MAX_ENTRIES = dict.fromkeys(KEYS, 50) | {"blocklist": 4, "device": 2000}
_MAX_WORDS, _MAX_PATTERNS, _MAX_DEVICE_NETWORKS = 1000, 100, 100

_Short = Annotated[str, Meta(max_length=256)]
_Entry = TypeVar("_Entry", Forbid, Maintenance)


class DeviceType(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a fleet may say of a device. Its name and criticality are the site's to give."""

    id: _Short = ""
    mac: _Short = ""
    address: _Short = ""
    type: _Short = ""
    general_purpose: bool | None = None

    def __post_init__(self) -> None:
        self.as_device()  # for its checks

    def as_device(self) -> Device:
        return Device(
            self.id or self.mac or self.address or self.type,
            *(self.id, self.mac, self.address),
            type=self.type,
            general_purpose=self.general_purpose,
        )


class FleetBlocklist(Struct, frozen=True, forbid_unknown_fields=True):
    reason: Text
    severity: RuleSeverity
    packed: PackedBlocklist


class RulesWithoutLists(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys mean what they do in `SiteRules`."""

    forbid: tuple[Forbid, ...] = ()
    zone: tuple[Zone, ...] = ()
    device: tuple[DeviceType, ...] = ()
    home_networks: Text | tuple[Text, ...] = ()
    allow: tuple[Rule, ...] = ()
    maintenance: tuple[Maintenance, ...] = ()

    def __post_init__(self) -> None:
        SiteRules(zone=self.zone, home_networks=self.home_networks)  # for its checks


class FleetRules(NamedTuple):
    rules: RulesWithoutLists = RulesWithoutLists()
    blocklists: tuple[FleetBlocklist, ...] = ()

    @property
    def counts(self) -> dict[str, int]:
        """The number of entries under each key that has any."""
        found = {
            key: len(self.blocklists if key == "blocklist" else words(getattr(self.rules, key)))
            for key in KEYS
        }
        return {key: count for key, count in found.items() if count}


class _PackedRules(Struct, forbid_unknown_fields=True):
    """The rules are encoded apart, so that their size is known before they become objects."""

    rules: bytes
    blocklists: tuple[FleetBlocklist, ...]


def pack_rules(fleet: FleetRules) -> bytes:
    return zlib.compress(
        msgpack.encode(_PackedRules(msgpack.encode(fleet.rules), fleet.blocklists))
    )


def unpack_rules(untrusted: bytes) -> FleetRules:
    """Raises `InputError` if they are malformed, or past a limit."""
    try:
        content = zlib.decompressobj().decompress(untrusted, _MAX_UNPACKED_BYTES + 1)
        _check_size("its lists take", content, _MAX_UNPACKED_BYTES)
        packed = msgpack.decode(content, type=_PackedRules)
        _check_size("its rules take", packed.rules, _MAX_RULES_BYTES)
        fleet = FleetRules(msgpack.decode(packed.rules, type=RulesWithoutLists), packed.blocklists)
    except (zlib.error, DecodeError, UnicodeError, OverflowError, RecursionError) as error:
        raise InputError(f"it is malformed: {str(error)[:200]}") from None
    for key, count in fleet.counts.items():
        _check_count(f"entries under `{key}`", count, _MAX_ENTRIES[key])
    rules = fleet.rules
    networks = (as_network(each.address) for each in rules.device)
    wide = sum(network.num_addresses > 1 for network in networks if network)
    _check_count("networks under `device`", wide, _MAX_DEVICE_NETWORKS)
    _check_words(rules, _zones(rules))
    return fleet


def _check_size(what: str, content: bytes, most: int) -> None:
    if len(content) > most:
        raise InputError(f"{what} more than {format_bytes(most)}")


def _check_count(what: str, count: int, most: int) -> None:
    if count > most:
        raise InputError(f"it has more than {most:,} {what}")


def _check_words(rules: RulesWithoutLists, zones: Mapping[str, tuple[str, ...]]) -> None:
    """A zone counts each time that it is named, since nesting could multiply its members."""
    entries: list[Forbid | Maintenance] = [*rules.forbid, *rules.maintenance]
    given = (word for each in entries for word in _hosts(each))
    every = (each for word in (*given, *zones) for each in _walk(word, zones))
    found = list(islice(every, _MAX_WORDS + 1))
    ports = sum(len(each.ports) for each in rules.forbid)
    _check_count("hosts and ports in its rules and zones", len(found) + ports, _MAX_WORDS)
    plain = ("any", "local", "internet", *zones)
    patterns = [word for word in found if not (word in plain or as_network(word) or is_mac(word))]
    _check_count("names and types in its rules and zones", len(patterns), _MAX_PATTERNS)


def _zones(rules: RulesWithoutLists | SiteRules) -> dict[str, tuple[str, ...]]:
    return {zone.name.lower(): words(zone.members) for zone in rules.zone}


def _host_keys(entry: Forbid | Maintenance) -> tuple[str, ...]:
    return ("from_", "to", "except_") if isinstance(entry, Forbid) else ("hosts",)


def _hosts(entry: Forbid | Maintenance) -> list[str]:
    return [word for key in _host_keys(entry) for word in words(getattr(entry, key))]


def _walk(
    word: str, zones: Mapping[str, tuple[str, ...]], within: tuple[str, ...] = ()
) -> Iterator[str]:
    """The word in lower case and, if it is one of these zones, all the words below it."""
    word = word.strip().lower()
    if word in within:
        raise InputError(f"the zone {quoted(word)} is a member of itself")
    yield word
    for member in zones.get(word, ()):
        yield from _walk(member, zones, (*within, word))


def choose_rules(
    fleet: FleetRules, own: SiteRules, selectors: Selectors, accepted: Collection[str]
) -> tuple[FleetRules, dict[str, Counter[str]]]:
    """What a site takes of a fleet's rules and, for each key, the number declined for each cause.

    The rules that are taken name none of the fleet's zones: their members stand in their place. A
    fleet's zone therefore cannot change what a word means in the site's own rules. `selectors`
    knows the site's own zones and devices.
    """
    rules, declined = fleet.rules, dict[str, Counter[str]]()

    def decline(key: str, cause: str, count: int = 1) -> None:
        declined.setdefault(key, Counter())[cause] += count

    for key in get_args(Quieting):
        is_stated = key == "home_networks" and own.home_networks
        if key in fleet.counts and (is_stated or key not in accepted):
            cause = "the site states its own" if is_stated else "not in `fleet.accept`"
            decline(key, cause, fleet.counts[key])
            rules = replace(rules, **{key: ()})
    own_zones = _zones(own)
    if shadowed := len(_zones(rules).keys() & own_zones):
        decline("zone", "the site states its own", shadowed)
    rules = replace(rules, zone=tuple(it for it in rules.zone if it.name.lower() not in own_zones))
    zones = _zones(rules)
    # A declined zone's name must not be taken for a host name or a device.
    missing = _zones(fleet.rules).keys() - zones.keys() - own_zones.keys()

    def usable(key: str, entries: tuple[_Entry, ...]) -> Iterator[_Entry]:
        for entry in entries:
            hosts = {name: _members(getattr(entry, name), zones) for name in _host_keys(entry)}
            named = (word for each in hosts.values() for word in each)
            unknown = next((it for it in named if it in missing or not selectors.knows(it)), None)
            if unknown is None:
                yield replace(entry, **hosts)
            else:
                decline(key, f"this site has no zone or device {quoted(unknown)}")

    forbid, maintenance = usable("forbid", rules.forbid), usable("maintenance", rules.maintenance)
    rules = replace(rules, forbid=tuple(forbid), maintenance=tuple(maintenance))
    return FleetRules(rules, fleet.blocklists), declined


def _members(hosts: str | tuple[str, ...], zones: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    found = (each for word in words(hosts) for each in _walk(word, zones))
    return tuple(dict.fromkeys(word for word in found if word not in zones))
