"""The fleet's review queue: similar incidents from all gateways form one case, with one answer."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from msgspec import ValidationError, convert, json, to_builtins

from coordinator.review import decisions, filing, upgrade
from coordinator.review.filing import Filed
from coordinator.review.history import HistoryEntry, State
from coordinator.review.records import Case, CaseIncident, CaseState
from coordinator.store.ledger import CaseEntry, Ledger
from coordinator.store.run_time import RunTime
from coordinator.store.schema import Store
from edge_sdk.errors import InputError
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.triage import DAY_S
from edge_sdk.protocol.messages import (
    MAX_ANSWERS,
    CaseAnswer,
    IncidentReport,
    Receipt,
    SiteOutcome,
)
from edge_sdk.sinks.formats import Event
from edge_sdk.text import counted, format_utc
from edge_sdk.trust.refusal import RefusedError

__all__ = ["Answer", "Case", "CaseIncident", "CaseState", "Cases", "Filed"]

EXAMPLES = 3
_PAGE = 64
_LISTED_CHANGES = 5
_COLUMNS = "id, class, summary, gateways, incidents, intrusions, flows, first, last, cost"
_INCIDENT = json.Decoder(Incident)


class Cases(Store):
    """A request that cannot be carried out raises `InputError`.

    A change may name the `revision` that its author saw. It is refused if the case's history has
    grown since then.

    Args:
        budget: Returns how many cases of referrals may be put to analysts per day.

    Attributes:
        lock: No case changes while this is held.
    """

    def __init__(self, ledger: Ledger, path: Path, budget: Callable[[], int]) -> None:
        super().__init__(ledger, path)
        self._budget, self.lock = budget, threading.RLock()
        self._to_notify: SimpleQueue[str] = SimpleQueue()
        if self._rows("SELECT extent IS NULL FROM shared ORDER BY serial LIMIT 1") == [(True,)]:
            with ledger.transaction() as database:
                upgrade.complete_cases(database)

    def queue(
        self, *, state: CaseState = "waiting", find: str = "", count: int = 50, offset: int = 0
    ) -> list[Case]:
        """Costliest first. With `find`, those with an incident that has this text in a name."""
        where, arguments = "answered = ?", list[object]([State[state.upper()]])
        if find := find.casefold():
            found = "SELECT case_id FROM shared INDEXED BY shared_words WHERE instr(words, ?)"
            where += f" AND +id IN ({found})"  # the + keeps SQLite on the index that is in order
            arguments.append(find)
        order = "ORDER BY cost DESC, id DESC LIMIT ? OFFSET ?"
        return self._cases(f"{where} {order}", *arguments, max(count, 0), min(offset, 1 << 62))

    def get(self, id_: int) -> Case:
        if abs(id_) < 1 << 62 and (found := self._cases("id = ?", id_)):
            return found[0]
        raise InputError(f"there is no case {id_}")

    def incidents(
        self, id_: int, *, find: str = "", count: int = 50, offset: int = 0
    ) -> list[CaseIncident]:
        """A case's incidents: first those that wait, and then the costliest."""
        chosen, order = "case_id = ?1", "ORDER BY waits DESC, cost DESC, serial DESC"
        if find:
            words = "shared INDEXED BY shared_words WHERE case_id = ?1 AND instr(words, ?2)"
            chosen += f" AND +serial IN (SELECT serial FROM {words})"
        rows = self._rows(
            "SELECT gateway, incident, waits, site, covered NOT NULL, undone FROM shared"
            " LEFT JOIN verdicts USING (gateway, id) WHERE serial IN"
            f" (SELECT serial FROM shared WHERE {chosen} {order} LIMIT ?3 OFFSET ?4) {order}",
            *(id_, find.casefold(), count, min(offset, 1 << 62)),
        )
        return [_case_incident(*row) for row in rows]

    def gateways(self, id_: int) -> set[str]:
        query = "SELECT DISTINCT gateway FROM shared WHERE case_id = ?"
        return {name for (name,) in self._rows(query, id_)}

    def history(self, id_: int, *, count: int = 1000, after: int = 0) -> list[HistoryEntry]:
        """The latest entries after a revision, newest first."""
        query = (
            "SELECT revision, time, by, what, note, other FROM case_history"
            " WHERE case_id = ? AND revision > ? ORDER BY revision DESC LIMIT ?"
        )
        return [HistoryEntry(*row) for row in self._rows(query, id_, after, count)]

    def changes_since(self, id_: int, revision: int) -> str:
        """The case's history after a revision, in words."""
        return "; ".join(
            f"{it.by} {it.what} ({format_utc(it.time)} UTC{it.note and f', note: {it.note}'})"
            for it in reversed(self.history(id_, count=_LISTED_CHANGES, after=revision))
        )

    def count(self, state: CaseState) -> int:
        return self._number("SELECT count(*) FROM cases WHERE answered = ?", State[state.upper()])

    def count_incidents(self) -> int:
        return self._number("SELECT count(*) FROM shared")

    def waiting_intrusions(self) -> int:
        return self._number("SELECT count(*) FROM cases WHERE intrusions > 0 AND answered = 0")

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

    def answer(self, id_: int, answer: Answer, revision: int | None = None) -> Case:
        """Answer its incidents as they were at `revision`, and repeats within their scopes."""
        with self.lock:
            case = self._unchanged(id_, revision)
            if case.state == "answered" or not case.incidents:
                raise InputError(f"case {id_} has no incident that waits for an answer")
            try:
                # A struct checks its fields only when it is decoded, as a gateway will.
                answer = convert(to_builtins(answer.completed(case.class_)), Answer)
            except ValidationError as error:
                raise InputError(f"not an answer: {error}") from None
            with self._deciding(CaseEntry(id_, f"answered {answer}", answer.by)) as database:
                decisions.answer(
                    database, id_, answer, case.revision if revision is None else revision
                )
            return self.get(id_)

    def undo(self, id_: int, by: str, revision: int | None = None) -> Case:
        with self.lock:
            case = self._unchanged(id_, revision)
            if not (case.answer and case.incidents):
                raise InputError(f"case {id_} has no answer to undo")
            with self._deciding(CaseEntry(id_, "undid the answer", by)) as database:
                decisions.undo(database, id_, by)
            return self.get(id_)

    def split(
        self, id_: int, incidents: Sequence[tuple[str, str]], by: str, revision: int | None = None
    ) -> Case:
        """Move incidents, each given by its gateway and id, to a new case with no answer."""
        with self.lock:
            self._unchanged(id_, revision)
            change = f"moved {counted(len(set(incidents)), 'incident')} to a new case"
            with self._deciding(CaseEntry(id_, change, by)) as database:
                new = decisions.split(database, id_, incidents, by)
            return self.get(new)

    def _unchanged(self, id_: int, revision: int | None) -> Case:
        case = self.get(id_)
        if revision is not None and (changes := self.changes_since(id_, revision)):
            raise InputError(f"since revision {revision} of case {id_}, {changes}")
        if revision and revision > case.revision:
            raise InputError(f"case {id_} has no revision {revision}")
        return case

    @contextmanager
    def _deciding(self, entry: CaseEntry) -> Iterator[sqlite3.Connection]:
        gateways = self.gateways(entry.case)
        with self._ledger.transaction(entry) as database:
            yield database
        for gateway in gateways:
            self._to_notify.put(gateway)

    def file_report(
        self, gateway: str, report: IncidentReport
    ) -> tuple[Receipt, list[RefusedError]]:
        """An invalid incident is left out, so that it cannot hold up the incidents behind it."""
        valid, refused = [], []
        for shared in report.incidents:
            if incident := filing.validated_incident(shared.incident):
                valid.append(Filed(gateway, incident, shared.handle, shared.destination))
            else:
                refused.append(RefusedError("malformed", f"an invalid incident from {gateway}"))
        if report.acknowledged:
            self.acknowledge(gateway, report.acknowledged, report.refused)
        if valid:
            self.add(valid)
        if report.outcomes:
            self.add_outcomes(gateway, report.outcomes)
        return Receipt(self.answers_for(gateway)), refused

    def add(self, incidents: Iterable[Filed], *, now: float | None = None) -> None:
        """File incidents, all or none. A later state of one replaces the earlier."""
        now, gateways, answered = now or time.time(), set(), set()
        with self.lock, self._ledger.transaction() as database:
            for filed in incidents:
                gateways.add(filed.gateway)
                if filing.file_incident(database, filed, now):
                    answered.add(filed.gateway)
            filing.prune(database, gateways, now)
        for gateway in answered:
            self._to_notify.put(gateway)

    def add_outcomes(self, gateway: str, outcomes: Iterable[SiteOutcome]) -> None:
        with self.lock, self._ledger.transaction() as database:
            for outcome in outcomes:
                filing.file_outcome(database, gateway, outcome, time.time())

    def expire(self, run_time: RunTime) -> None:
        """Delete what is too old to keep, even in a fleet that has stopped sharing."""
        last_serial = run_time.ago(filing.KEPT_DAYS).serial
        with self.lock, self._ledger.transaction() as database:
            some_expired = filing.expire(database, last_serial, time.time())
        if some_expired:
            self._ledger.erase_deleted_rows()

    def answers_for(self, gateway: str, *, count: int = MAX_ANSWERS) -> tuple[CaseAnswer, ...]:
        """Answers, including undone ones, that the gateway has not yet acknowledged."""
        query = "SELECT token, handle, answer, undone FROM verdicts WHERE gateway = ? LIMIT ?"
        rows = self._rows(query, gateway, count)
        return tuple(
            CaseAnswer(token, handle, it, bool(undone)) for token, handle, it, undone in rows
        )

    def acknowledge(
        self, gateway: str, tokens: Sequence[bytes], refused: Sequence[bytes] = ()
    ) -> None:
        with self._ledger.transaction() as database:
            database.executemany(
                "UPDATE shared SET site = 'refused' WHERE site = '' AND gateway = ?1 AND id IN"
                " (SELECT id FROM verdicts WHERE gateway = ?1 AND token = ?2 AND NOT undone)",
                ((gateway, token) for token in refused),
            )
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

    def _cases(self, where: str, *arguments: object) -> list[Case]:
        examples = (
            "SELECT time, gateway, incident FROM shared WHERE case_id = ?"
            f" ORDER BY waits DESC, cost DESC LIMIT {EXAMPLES}"
        )
        cases = []
        with self._snapshot():
            query = f"SELECT day, answered, answer, {_COLUMNS}, revision FROM cases WHERE {where}"
            rows = self._rows(query, *arguments)
            in_budget = {id_ for day in {row[0] for row in rows} for id_ in self._in_budget(day)}
            for _, state, stored, *row in rows:
                id_, intrusions = row[0], row[5]
                row.append(State(state).name.lower())
                row.append([_event(*each) for each in self._rows(examples, id_)])
                row.append(json.decode(stored, type=Answer) if stored else None)
                row.append(not (state or stored or intrusions or id_ in in_budget))
                cases.append(Case(*row))
        return cases

    def _in_budget(self, day: int) -> list[int]:
        """The day's costliest cases of referrals."""
        query = "SELECT id FROM cases WHERE intrusions = 0 AND day = ? ORDER BY cost DESC, id DESC"
        return [id_ for (id_,) in self._rows(f"{query} LIMIT ?", day, self._budget())]


def _case_incident(
    gateway: str, incident: bytes, waits: int, site: str, covered: int, undone: int | None
) -> CaseIncident:
    known = gateway, _INCIDENT.decode(incident), bool(waits)
    if site == "refused":
        return CaseIncident(*known, "", "refused")
    if site:
        return CaseIncident(*known, site, "")
    if undone is None:
        return CaseIncident(*known, "", "taken" if covered else "")
    return CaseIncident(*known, "", "being withdrawn" if undone else "on its way")


def _event(time: float, gateway: str, incident: bytes) -> Event:
    return Event(time, gateway, _INCIDENT.decode(incident))
