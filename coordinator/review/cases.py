"""The fleet's review queue: like incidents from any gateways make one case, with one answer."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert, field, json, to_builtins

from coordinator.review import tables
from coordinator.review.tables import Filed
from coordinator.store.ledger import FORMAT_VERSION, Ledger, PolicyEntry
from edge_sdk.errors import InputError, check_format
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.protocol.messages import MAX_ANSWERS, CaseAnswer
from edge_sdk.sinks.formats import Event

__all__ = ["Answer", "Case", "CaseCounts", "Cases", "Filed"]

EXAMPLES = 3
_PAGE = 64
_COLUMNS = "id, class, summary, gateways, incidents, intrusions, flows, first, last, cost"
_INCIDENT = json.Decoder(Incident)


class Case(Struct, frozen=True):
    """Its texts come from gateways and analysts, so a page must escape them.

    Attributes:
        intrusions: Of its incidents, those that a gateway convicted. The rest are referrals.
        first: With `last`, in seconds since 1970 by the gateways' clocks.
        cost: What ignoring it is expected to cost: the sum over its incidents.
        examples: The costliest few: each has a `gateway`, and the incident as `about`.
        over_budget: It holds only referrals, and the day's budget went to costlier cases.
    """

    id: int
    class_: str = field(name="class")
    summary: str
    gateways: int
    incidents: int
    intrusions: int
    flows: int
    first: float
    last: float
    cost: float
    examples: list[Event]
    answer: Answer | None
    over_budget: bool


class CaseCounts(Struct, frozen=True):
    """Cases, and the `incidents` in them. Those `over_budget` are among the `waiting`."""

    waiting: int
    answered: int
    over_budget: int
    incidents: int


class Cases:
    """Any thread may use it. Reads have their own connection, so they never wait for a commit.

    Args:
        path: The file that the ledger is in.
        budget: Returns how many cases of referrals may be put to analysts per day.

    Raises:
        InputError: The tables are from a newer fedward.
    """

    def __init__(self, ledger: Ledger, path: Path, budget: Callable[[], int]) -> None:
        self._budget = budget
        self._ledger, self._lock = ledger, threading.RLock()
        self._to_call: set[str] = set()
        with ledger.transaction() as database:
            if not database.execute("PRAGMA table_info(cases_format)").fetchall():
                for statement in tables.SCHEMA:
                    database.execute(statement)
            (version,) = database.execute("SELECT version FROM cases_format").fetchone()
            check_format("the coordinator's review queue", version, FORMAT_VERSION)
        uri = f"{path.resolve().as_uri()}?mode=ro"
        self._reader = sqlite3.connect(uri, uri=True, check_same_thread=False)

    def close(self) -> None:
        with self._lock:
            self._reader.close()

    def queue(self, *, answered: bool = False, count: int = 50, offset: int = 0) -> list[Case]:
        """Those that wait for an answer, or else those that have one; the most costly first."""
        order = "answered = ? ORDER BY cost DESC, id DESC LIMIT ? OFFSET ?"
        return self._cases(order, answered, max(count, 0), min(offset, 1 << 62))

    def get(self, id_: int) -> Case:
        """Raises `InputError` if there is no such case."""
        if abs(id_) < 1 << 62 and (found := self._cases("id = ?", id_)):
            return found[0]
        raise InputError(f"there is no case {id_}")

    def waiting(self) -> int:
        """As in `counts`, at a fraction of the work."""
        return int(self._rows("SELECT count(*) FROM cases WHERE answered = 0")[0][0])

    def counts(self) -> CaseCounts:
        with self._snapshot():
            totals = "SELECT count(*), coalesce(sum(incidents), 0) FROM cases WHERE answered = ?"
            (waiting, open_), (answered, settled) = (self._rows(totals, n)[0] for n in (0, 1))
            days = self._rows(
                "SELECT day, sum(NOT answered) FROM cases WHERE intrusions = 0 GROUP BY day"
            )
            over = sum(count - sum(self._in_budget(day).values()) for day, count in days)
        return CaseCounts(waiting, answered, over, open_ + settled)

    def referral_days(self, days: int, most: int) -> list[tuple[float, list[float]]]:
        """For each recent day with cases of referrals: their whole cost, and the `most` highest."""
        cases = "FROM cases WHERE intrusions = 0 AND day"
        highest = f"SELECT cost {cases} = ? ORDER BY cost DESC LIMIT ?"
        with self._snapshot():
            query = f"SELECT day, sum(cost) {cases} > ? GROUP BY day"
            return [
                (total, [cost for (cost,) in self._rows(highest, day, most)])
                for day, total in self._rows(query, time.time() // DAY_S - days)
            ]

    def answer(self, id_: int, answer: Answer) -> Case:
        """Answer all its incidents, and those that join it until the answer's last day.

        Raises:
            InputError: There is no such case, or the answer makes no sense.
        """
        try:
            # A struct checks its fields only when it is decoded, as a gateway will.
            answer = convert(to_builtins(answer.completed(self.get(id_).class_)), Answer)
        except ValidationError as error:
            raise InputError(f"not an answer: {error}") from None
        self._settle(id_, answer, f"{answer.by} answered case {id_} {answer}", undone=False)
        return self.get(id_)

    def undo(self, id_: int, by: str) -> Case:
        """Raises `InputError` if there is no such case, or it has no answer."""
        if not (answer := self.get(id_).answer):
            raise InputError(f"case {id_} has no answer to undo")
        undoing = Answer(answer.verdict, by[:256])
        self._settle(id_, undoing, f"{undoing.by} undid the answer to case {id_}", undone=True)
        return self.get(id_)

    def add(self, incidents: Iterable[Filed], *, now: float | None = None) -> None:
        """File incidents, all or none. A later state of one takes the place of the earlier."""
        now, gateways, to_call = now or time.time(), set(), set()
        with self._ledger.transaction() as database:
            for filed in incidents:
                gateways.add(filed.gateway)
                if tables.file(database, filed, now):
                    to_call.add(filed.gateway)
            tables.prune(database, gateways, now)
        with self._lock:
            self._to_call |= to_call

    def expire(self) -> None:
        """Forget what is too old to keep, even in a fleet that has stopped sharing."""
        oldest = time.time() - tables.KEPT_DAYS * DAY_S
        if self._rows("SELECT 1 FROM shared WHERE time < ? LIMIT 1", oldest):
            self.add([])

    def verdicts(self, gateway: str, *, count: int = MAX_ANSWERS) -> tuple[CaseAnswer, ...]:
        """Answers and undoings that the gateway has not yet `settled`."""
        query = "SELECT token, handle, answer, undone FROM verdicts WHERE gateway = ? LIMIT ?"
        rows = self._rows(query, gateway, count)
        return tuple(
            CaseAnswer(token, handle, it, bool(undone)) for token, handle, it, undone in rows
        )

    def settled(self, gateway: str, tokens: Sequence[bytes]) -> None:
        with self._ledger.transaction() as database:
            query = "DELETE FROM verdicts WHERE gateway = ? AND token = ?"
            database.executemany(query, ((gateway, token) for token in tokens))

    def take_calls(self) -> set[str]:
        """The gateways that have been given verdicts since this was last asked."""
        if not self._to_call:
            return set()
        with self._lock:
            names, self._to_call = self._to_call, set()
        return names

    def unforwarded(self, sink: str) -> tuple[list[Event], int]:
        """The next few that a sink lacks, and the mark to pass to `forwarded` once it has them."""
        rows = self._rows(
            "SELECT serial, time, gateway, incident FROM shared WHERE serial >"
            " coalesce((SELECT serial FROM forwarded WHERE sink = ?), 0) ORDER BY serial LIMIT ?",
            sink,
            _PAGE,
        )
        return [_event(*row) for _, *row in rows], rows[-1][0] if rows else 0

    def forwarded(self, sink: str, mark: int) -> None:
        with self._ledger.transaction() as database:
            database.execute("REPLACE INTO forwarded VALUES (?, ?)", (sink, mark))

    def _settle(self, id_: int, answer: Answer, entry: str, *, undone: bool) -> None:
        stored = json.encode(answer)
        until = tables.end_of(answer.until) if answer.until else time.time() + tables.OPEN_S
        with self._ledger.transaction(PolicyEntry(entry, by=answer.by)) as database:
            database.execute(
                "UPDATE cases SET answered = ?, answer = ?, open_until = ? WHERE id = ?",
                (not undone, None if undone else stored, until, id_),
            )
            tables.post_verdicts(database, "case_id", id_, stored, undone=undone)
            query = "SELECT DISTINCT gateway FROM shared WHERE case_id = ?"
            names = {name for (name,) in database.execute(query, (id_,))}
        with self._lock:
            self._to_call |= names

    def _cases(self, where: str, *arguments: object) -> list[Case]:
        examples = (
            "SELECT time, gateway, incident FROM shared WHERE case_id = ?"
            f" ORDER BY cost DESC LIMIT {EXAMPLES}"
        )
        cases = []
        with self._snapshot():
            query = f"SELECT day, answer, {_COLUMNS} FROM cases WHERE {where}"
            rows = self._rows(query, *arguments)
            in_budget = {id_ for day in {row[0] for row in rows} for id_ in self._in_budget(day)}
            for _, stored, *row in rows:
                id_, intrusions = row[0], row[5]
                row.append([_event(*each) for each in self._rows(examples, id_)])
                row.append(json.decode(stored, type=Answer) if stored else None)
                row.append(not (stored or intrusions or id_ in in_budget))
                cases.append(Case(*row))
        return cases

    def _in_budget(self, day: int) -> dict[int, bool]:
        """The day's costliest cases of referrals, and whether each still waits."""
        query = (
            "SELECT id, NOT answered FROM cases WHERE intrusions = 0 AND day = ?"
            " ORDER BY cost DESC, id DESC LIMIT ?"
        )
        return dict(self._rows(query, day, self._budget()))

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        with self._lock, self._reader:
            self._reader.execute("BEGIN")
            yield

    def _rows(self, query: str, *arguments: object) -> list[Any]:
        with self._lock:
            return self._reader.execute(query, arguments).fetchall()


def _event(time: float, gateway: str, incident: bytes) -> Event:
    return Event(time, gateway, _INCIDENT.decode(incident))
