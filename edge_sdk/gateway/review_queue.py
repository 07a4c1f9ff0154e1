"""The review queue: stored incidents, analysts' answers, and what each answer covers."""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import Struct, json
from msgspec.structs import replace

from edge_sdk.devices.measures import DAY
from edge_sdk.errors import InputError
from edge_sdk.flows.layout import BENIGN
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.sample import pack_cells
from edge_sdk.gateway.schema import Row, decoded
from edge_sdk.incidents.answers import Answer, ReviewItem
from edge_sdk.incidents.devices import spelling
from edge_sdk.incidents.events import SEVERITIES, Incident, Notice, Severity
from edge_sdk.incidents.reporter import IncidentWithRows
from edge_sdk.incidents.rulings import Ruling, scope_of
from edge_sdk.incidents.scope import AnswerScope
from edge_sdk.text import quoted

_UNLOGGED = "unlogged answer"


class ReviewFilter(Struct, frozen=True, forbid_unknown_fields=True, rename={"class_": "class"}):
    """An incident must match all that is given.

    Attributes:
        device: A name or address at either end, in any letter case.
        class_: One of its classes, or its kind.
        severity: The lowest.
        since: In seconds since 1970; likewise `before`. The incident must overlap that time.
    """

    device: str = ""
    class_: str = ""
    severity: Severity = "info"
    since: float | None = None
    before: float | None = None

    def matches(self, it: Incident) -> bool:
        hosts = it.scope.hosts if it.scope else ()
        ends = it.host, *it.devices, *it.addresses, *it.sources, *it.peers, *it.names, *hosts
        return (
            (not self.device or spelling(self.device).lower() in map(str.lower, ends))
            and self.class_.lower() in ("", it.kind, *map(str.lower, (it.class_, *it.classes)))
            and SEVERITIES.index(it.severity) >= SEVERITIES.index(self.severity)
            and (self.since is None or it.last >= self.since)
            and (self.before is None or it.first < self.before)
        )


