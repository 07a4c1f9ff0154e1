"""The ledger page: a description of each entry, newest first."""

from collections.abc import Callable, Iterator
from datetime import date, datetime
from functools import cache, partial
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from coordinator.service import Service
from coordinator.store.ledger import (
    AccountEntry,
    CaseEntry,
    Enrolment,
    Entry,
    PartnersEntry,
    PolicyEntry,
    Revocation,
    RoundEntry,
    Weights,
    as_current,
)
from coordinator.web.console.rendering import PAGE_ROWS
from edge_sdk.protocol.messages import SettingsEntry, Terms
from edge_sdk.text import counted, in_prose
from edge_sdk.trust.identity import Revocations

_Tab = Literal["all", "decisions", "answers", "accounts", "keys"]
_KINDS: dict[_Tab, tuple[str, ...]] = {
    "all": (),
    "decisions": ("release", "terms", "settings", "policy"),
    "answers": ("case",),
    "accounts": ("account",),
    "keys": ("enrolment", "revocation", "partners"),
}
_BY_PEOPLE = ("policy", "settings", "case", "account")
_LAST = 1 << 62
_Holders = Callable[[], dict[bytes, str]]


class LedgerQuery(Struct):
    show: _Tab = "all"
    by: Annotated[str, Meta(max_length=256)] = ""
    since: date | None = None
    until: date | None = None
    before: Annotated[int, Meta(ge=1, le=_LAST)] = _LAST


class _LedgerRow(NamedTuple):
    number: int
    time: float
    kind: str
    by: str
    case: int | None
    what: str
    digest: str


def show(service: Service, view: LedgerQuery) -> dict[str, Any]:
    found = list(islice(_matching(service, view), PAGE_ROWS + 1))
    holders = cache(partial(_key_holders, service))
    return {
        "entries": [
            _LedgerRow(
                position + 1,  # as `fedward ledger verify` counts
                datetime.fromisoformat(entry.time).timestamp(),
                _kind(entry),
                getattr(entry, "by", ""),
                entry.case if isinstance(entry, CaseEntry) else None,
                *_describe(service, position, entry, holders),
            )
            for position, entry in found[:PAGE_ROWS]
        ],
        "older": found[PAGE_ROWS - 1][0] if len(found) > PAGE_ROWS else None,
        "head": service.rounds.ledger.head,
    }


def _kind(entry: Entry) -> str:
    return str(entry.__struct_config__.tag)


def _matching(service: Service, view: LedgerQuery) -> Iterator[tuple[int, Entry]]:
    by, before = view.by.strip(), view.before
    kinds = _KINDS[view.show] or (_BY_PEOPLE if by else ())
    stored = (*kinds, "policy") if "case" in kinds else kinds  # see `as_current`
    days = (view.since or date.min, view.until or date.max) if view.since or view.until else None
    read = partial(service.database.ledger, PAGE_ROWS + 1, kinds=stored, by=by, days=days)
    while found := read(before=before):
        for position, entry in found:
            if _kind(entry := as_current(entry)) in kinds or not kinds:
                yield position, entry
        before = found[-1][0]


def _key_holders(service: Service) -> dict[bytes, str]:
    entries = service.database.ledger(_LAST, kinds=["enrolment"])
    certificates = (it.certificate for _, it in entries if isinstance(it, Enrolment))
    return {it.fingerprint: it.name for it in certificates}


def _newly_revoked(
    service: Service, position: int, revocations: Revocations, holders: _Holders
) -> str:
    keys = set(revocations.fingerprints)
    for _, earlier in service.database.ledger(1, before=position, kinds=["revocation"]):
        assert isinstance(earlier, Revocation)
        keys -= set(earlier.revocations.fingerprints)
    names = sorted(name for key, name in holders().items() if key in keys)
    if unknown := len(keys) - len(names):
        names.append(f"{counted(unknown, 'key')} that never connected")
    return in_prose(names, 100) or "no further key"


def _describe(service: Service, position: int, entry: Entry, holders: _Holders) -> tuple[str, str]:
    """A description of the entry, and the digest that it records."""
    match entry:
        case Enrolment(certificate):
            is_gateway = certificate.role == "gateway"
            whose = f"gateway {certificate.name}" if is_gateway else f"the {certificate.role}"
            return f"the key of {whose} was admitted", certificate.fingerprint.hex()
        case Revocation(revocations):
            names = _newly_revoked(service, position, revocations, holders)
            return f"the authority revoked {names}, in its list {revocations.number}", ""
        case RoundEntry(_, number, kind, _, groups, digest):
            gateways = counted(sum(map(len, groups)), "gateway")
            outcome = f"summed {gateways}" if groups else "gave no sum"
            return f"round {number} ({kind}) {outcome}", digest
        case PartnersEntry(sets):
            gateways = counted(sum(len(each.members) for each in sets), "gateway")
            return f"{gateways} were given partners", ""
        case Weights(_, number, digest):
            return f"round {number} gave new weights", digest
        case PolicyEntry():
            return entry.in_words, ""
        case CaseEntry(_, change):
            return change, ""
        case AccountEntry(name, role):
            what = f"got a new token, as {role}" if role else "was revoked"
            return f"the account of {name} {what}", ""
        case SettingsEntry(digest):
            return "settings for the whole fleet were published", digest
        case Terms(rho, referrals):
            costs = f"gateways count a miss as {rho:g} false alarms"
            return f"{costs}, and refer at most {referrals:,} per day", ""
    return f"release {entry.number} was published", entry.sha256
