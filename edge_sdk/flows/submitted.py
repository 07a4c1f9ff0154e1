"""Validates the records that come beside flows from a program: look-ups and announcements."""

import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_network
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from edge_sdk.errors import InputError
from edge_sdk.flows import _values
from edge_sdk.flows.announcements import Announcement, device_text, mud_url
from edge_sdk.flows.flow import Flow, FlowLike, parse_flow
from edge_sdk.flows.limits import MAX_LINE_BYTES, MAX_SECONDS
from edge_sdk.flows.names import spell_name
from edge_sdk.text import quoted


class LookUp(msgspec.Struct, frozen=True, tag="lookup"):
    """`src_ip` asked for `name`, and got these addresses. Its later flows to them get the name."""

    ts: float
    src_ip: str
    name: str
    addresses: Annotated[list[str], Meta(max_length=64)]


class _Typed(msgspec.Struct):
    type: str = ""


Record = Flow | LookUp | Announcement
RecordLike = FlowLike | LookUp | Announcement

_TAGS = {LookUp: "lookup", Announcement: "announcement"}
_TEXTS = ("host_name", "vendor_class", "model", "software", "application")
_DHCP_OPTIONS = re.compile(r"([0-9]{1,3}(,[0-9]{1,3}){0,23})?")
_NOT_A_RECORD = (ValueError, RecursionError, msgspec.DecodeError)


def parse_record(record: RecordLike) -> Record:
    """As `parse_flow`, but a record whose `type` is `lookup` or `announcement` is one of those.

    Raises:
        InputError: A field is missing, of the wrong type or out of range.
    """
    if isinstance(record, LookUp | Announcement):
        return _parse_other({"type": _TAGS[type(record)], **asdict(record)})
    try:
        return parse_flow(record)
    except InputError:
        if isinstance(record, Flow) or _type_of(record) not in _TAGS.values():
            raise
    return _parse_other(record)


def _type_of(record: Mapping[str, Any] | str | bytes) -> object:
    if isinstance(record, Mapping):
        return record.get("type")
    with suppress(TypeError, *_NOT_A_RECORD):
        if len(record) <= MAX_LINE_BYTES:
            return msgspec.json.decode(record, type=_Typed).type
    return None


def _parse_other(record: Mapping[str, Any] | str | bytes) -> LookUp | Announcement:
    parse: Any = msgspec.convert if isinstance(record, Mapping) else msgspec.json.decode
    try:
        parsed: LookUp | Announcement = parse(record, type=LookUp | Announcement, strict=False)
        if not 0 <= parsed.ts <= MAX_SECONDS:
            raise ValueError("`ts` is out of range")
        return _look_up(parsed) if isinstance(parsed, LookUp) else _announcement(parsed)
    except _NOT_A_RECORD as error:
        raise InputError(f"not a valid {_type_of(record)}: {error}") from None


def _look_up(given: LookUp) -> LookUp:
    if not (name := spell_name(given.name)):
        raise ValueError("`name` is empty")
    addresses = [_spelled(_values.address, address) for address in given.addresses]
    return LookUp(given.ts, _spelled(_values.address, given.src_ip), name, addresses)


def _announcement(given: Announcement) -> Announcement:
    if not _DHCP_OPTIONS.fullmatch(given.dhcp_options):
        raise ValueError("`dhcp_options` is not a list of up to 24 numbers, such as 1,3,6,15")
    if given.mud_url != mud_url(given.mud_url):
        raise ValueError("`mud_url` is not an https URL of at most 255 characters")
    checked = replace(
        given,
        address=given.address and _spelled(_values.address, given.address),
        mac=_spelled(_values.mac, given.mac),
        network=given.network and _spelled(_network, given.network),
        **{field: device_text(getattr(given, field)) for field in _TEXTS},
    )
    if not (checked.address or checked.mac):
        raise ValueError("it needs `address` or `mac`")
    return checked


def _network(text: str) -> str:
    try:
        address, _, length = text.partition("/")
        return str(ip_network(f"{_values.address(address)}/{length}", strict=False))
    except ValueError:
        raise ValueError("is not a network such as 10.0.0.0/24") from None


def _spelled(spell: Any, text: str) -> str:
    try:
        return str(spell(text))
    except ValueError as error:
        raise ValueError(f"{quoted(text)} {error}") from None
