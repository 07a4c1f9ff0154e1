"""Runs rounds for a `Federation`, and keeps a record of each, with the reason if it fails."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from coordinator.fleet.mqtt import Rounds
from coordinator.fleet.presence import PresenceTable
from coordinator.settings import Schedule
from coordinator.store.database import CoordinatorDatabase
from coordinator.store.records import Participation, RoundRecord
from coordinator.training.round_result import RoundResult
from edge_sdk.protocol.messages import LABELS, MIN_BATCH
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.tasks import Task


class RoundLog:
    """One thread runs rounds, and any may read the attributes.

    Attributes:
        run: The training run that the next rounds serve.
        last: With `parts`, the latest round since `begin_step`.
        latest: The last round of each kind that has ended.
        totals: Rounds since the start, by kind and by whether they finished.
    """

    def __init__(
        self,
        rounds: Rounds,
        epoch: int,
        schedule: Schedule,
        database: CoordinatorDatabase,
        presence: PresenceTable,
    ) -> None:
        self._rounds, self._epoch, self._schedule = rounds, epoch, schedule
        self._database, self._presence = database, presence
        self.run: int | None = None
        self.last: RoundRecord | None = None
        self.parts: dict[str, Participation] = {}
        self.latest: dict[str, RoundRecord] = {}
        self.totals: Counter[tuple[str, str]] = Counter()
        self._unsaved: RoundRecord | None = None
        for record in database.latest(RoundRecord):
            if record.state == "running":
                record.state, record.problem = "failed", "the coordinator stopped in mid-round"
                self._save(record)

    def begin_step(self, run: int | None) -> None:
        self.run, self.last, self.parts = run, None, {}

    def __call__(self, task: Task, invited: Sequence[str], **options: Any) -> RoundResult:
        if self._unsaved:
            self._save(self._unsaved)
        record = RoundRecord(
            id=self._database.next_id(RoundRecord),
            time=time.time(),
            kind=task.kind,
            epoch=self._epoch,
            run=self.run,
            invited=len(invited),
        )
        with self._database.change() as changes:
            changes.round(record)
        self.last, self.parts = record, {}
        result = self._rounds.run(
            task,
            invited,
            deadline_s=self._schedule.deadline_s,
            stage_deadline_s=self._schedule.stage_deadline_s,
            **options,
        )
        self.parts = _summarise(result, record)
        self._presence.record_round(self.parts, result.timed_out, time.monotonic())
        self.latest = self.latest | {record.kind: record}
        self.totals = self.totals + Counter([(record.kind, record.state)])
        self._save(record, self.parts)
        return result

    @property
    def partners(self) -> Mapping[str, Partners]:
        return self._rounds.registry.partners

    def partnered(self, gateways: Sequence[str]) -> list[str]:
        """For a task that any gateway can answer, and that must not partner one with no rows."""
        return [name for name in gateways if name in self._rounds.registry.partners]

    def poll_labels(self, invited: Sequence[str]) -> dict[str, int]:
        """For each batch, a sum that changes when any member's labels do."""
        task, deadline_s = Task(LABELS, b"", counts_size=1), self._schedule.stage_deadline_s
        invited = self.partnered(invited)
        result = self._rounds.run(task, invited, group_size=MIN_BATCH, deadline_s=deadline_s)
        return {" ".join(group.members): int(group.counts[0]) for group in result.groups}

    def fail(self, why: str) -> None:
        """Mark the last round as failed, because the step that it was part of failed."""
        if (record := self.last) and record.state != "failed":
            was: Counter[tuple[str, str]] = Counter([(record.kind, record.state)])
            record.state, record.problem = "failed", why
            self.totals = self.totals - was + Counter([(record.kind, record.state)])
            self._save(record)

    def _save(self, record: RoundRecord, parts: dict[str, Participation] | None = None) -> None:
        self._unsaved = record  # on a full disk, the reason is stored once there is room
        with self._database.change() as changes:
            changes.round(record, parts)
        self._unsaved = None


def _summarise(result: RoundResult, record: RoundRecord) -> dict[str, Participation]:
    parts = {}
    for name, cost in result.gateways.items():
        seconds: dict[str, float] = {k: round(v, 4) for k, v in cost.stage_seconds.items()}
        parts[name] = Participation(
            cost.bytes_up, cost.bytes_down, seconds, result.left_out.get(name, "")
        )
        for stage, taken in seconds.items():
            record.stage_seconds[stage] = max(taken, record.stage_seconds.get(stage, 0))
    record.invited = len(parts)
    record.number, record.participants = result.number, len(result.participants)
    record.seconds, record.bytes_up = result.seconds, result.bytes_up
    record.bytes_down, record.state = result.bytes_down, "finished" if result.groups else "failed"
    if not result.groups:
        reasons = Counter(result.left_out.values()).most_common(3)
        record.problem = "; ".join(f"{why} ({count} of {len(parts)})" for why, count in reasons)
    return parts
