"""Validates single flows, and converts them to and from batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from edge_sdk.errors import InputError
from edge_sdk.flows import _values
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_COUNT, MAX_LINE_BYTES, MAX_SECONDS
from edge_sdk.flows.names import server_name, spell_name
from edge_sdk.flows.problems import OnProblem, Tally, log_problem
from edge_sdk.text import quoted

PROTOCOLS = _values.PROTOCOLS
"""How flows spell each IP protocol that has a name."""

_Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]


class Flow(msgspec.Struct, omit_defaults=True, gc=False):
    """A flow from `src`, which opened it. Bytes are counted at the IP layer.

    Attributes:
        ts: Its start, in seconds since 1970.
        proto: A name such as `tcp`; `parse_flow` takes a protocol number too.
        device: The firmware's own id for the source, if it has one.
        dst_name: The name that the source looked up to get `dst_ip`, or else sent to it.
        named_by: Where that name came from: `dns`, `tls` (SNI) or `http` (Host).
        query: The name that a DNS flow asks for.
        uid: The sensor's own id for the flow.
        ended: How a TCP connection ended: `closed`, `reset`, `refused`, `unanswered` or `open`.
    """

    ts: _Seconds
    duration: _Seconds
    proto: str | int
    src_ip: str
    src_port: _Port
    dst_ip: str
    dst_port: _Port
    src_packets: _Count
    dst_packets: _Count
    src_bytes: _Count
    dst_bytes: _Count
    src_mac: str | None = ""
    device: str | None = ""
    dst_mac: str | None = ""
    dst_name: str | None = ""
    named_by: str | None = ""
    query: str | None = ""
    uid: str | None = ""
    ended: str | None = ""


class _LabelledFlow(Flow, gc=False):
    label: str = ""


FlowLike = Flow | Mapping[str, Any] | str | bytes

_DECODER = msgspec.json.Decoder(Flow, strict=False)
_KEYS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_KNOWN_KEYS = frozenset({*_LabelledFlow.__struct_fields__, "row"})
SPELLINGS: dict[str, Callable[[str], str]] = {
    "proto": _values.protocol,
    "src_ip": _values.address,
    "dst_ip": _values.address,
    "src_mac": _values.mac,
    "device": _values.name,
    "dst_mac": _values.mac,
    "dst_name": server_name,
    "named_by": _values.one_of("dns", "tls", "http"),
    "query": spell_name,
    "uid": _values.name,
    "ended": _values.one_of("closed", "reset", "refused", "unanswered", "open"),
}
OPTIONAL_COLUMNS = Flow.__struct_fields__[-len(Flow.__struct_defaults__) :]
"""Text columns that a batch has only if one of its flows has a value."""

_DTYPES = [
    object if name in SPELLINGS else np.float64 if name in ("ts", "duration") else np.int64
    for name in Flow.__struct_fields__
]


def parse_flow(flow: FlowLike) -> Flow:
    """Check a flow, a dict or a JSON line, and return a copy in canonical spellings.

    Keys that a flow does not have, such as `label`, are ignored.

    Raises:
        InputError: A field is missing, of the wrong type or out of range.
    """
    try:
        if not isinstance(flow, str | bytes):
            fields = msgspec.structs.asdict(flow) if isinstance(flow, Flow) else flow
            if isinstance(fields, Mapping):
                fields = {
                    k: v.item() if isinstance(v, np.generic) else v for k, v in fields.items()
                }
            checked = msgspec.convert(fields, Flow, strict=False)
        elif len(flow) <= MAX_LINE_BYTES:
            checked = _DECODER.decode(flow)
        else:
            raise ValueError(f"longer than the limit, {MAX_LINE_BYTES:,} bytes")
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"not a flow: {error}") from None
    for name, spell in SPELLINGS.items():
        value = getattr(checked, name)
        try:
            setattr(
                checked, name, spell(str(value)) if value or name not in OPTIONAL_COLUMNS else ""
            )
        except ValueError as error:
            raise InputError(f"not a flow: {name} {quoted(value)} {error}") from None
    return checked


def unknown_keys(flow: object) -> set[str]:
    """The keys that `parse_flow` ignores in a valid dict or JSON line, except `label` and `row`."""
    if isinstance(flow, str | bytes):
        flow = _KEYS_DECODER.decode(flow)
    return set(map(str, flow.keys() - _KNOWN_KEYS)) if isinstance(flow, Mapping) else set()


def stack_flows(flows: Sequence[Flow], rows: Iterable[int] | None = None) -> Batch:
    """A batch from flows that `parse_flow` returned; it checks nothing again."""
    columns = (
        zip(*map(msgspec.structs.astuple, flows), strict=True) if flows else [()] * len(_DTYPES)
    )
    batch = dict(zip(Flow.__struct_fields__, map(np.array, columns, _DTYPES), strict=True))
    for optional in OPTIONAL_COLUMNS:
        if not any(batch[optional]):
            del batch[optional]
    batch["row"] = np.fromiter(range(len(flows)) if rows is None else rows, np.int64)
    return batch


def to_batch(flows: Iterable[FlowLike], *, on_problem: OnProblem = log_problem) -> Batch:
    """A batch of the valid `flows`, in which `row` is each one's index, from 0."""
    tally = Tally("submitted flows", on_problem, record="flow", place="row")
    checked = {}
    for row, flow in enumerate(flows):
        try:
            checked[row] = parse_flow(flow)
        except InputError as error:
            tally.damaged(row, str(error))
    tally.report()
    return stack_flows(list(checked.values()), checked)


def json_lines(batch: Batch) -> bytes:
    """A batch of canonical flows as `parse_flow` and `read_flows` take them, one per line."""
    columns = [
        batch[name].tolist() if name in batch else repeat("")
        for name in _LabelledFlow.__struct_fields__
    ]
    return msgspec.json.Encoder().encode_lines(map(_LabelledFlow, *columns))