class ReviewQueue:
    """Any thread may call it. An answer or undo is on the disk, or else raises `StoreError`.

    Args:
        on_change: Called with a notice of each answer and undo, for the audit log.

    Attributes:
        rulings: The answers, for triage. Replaced as a whole.
    """

    def __init__(self, database: GatewayDatabase, on_change: Callable[[Notice], None]) -> None:
        self._database, self._on_change = database, on_change
        self._lock = threading.Lock()
        self.rulings = tuple(
            Ruling(case.incident.id, answer, scope_of(case.incident))
            for case, _ in self._answered()
            if (answer := case.answer)
        )

    def add(self, report: IncidentWithRows) -> None:
        incident, cells = report
        self._database.put(
            "incidents", incident.id, time.time(), json.encode(incident), pack_cells(cells)
        )

    def resume(self) -> tuple[list[Incident], int]:
        """After a restart: finish what a crash left undone.

        Returns:
            The incidents that it left open, now closed, and the last day's number of referrals.
        """
        if unlogged := decoded(self._database.value(_UNLOGGED, b""), Notice):
            self._log(unlogged)
        closed, referrals = [], 0
        for (key, filed, _, cells), incident in self._incidents():
            referrals += incident.action == "refer" and 0 <= time.time() - filed < DAY
            if incident.state != "closed":
                closed.append(replace(incident, state="closed"))
                self._database.put("incidents", key, filed, json.encode(closed[-1]), cells)
        return closed, referrals

    def cases(
        self, *, answered: bool, most: int, only: ReviewFilter, referrals_a_day: int
    ) -> list[ReviewItem]:
        """The answered incidents, or the unanswered ones, the most important first.

        Of each day's unanswered referrals, those past the budget come after all other incidents.
        """
        if answered:
            cases = (case for case, _ in self._answered() if only.matches(case.incident))
            return heapq.nlargest(most, cases, key=lambda case: _rank(case.incident))
        settled = {ruling.id for ruling in self.rulings}
        waiting = [
            (_rank(it), it.id, it.action == "refer", it.first // DAY, only.matches(it))
            for _, it in self._incidents()
            if it.id not in settled
        ]
        referrals, chosen = Counter[float](), []
        for _, id_, is_referral, day, is_wanted in sorted(waiting, reverse=True):
            referrals[day] += is_referral
            if is_wanted:
                chosen.append((is_referral and referrals[day] > referrals_a_day, id_))
        chosen.sort(key=lambda each: each[0])
        rows = ((self._database.get("incidents", id_), over) for over, id_ in chosen[:most])
        return [
            replace(_item(json.decode(row[2], type=Incident)), over_budget=over)
            for row, over in rows
            if row
        ]

    def case(self, id_: str) -> ReviewItem:
        """An id may be a prefix, as long as it names one incident."""
        key, _, *stored = self._find(id_)
        case = _item(json.decode(stored[-2], type=Incident))
        if answered := self._database.get("answers", key):
            covered = scope_of(json.decode(answered[3], type=Incident))
            return replace(case, answer=json.decode(answered[2], type=Answer), scope=covered)
        return case

    def answer(self, id_: str, answer: Answer, scope: AnswerScope | None = None) -> ReviewItem:
        """`scope` is what the analyst was shown, or has widened; by default, the incident's own.

        Raises `InputError` for an unknown incident, or an invalid answer.
        """
        with self._lock:
            key, *_, stored, cells = self._find(id_)
            incident = json.decode(stored, type=Incident)
            answer, scope = answer.completed(incident.class_), scope or scope_of(incident)
            stored = json.encode(replace(incident, scope=scope))
            row = key, time.time(), json.encode(answer), stored, cells
            note = f": {answer.note}" if answer.note else ""
            message = f"{answer.by} answered {key} {answer}{note} (it covers {scope})"
            self._save(row, Notice("answer", message, "info"), Ruling(key, answer, scope))
        return ReviewItem(incident, answer, scope)

    def undo(self, id_: str, by: str) -> ReviewItem:
        with self._lock:
            case = self.case(id_)
            if case.answer is None:
                raise InputError(f"incident {case.incident.id} has no answer to undo")
            key = case.incident.id
            self._save((key,), Notice("undo", f"{by} undid the answer to {key}", "info"))
        return _item(case.incident)

    def confirms(self, incident: Incident, answer: Answer) -> bool:
        """Whether an earlier answer of attack already covers everything that this one would."""
        scope = scope_of(incident)
        return answer.verdict == "attack" and any(
            ruling.answer.verdict == "attack"
            and ruling.answer.until == answer.until
            and ruling.scope.includes(scope)
            for ruling in self.rulings
        )

    def answered_rows(self) -> list[tuple[str, bytes]]:
        """Training rows: for each answer, its label and its incident's packed cells.

        A change that was answered as an attack of no named class has no label to train on.
        """
        return [
            (answer.class_ or BENIGN, cells)
            for case, cells in self._answered()
            if (answer := case.answer)
            and answer.verdict != "allow"
            and case.incident.flows
            and answer.class_ == answer.attack_class
        ]

    def _save(self, row: Row, notice: Notice, *new: Ruling) -> None:
        """The audit log cannot take an entry back, so it gets the notice only once the row is
        saved. Meanwhile the notice is kept with the row, and `resume` logs it after a crash."""
        notice = replace(notice, incident=row[0])
        self._database.save({"answers": row, "state": (_UNLOGGED, json.encode(notice))})
        self.rulings = (*(each for each in self.rulings if each.id != row[0]), *new)
        self._log(notice)
        self._database.commit()  # so that the audit log has it before the analyst is told

    def _log(self, notice: Notice) -> None:
        with self._database.atomic:
            self._on_change(notice)
            self._database.put("state", _UNLOGGED)

    def _find(self, id_: str) -> Row:
        found = {
            row[0]: row
            for table in ("answers", "incidents")
            for row in self._database.rows(table, start=id_.lower(), most=2)
            if row[0].startswith(id_.lower())
        }
        if len(found) != 1 or not id_:
            which = "more than one incident" if found else "no incident"
            raise InputError(f"{which} has an id that starts with {quoted(id_)}")
        return found.popitem()[1]

    def _incidents(self) -> Iterator[tuple[Row, Incident]]:
        for row in self._database.scan("incidents"):
            if incident := decoded(row[2], Incident):
                yield row, incident

    def _answered(self) -> Iterator[tuple[ReviewItem, bytes]]:
        for _, _, given, stored, cells in self._database.scan("answers"):
            if (answer := decoded(given, Answer)) and (incident := decoded(stored, Incident)):
                yield _item(incident, answer), cells


def _item(incident: Incident, answer: Answer | None = None) -> ReviewItem:
    return ReviewItem(incident, answer, scope_of(incident))


def _rank(incident: Incident) -> tuple[float, float]:
    return incident.importance, incident.last
