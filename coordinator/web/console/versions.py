"""Stops a form that was filled in before someone else changed what it acts on.

A page that names an `Editable` gets its version as `seen`, which each of its forms must send back.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, NamedTuple

from coordinator.service import Service
from coordinator.store.ledger import PolicyEntry
from edge_sdk.text import format_utc

_LISTED_CHANGES = 5


class Editable(NamedTuple):
    """Something that forms change. Its functions also get the page's query, or the form.

    Attributes:
        lock: The version does not change while this is held.
        changes: Says what has happened since the version that it is given.
    """

    lock: Callable[[Service], AbstractContextManager[object]]
    version: Callable[[Service, Any], str]
    changes: Callable[[Service, Any, str], str]


def _decisions_version(service: Service, _: object) -> str:
    latest = service.database.ledger(1, kinds=["policy"])
    in_use = map(service.database.release, ("waiting", "canary", "live"))
    numbers = [latest[0][0] if latest else 0, *(it.number if it else 0 for it in in_use)]
    return ".".join(map(str, numbers))


def _decisions_since(service: Service, _: object, seen: str) -> str:
    last_seen, changes = seen.partition(".")[0], []
    for position, entry in service.database.ledger(_LISTED_CHANGES, kinds=["policy"]):
        if str(position) == last_seen:
            break
        assert isinstance(entry, PolicyEntry)
        time = datetime.fromisoformat(entry.time).timestamp()
        who = f"{entry.by}, " if entry.by else ""
        changes.append(f"{entry.in_words} ({who}{format_utc(time)} UTC)")
    return "; ".join(reversed(changes)) or "a release was made, put on trial or made live"


DECISIONS = Editable(lambda service: service.policy.lock, _decisions_version, _decisions_since)
"""The policy, and which releases are waiting, on trial and live."""
