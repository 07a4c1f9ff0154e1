"""The review queue: stored incidents, analysts' answers, and the rules that answers make."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.flows.layout import BENIGN
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.sample import pack_cells
from edge_sdk.gateway.schema import Row
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.triage import DAY_S, IncidentWithRows
from edge_sdk.text import quoted


class ReviewItem(Struct, frozen=True):
    incident: Incident
    answer: Answer | None = None


class ReviewQueue:
    """Any thread may call it. An answer or undo is on the disk, or else raises `StoreError`.

    Args:
        on_change: Called with a notice of each answer and undo, for the audit log.

    Attributes:
        rules: From benign and allow answers, and from attack answers. Replaced as a whole.
    """

    def __init__(self, database: GatewayDatabase, on_change: Callable[[Notice], None]) -> None:
        self._database, self._on_change = database, on_change
        self._lock = threading.Lock()
        self._make_rules()

    def add(self, report: IncidentWithRows) -> None:
        incident, cells = report
        self._database.put(
            "incidents", incident.id, time.time(), json.encode(incident), pack_cells(cells)
        )

    def resume(self) -> tuple[list[Incident], int]:
        """After a restart: close what a crash left open, and count the last day's referrals."""
        closed, referrals = [], 0
        for (key, filed, _, cells), incident in self._incidents():
            referrals += incident.action == "refer" and 0 <= time.time() - filed < DAY_S
            if incident.state != "closed":
                closed.append(replace(incident, state="closed"))
                self._database.put("incidents", key, filed, json.encode(closed[-1]), cells)
        return closed, referrals

    def cases(self, *, answered: bool, most: int) -> list[ReviewItem]:
        """The unanswered incidents, or the answered ones, most costly first."""
        cases = [case for case, _ in self._answered()]
        if not answered:
            settled = {case.incident.id for case in cases}
            cases = []
            for _, incident in self._incidents():
                if incident.id not in settled:
                    cases.append(ReviewItem(incident))
                if len(cases) > 2 * most:
                    cases = _costliest(cases, most)
        return _costliest(cases, most)

    def case(self, id_: str) -> ReviewItem:
        """An id may be a prefix, as long as it names one incident."""
        key, _, *stored = self._find(id_)
        answered = self._database.get("answers", key)
        answer = json.decode(answered[2], type=Answer) if answered else None
        return ReviewItem(json.decode(stored[-2], type=Incident), answer)

    def answer(self, id_: str, answer: Answer) -> ReviewItem:
        """Raises `InputError` for an unknown incident, or an invalid answer."""
        with self._lock:
            key, *_, stored, cells = self._find(id_)
            incident = json.decode(stored, type=Incident)
            answer = answer.completed(incident.class_)
            self._database.save("answers", (key, time.time(), json.encode(answer), stored, cells))
            note = f": {answer.note}" if answer.note else ""
            self._changed("answer", f"{answer.by} answered {key} {answer}{note}")
        return ReviewItem(incident, answer)

    def undo(self, id_: str, by: str) -> ReviewItem:
        with self._lock:
            case = self.case(id_)
            if case.answer is None:
                raise InputError(f"incident {case.incident.id} has no answer to undo")
            self._database.save("answers", (case.incident.id,))
            self._changed("undo", f"{by} undid the answer to {case.incident.id}")
        return ReviewItem(case.incident)

    def confirms(self, incident: Incident, answer: Answer) -> bool:
        """Whether an earlier answer of attack already covers everything that this one would."""
        known = {replace(rule, reason="") for rule in self.rules[1]}
        rules = {replace(rule, reason="") for rule in _rules_for(incident, answer)}
        return answer.verdict == "attack" and bool(rules) and rules <= known

    def answered_rows(self) -> list[tuple[str, bytes]]:
        """Training rows: for each answer, its label and its incident's packed cells."""
        return [
            (answer.class_ or BENIGN, cells)
            for case, cells in self._answered()
            if (answer := case.answer) and answer.verdict != "allow"
        ]

    def _changed(self, kind: str, message: str) -> None:
        self._make_rules()
        self._on_change(Notice(kind, message, "info"))
        self._database.commit()  # so that the audit log has it before the analyst is told

    def _make_rules(self) -> None:
        allowed: list[Rule] = []
        confirmed: list[Rule] = []
        for case, _ in self._answered():
            if (answer := case.answer) and answer.until and answer.until >= date.today():
                rules = confirmed if answer.verdict == "attack" else allowed
                rules += _rules_for(case.incident, answer)
        self.rules = tuple(allowed), tuple(confirmed)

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
            with suppress(DecodeError, UnicodeDecodeError):
                yield row, json.decode(row[2], type=Incident)

    def _answered(self) -> Iterator[tuple[ReviewItem, bytes]]:
        for _, _, answer, incident, cells in self._database.scan("answers"):
            with suppress(DecodeError, UnicodeDecodeError):
                case = ReviewItem(
                    json.decode(incident, type=Incident), json.decode(answer, type=Answer)
                )
                yield case, cells


def _costliest(cases: list[ReviewItem], most: int) -> list[ReviewItem]:
    return sorted(cases, key=lambda case: (-case.incident.cost, -case.incident.last))[:most]


def _rules_for(incident: Incident, answer: Answer) -> list[Rule]:
    """Rules no wider than the incident: its host, and its peer and port where it had only one."""
    peer = incident.peers[0] if len(incident.peers) == 1 else ""
    port = incident.ports[0] if len(incident.ports) == 1 else None
    if not (incident.host or peer):
        return []
    reason = f"{incident.id} was answered {answer.verdict}"
    return [
        Rule(reason, incident.host, peer, port, name, answer.until) for name in incident.classes
    ]
