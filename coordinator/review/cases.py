"""The fleet's review queue: similar incidents from all gateways form one case, with one answer."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from queue import SimpleQueue

from msgspec import Struct, ValidationError, convert, field, json, to_builtins

from coordinator.review import filing
from coordinator.review.filing import Filed
from coordinator.store.ledger import Ledger, PolicyEntry
from coordinator.store.schema import DatabaseReader
from edge_sdk.errors import InputError
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.protocol.messages import MAX_ANSWERS, CaseAnswer, IncidentReport, Receipt
from edge_sdk.sinks.formats import Event
from edge_sdk.trust.refusal import RefusedError

__all__ = ["Answer", "Case", "CaseCounts", "Cases", "Filed"]

EXAMPLES = 3
_PAGE = 64
_COLUMNS = "id, class, summary, gateways, incidents, intrusions, flows, first, last, cost"
_INCIDENT = json.Decoder(Incident)


class Case(Struct, frozen=True):
    """Its texts come from gateways and analysts, so a page must escape them.

    Attributes:
        intrusions: Its incidents that a gateway rated as intrusions. The rest are referrals.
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


class Cases(DatabaseReader):
    """Any thread may use it.

    Args:
        path: The file that the ledger is in.
        budget: Returns how many cases of referrals may be put to analysts per day.
    """

    def __init__(self, ledger: Ledger, path: Path, budget: Callable[[], int]) -> None:
        super().__init__(path)
        self._ledger, self._budget = ledger, budget
        self._to_notify: SimpleQueue[str] = SimpleQueue()

    def queue(self, *, answered: bool = False, count: int = 50, offset: int = 0) -> list[Case]:
        """The unanswered cases, or else the answered ones, costliest first."""
        order = "answered = ? ORDER BY cost DESC, id DESC LIMIT ? OFFSET ?"
        return self._cases(order, answered, max(count, 0), min(offset, 1 << 62))

    def get(self, id_: int) -> Case:
        """Raises `InputError` if there is no such case."""
        if abs(id_) < 1 << 62 and (found := self._cases("id = ?", id_)):
            return found[0]
        raise InputError(f"there is no case {id_}")

    def waiting(self) -> int:
        """The same as `counts().waiting`, but much cheaper."""
        return int(self._rows("SELECT count(*) FROM cases WHERE answered = 0")[0][0])

    def counts(self) -> CaseCounts:
        with self._snapshot():
            totals = "SELECT count(*), coalesce(sum(incidents), 0) FROM cases WHERE answered = ?"
            (waiting, open_), (answered, closed) = (self._rows(totals, n)[0] for n in (0, 1))
            days = self._rows(
                "SELECT day, sum(NOT answered) FROM cases WHERE intrusions = 0 GROUP BY day"
            )
            over = sum(count - sum(self._in_budget(day).values()) for day, count in days)
        return CaseCounts(waiting, answered, over, open_ + closed)

    def answered_incidents(self, since: float) -> dict[str, int]:
        """By verdict, the incidents of the answered cases that began at that time or later."""
        query = (
            "SELECT json_extract(CAST(answer AS TEXT), '$.verdict'), sum(incidents) FROM cases"
            " WHERE answered = 1 AND first >= ? GROUP BY 1"
        )
        return dict(self._rows(query, since))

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
        self._store_answer(id_, answer, f"{answer.by} answered case {id_} {answer}", undone=False)
        return self.get(id_)

    def undo(self, id_: int, by: str) -> Case:
        """Raises `InputError` if there is no such case, or it has no answer."""
        if not (answer := self.get(id_).answer):
            raise InputError(f"case {id_} has no answer to undo")
        undoing = Answer(answer.verdict, by[:256])
        self._store_answer(
            id_, undoing, f"{undoing.by} undid the answer to case {id_}", undone=True
        )
        return self.get(id_)

    def file_report(
        self, gateway: str, report: IncidentReport
    ) -> tuple[Receipt | None, list[RefusedError]]:
        """Returns the receipt and what was refused. With no receipt, the gateway sends it again.

        An invalid incident is left out, so that it cannot hold up the incidents behind it.
        """
        valid, refused = [], []
        for shared in report.incidents:
            if incident := filing.validated_incident(shared.incident):
                valid.append(Filed(gateway, incident, shared.handle, shared.destination))
            else:
                refused.append(RefusedError("malformed", f"an invalid incident from {gateway}"))
        try:
            if report.acknowledged:
                self.acknowledge(gateway, report.acknowledged)
            if valid:
                self.add(valid)
            return Receipt(self.answers_for(gateway)), refused
        except sqlite3.Error as error:
            return None, [
                *refused,
                RefusedError("unsaved", f"a report could not be stored: {error}"),
            ]

    def add(self, incidents: Iterable[Filed], *, now: float | None = None) -> None:
        """File incidents, all or none. A later state of one replaces the earlier."""
        now, gateways, answered = now or time.time(), set(), set()
        some_expire = self._has_expired(now)
        with self._ledger.transaction() as database:
            for filed in incidents:
                gateways.add(filed.gateway)
                if filing.file_incident(database, filed, now):
                    answered.add(filed.gateway)
            filing.prune(database, gateways, now)
        if some_expire:
            self._ledger.erase_deleted_rows()
        for gateway in answered:
            self._to_notify.put(gateway)

    def expire(self) -> None:
        """Delete what is too old to keep, even in a fleet that has stopped sharing."""
        if self._has_expired(time.time()):
            self.add([])

    def _has_expired(self, now: float) -> bool:
        oldest = now - filing.KEPT_DAYS * DAY_S
        return bool(self._rows("SELECT 1 FROM shared WHERE time < ? LIMIT 1", oldest))

    def answers_for(self, gateway: str, *, count: int = MAX_ANSWERS) -> tuple[CaseAnswer, ...]:
        """Answers, including undone ones, that the gateway has not yet acknowledged."""
        query = "SELECT token, handle, answer, undone FROM verdicts WHERE gateway = ? LIMIT ?"
        rows = self._rows(query, gateway, count)
        return tuple(
            CaseAnswer(token, handle, it, bool(undone)) for token, handle, it, undone in rows
        )

    def acknowledge(self, gateway: str, tokens: Sequence[bytes]) -> None:
        with self._ledger.transaction() as database:
            query = "DELETE FROM verdicts WHERE gateway = ? AND token = ?"
            database.executemany(query, ((gateway, token) for token in tokens))

    def take_gateways_to_notify(self) -> set[str]:
        """The gateways that have new answers since the last call. Only one thread may call it."""
        return {self._to_notify.get() for _ in range(self._to_notify.qsize())}

    def unforwarded(self, sink: str) -> tuple[list[Event], int]:
        """A sink's next incidents, and the mark to pass to `forwarded` once it has them."""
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

    def _store_answer(self, id_: int, answer: Answer, entry: str, *, undone: bool) -> None:
        stored = json.encode(answer)
        until = filing.end_of(answer.until) if answer.until else time.time() + filing.OPEN_S
        with self._ledger.transaction(PolicyEntry(entry, by=answer.by)) as database:
            database.execute(
                "UPDATE cases SET answered = ?, answer = ?, open_until = ? WHERE id = ?",
                (not undone, None if undone else stored, until, id_),
            )
            filing.queue_answers(database, "case_id", id_, stored, undone=undone)
            query = "SELECT DISTINCT gateway FROM shared WHERE case_id = ?"
            names = {name for (name,) in database.execute(query, (id_,))}
        for gateway in names:
            self._to_notify.put(gateway)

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


def _event(time: float, gateway: str, incident: bytes) -> Event:
    return Event(time, gateway, _INCIDENT.decode(incident))
