"""Converts the text fields that only some sensors give: MACs, ids, names and how a flow ended."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows._records import Records
from edge_sdk.flows.flow import OPTIONAL_COLUMNS, SPELLINGS
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.limits import MAX_NAME_CHARS

OPTIONAL_FIELDS = (*OPTIONAL_COLUMNS, "conn_state", "src_flags", "dst_flags")

_FIN, _SYN, _RST = 0x01, 0x02, 0x04
_UNSET: dict[Any, str] = {None: "", "-": ""}
_ZEEK_STATES = {
    "SF": "closed",
    "REJ": "refused",
    **dict.fromkeys(("S0", "SH", "RSTOS0"), "unanswered"),
    **dict.fromkeys(("RSTO", "RSTR", "RSTRH"), "reset"),
    **dict.fromkeys(("S1", "S2", "S3", "SHR", "OTH"), "open"),
}


def optional_columns(records: Records, columns: dict[str, str], flows: Batch) -> Batch:
    """Those in which some record has a value. `columns` gives each field's column."""
    given = {
        field: columns[field]
        for field in OPTIONAL_FIELDS
        if field in columns and not records.is_blank(columns[field])
    }
    found = {
        field: uids(records, column)
        if field == "uid"
        else records.convert(column, SPELLINGS[field])
        for field, column in given.items()
        if field in OPTIONAL_COLUMNS
    }
    if "conn_state" in given:
        ended = records.convert(
            given["conn_state"], lambda cell: _ZEEK_STATES.get(cell.strip().upper(), "")
        )
        found["ended"] = np.where(flows["proto"] == "tcp", ended, "")
    elif "src_flags" in given and "dst_flags" in given:
        sent, received = (
            records.convert(given[f], _flags, int) for f in ("src_flags", "dst_flags")
        )
        found["ended"] = _ended(sent, received, flows["dst_packets"] > 0)
    return {field: column for field, column in found.items() if any(column)}


def uids(records: Records, column: str) -> NDArray[Any]:
    """Every id is distinct, so the usual case must not parse each one."""
    cells = records.cells(column)
    texts = cells
    try:
        joined = "".join(texts)
    except TypeError:  # EVE's are numbers.
        joined = "-"
    if "-" in joined or "(" in joined:
        texts = list(map(str, map(_UNSET.get, cells, cells)))
        joined = "".join(texts)
    if max(map(len, texts), default=0) > MAX_NAME_CHARS or " " in joined or "." in joined:
        return records.convert(column, lambda cell: SPELLINGS["uid"](cell.removesuffix(".0")))
    return np.fromiter(texts, object, len(texts))


def _flags(cell: str) -> int:
    try:
        return int(cell, 16) & 0xFF
    except ValueError:
        return -1


def _ended(sent: NDArray[Any], received: NDArray[Any], answered: NDArray[Any]) -> NDArray[Any]:
    """From all the TCP flags that each side set, or -1 where the record has none."""
    cases = {
        "": (sent < 0) | (received < 0),
        "unanswered": ~answered & (sent & _SYN > 0),
        "refused": (sent & _SYN > 0) & (received & (_SYN | _RST) == _RST),
        "closed": sent & received & _FIN > 0,
        "reset": (sent | received) & _RST > 0,
    }
    words = np.array([*cases, "open"], object)
    ended: NDArray[Any] = words[np.select(list(cases.values()), range(len(cases)), len(cases))]
    return ended
