"""The settings that an operator publishes for the whole fleet, from a file to their packed form."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, json, to_builtins
from msgspec.structs import asdict

from edge_sdk.errors import InputError
from edge_sdk.incidents.blocklist import Blocklist
from edge_sdk.incidents.devices import Text
from edge_sdk.incidents.fleet_rules import (
    KEYS,
    FleetBlocklist,
    FleetRules,
    RulesWithoutLists,
    choose_rules,
    pack_rules,
    unpack_rules,
)
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.incidents.site_rules import BlocklistFile, RuleSeverity, SiteRules, words
from edge_sdk.protocol.messages import MAX_SETTINGS_BYTES
from edge_sdk.service.config import load_toml
from edge_sdk.storage import read_text
from edge_sdk.text import format_bytes

MAX_REQUEST_BYTES = 16_000_000


class BlocklistText(Struct, frozen=True, forbid_unknown_fields=True):
    reason: Text
    text: str
    severity: RuleSeverity = "high"


class SettingsRequest(RulesWithoutLists, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The API's form, in which each list is given as its text."""

    blocklist: tuple[BlocklistText, ...] = ()


class _SettingsFile(RulesWithoutLists, frozen=True, kw_only=True, forbid_unknown_fields=True):
    blocklist: tuple[BlocklistFile, ...] = ()


class PreparedSettings(NamedTuple):
    content: bytes
    warnings: list[str]


def read_request(path: Path) -> SettingsRequest:
    """From a TOML file with the keys of a gateway's. Raises `InputError` if it is wrong."""
    given = load_toml(path, _SettingsFile)
    lists = tuple(
        BlocklistText(each.reason or each.file.name, read_text(each.file), each.severity)
        for each in given.blocklist
    )
    request = SettingsRequest(**_without_lists(given), blocklist=lists)
    if len(json.encode(request)) > MAX_REQUEST_BYTES:
        raise InputError(f"{path}: with its lists, it is over {format_bytes(MAX_REQUEST_BYTES)}")
    return request


def prepare(request: SettingsRequest) -> PreparedSettings:
    """Pack the settings, or raise `InputError` if a gateway would refuse them."""
    rules = RulesWithoutLists(**_without_lists(request))
    lists, warnings = [], []
    for each in request.blocklist:
        parsed = Blocklist.parse(each.text, each.reason)
        lists.append(FleetBlocklist(each.reason, each.severity, parsed.packed))
        warnings += parsed.problems
    content, site = pack_rules(FleetRules(rules, tuple(lists))), LoadedSite(SiteRules())
    try:
        if len(content) > MAX_SETTINGS_BYTES:
            sizes = map(format_bytes, (len(content), MAX_SETTINGS_BYTES))
            raise InputError("it takes {} when compressed, and the limit is {}".format(*sizes))
        taken, declined = choose_rules(unpack_rules(content), site.rules, site.selectors, KEYS)
        site.with_fleet(taken)
    except InputError as error:
        raise InputError(f"the settings were not published: {error}") from None
    warnings += [
        f"a gateway declines {count:,} under `{key}` if {cause.replace('this site', 'it', 1)}"
        for key, causes in declined.items()
        for cause, count in causes.items()
    ]
    return PreparedSettings(content, warnings)


def _without_lists(settings: RulesWithoutLists) -> dict[str, Any]:
    return {key: value for key, value in asdict(settings).items() if key != "blocklist"}


def describe(content: bytes) -> dict[str, Any]:
    """The settings for JSON, with each list's number of `entries` in place of its text."""
    rules, lists = unpack_rules(content)
    summaries = [
        {"reason": each.reason, "severity": each.severity, "entries": each.packed.entries}
        for each in lists
    ]
    return {
        **to_builtins(rules),
        "home_networks": words(rules.home_networks),
        "blocklist": summaries,
    }
