"""The ledger page: a description of each entry, newest first."""

from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from coordinator.service import Service
from coordinator.store.ledger import (
    Enrolment,
    Entry,
    PartnersEntry,
    PolicyEntry,
    Revocation,
    RoundEntry,
    Weights,
)
from coordinator.web.console.rendering import PAGE_ROWS
from edge_sdk.protocol.messages import Terms
from edge_sdk.text import counted

_KINDS = {
    "all": (),
    "decisions": ("release", "terms", "policy"),
    "keys": ("enrolment", "revocation", "partners"),
}


class LedgerQuery(Struct):
    show: Literal["all", "decisions", "keys"] = "all"
    before: Annotated[int, Meta(ge=1, le=1 << 62)] = 1 << 62


class _LedgerRow(NamedTuple):
    number: int
    time: float
    kind: str
    by: str
    what: str
    digest: str


def show(service: Service, view: LedgerQuery) -> dict[str, Any]:
    found = service.database.ledger(PAGE_ROWS + 1, before=view.before, kinds=_KINDS[view.show])
    return {
        "entries": [
            _LedgerRow(
                position + 1,  # as `fedward ledger verify` counts
                datetime.fromisoformat(entry.time).timestamp(),
                str(entry.__struct_config__.tag),
                entry.by if isinstance(entry, PolicyEntry) else "",
                *_describe(entry),
            )
            for position, entry in found[:PAGE_ROWS]
        ],
        "older": found[PAGE_ROWS - 1][0] if len(found) > PAGE_ROWS else None,
        "head": service.rounds.ledger.head,
    }


def _describe(entry: Entry) -> tuple[str, str]:
    """A description of the entry, and the digest that it records."""
    match entry:
        case Enrolment(certificate):
            what = f"the key of {certificate.role} {certificate.name} was admitted"
            return what, certificate.fingerprint.hex()
        case Revocation(revocations):
            keys = counted(len(revocations.fingerprints), "key")
            return f"revocation list {revocations.number} holds {keys}", ""
        case RoundEntry(_, number, kind, _, groups, digest):
            gateways = counted(sum(map(len, groups)), "gateway")
            outcome = f"summed {gateways}" if groups else "gave no sum"
            return f"round {number} ({kind}) {outcome}", digest
        case PartnersEntry(sets):
            gateways = counted(sum(len(each.members) for each in sets), "gateway")
            return f"{gateways} were given partners", ""
        case Weights(_, number, digest):
            return f"round {number} gave new weights", digest
        case PolicyEntry(change):
            return change, ""
        case Terms(rho, referrals):
            costs = f"gateways count a miss as {rho:g} false alarms"
            return f"{costs}, and refer at most {referrals:,} per day", ""
    return f"release {entry.number} was published", entry.sha256
