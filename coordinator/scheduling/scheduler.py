"""Runs the fleet's work a step at a time: census, training rounds, evaluation, observation.

Each step reads the stored state and commits what it achieved, so that a crash, a full disk or a
failed round costs that step alone.
"""

import logging
import time
from hashlib import sha256

from msgspec.structs import replace

from coordinator.fleet.presence import PresenceTable
from coordinator.releases.policy import FleetPolicy
from coordinator.releases.release_gate import check_release
from coordinator.releases.rollout import Rollout
from coordinator.scheduling import triggers
from coordinator.scheduling.link_budgets import FEWEST_ROUNDS, LinkBudgets
from coordinator.scheduling.round_log import RoundLog
from coordinator.settings import CoordinatorSettings
from coordinator.store.database import Changes, CoordinatorDatabase
from coordinator.store.ledger import Weights
from coordinator.store.records import (
    HeldOutEvaluation,
    Observation,
    Ranks,
    ReleaseRecord,
    ScheduleState,
    TrainingRun,
)
from coordinator.training import drift
from coordinator.training.aggregation import total
from coordinator.training.federation import Federation
from coordinator.training.optimiser import Training
from coordinator.training.plan import Plan
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import ACTIONS
from edge_sdk.errors import FedwardError
from edge_sdk.features.extract import Extractor
from edge_sdk.flows import FLOWS, read_labelled
from edge_sdk.learn.queries import Counts, attacks_are_generated, mean_faithfulness
from edge_sdk.learn.rows import Rows, label_indexes

log = logging.getLogger(__name__)

_MAX_FAILURES = 20  # consecutive failures; with the default waits, about half a day
_MAX_MISSED_ROUNDS = 2


class Scheduler:
    """One thread calls `step`.

    Attributes:
        activity: What the fleet is doing, or why it is not, in one line.
        resting: Whether the last step found that no work was due.

    Raises:
        InputError: The trusted file cannot be used.
    """

    def __init__(
        self,
        settings: CoordinatorSettings,
        database: CoordinatorDatabase,
        presence: PresenceTable,
        round_log: RoundLog,
        rollout: Rollout,
        policy: FleetPolicy,
    ) -> None:
        self._settings, self._schedule = settings, settings.schedule
        self._database, self._presence, self._round_log = database, presence, round_log
        self._rollout, self._policy, self._trusted = rollout, policy, _trusted_rows(settings)
        self._budgets = LinkBudgets(settings, presence, round_log)
        self._federation: tuple[Plan, Federation] | None = None
        self._polled_at, self._deferred = 0.0, ""
        self.activity, self.resting = "starting", False

    @property
    def state(self) -> ScheduleState:
        return self._database.get(ScheduleState) or ScheduleState()

    def step(self) -> bool:
        """Do the next thing that is due, and return whether there was one.

        Raises:
            FedwardError: The fleet could not do it. Try again later.
            sqlite3.Error: It could not be stored.
        """
        ready = self._presence.ready()
        if reason := self._reason_to_wait(ready):
            self.activity, self.resting = reason, False
            return False
        state, live = self.state, self._database.release("live")
        run = self._database.get(TrainingRun) or self._begin(state, ready, live)
        self._round_log.begin_step(run.number if run else None)
        self.resting = run is None
        try:
            if run:
                self._advance(run, ready, live)
                return True
            # A release that is newer than the last run is a copy, as after a rollback.
            is_copy = live and live.time > state.ended_at
            outcome = f"release {live.number}: {live.origin}" if live and is_copy else state.outcome
            self.activity = f"resting: {self._deferred or outcome}"
            return live is not None and self._observe(state, ready, live)
        except Exception as error:
            self._round_log.fail(str(error) or type(error).__name__)
            if run and isinstance(error, FedwardError):
                self._note_failure(run, str(error))
            raise

    def _reason_to_wait(self, ready: list[str]) -> str:
        if self._policy.controls.paused:
            return "paused"
        if on_trial := self._database.release("canary"):
            return f"release {on_trial.number} is on trial"
        if len(ready) < self._schedule.min_gateways:
            return f"waiting for gateways: {len(ready)} of {self._schedule.min_gateways} are ready"
        if time.monotonic() - self._presence.arrived_at < self._schedule.retry_s:
            # Only between runs: gateways that start together should all be in the census.
            return "" if self._database.get(TrainingRun) else "waiting for more gateways to arrive"
        return ""

    def _begin(
        self, state: ScheduleState, ready: list[str], live: ReleaseRecord | None
    ) -> TrainingRun | None:
        controls, flows, now = self._policy.controls, self._presence.flows(ready), time.time()
        has_model = bool(live or self._database.release("waiting"))
        labels = self._poll_labels(ready) if self._is_poll_due(state, now) else {}
        run = triggers.next_run(
            state, controls, flows, labels, self._schedule, has_model=has_model, now=now
        )
        self._deferred = ""
        if run and not run.recalibrates:
            run = self._within_budgets(run, ready)
        if run:
            state.runs, state.trainings_asked = run.number, controls.trainings_asked
            if state.drift:
                state.answered, state.drift = [*{*state.answered, *state.drift.moved}], None
            if not run.recalibrates:
                state.trained_at = now
                state.trained |= flows
            self._database.save(run, state)
            log.info("run %d begins: %s", run.number, run.reason)
        elif labels.keys() - state.labels.keys():
            # Record a new batch's labels, so that a later change starts a run.
            state.labels = labels | state.labels
            self._database.save(state)
        return run

    def _within_budgets(self, run: TrainingRun, ready: list[str]) -> TrainingRun | None:
        if (rounds := self._budgets.affordable_rounds(ready)) == self._settings.training.rounds:
            return run
        if rounds >= FEWEST_ROUNDS:
            reason = f"{run.reason}; link budgets allow {rounds} rounds"
            return replace(run, reason=reason, rounds=rounds)
        self._deferred = f"a run is due, and waits for the gateways' link budgets: {run.reason}"
        return None

    def _rounds_of(self, run: TrainingRun) -> int:
        return run.rounds or self._settings.training.rounds

    def _is_poll_due(self, state: ScheduleState, now: float) -> bool:
        """Once in each rest, since new labels could not start a run any more often."""
        period_s = max(3600 * self._schedule.rest_hours, self._schedule.retry_s)
        return bool(state.runs) and abs(now - max(state.ended_at, self._polled_at)) >= period_s

    def _poll_labels(self, ready: list[str]) -> dict[str, int]:
        self._polled_at = time.time()
        return self._round_log.poll_labels(ready)

    def _advance(self, run: TrainingRun, ready: list[str], live: ReleaseRecord | None) -> None:
        rounds, training = self._rounds_of(run), run.training
        federation = self._federation_for(run.number, run.failures, rounds)
        # Gateways keep no rows for the features of version 0.1, so its run begins again, and its
        # release is replaced and not recalibrated.
        if training and training.schema.layout != FLOWS:
            log.info("run %d begins again, on this version's features", run.number)
            training = None
        # A lossy link can use up its budget early. Half a run is worth putting to the gate.
        if training and 2 * training.rounds >= rounds and self._budgets.are_spent(ready):
            rounds = training.rounds
        if run.recalibrates and live and self._model(live).schema.layout == FLOWS:
            self.activity = f"recalibrating release {live.number}"
            self._evaluate(run, federation, ready, self._model(live), live)
        elif training is None:
            self.activity = "counting rows"
            begun = federation.begin(ready, FLOWS, self._settings.classes)
            self._database.save(self._after_round(run, begun))
        elif training.rounds < rounds:
            self.activity = f"training: round {training.rounds + 1} of {rounds}"
            self._train(run, federation, ready, training)
        else:
            self.activity = "evaluating a candidate"
            self._evaluate(run, federation, ready, federation.export(ready, training), live)

    def _train(
        self, run: TrainingRun, federation: Federation, ready: list[str], training: Training
    ) -> None:
        responsive = [name for name in ready if run.strikes.get(name, 0) < _MAX_MISSED_ROUNDS]
        enough = len(responsive) >= self._schedule.min_gateways
        progress = federation.train(responsive if enough else ready, training)
        record = self._round_log.last
        assert record is not None
        record.step, record.loss, record.f1 = training.rounds, progress.loss, progress.f1
        digest = sha256(training.model).hexdigest()
        entry = Weights(record.epoch, progress.answer.result.number, digest)
        # The last round's weights reach gateways only as a release, which has its own entry.
        is_sent = training.rounds < self._rounds_of(run)
        with self._database.change(*([entry] if is_sent else [])) as changes:
            changes.round(record)
            changes.set(self._after_round(run, training))
        if training.rounds == 1:  # by now, every gateway that trains has partners
            self._database.save(replace(self.state, labels=self._poll_labels(ready)))

    def _after_round(
        self, run: TrainingRun, training: Training | None, *, stuck: int = 0
    ) -> TrainingRun:
        strikes = dict(run.strikes)
        for name, part in self._round_log.parts.items():
            if not part.left_out:
                strikes.pop(name, None)
            elif not part.stage_seconds:  # it never got as far as an answer
                strikes[name] = strikes.get(name, 0) + 1
        return replace(run, training=training, strikes=strikes, stuck=stuck)

    def _note_failure(self, run: TrainingRun, why: str) -> None:
        run = self._after_round(run, run.training, stuck=run.stuck + 1)
        run.failures += 1
        with self._database.change() as changes:
            # A fleet's first run keeps retrying until its census succeeds.
            if run.stuck >= _MAX_FAILURES and (run.training or run.number > 1):
                self._end(changes, f"run {run.number} was given up: {why}")
            else:
                changes.set(run)

    def _evaluate(
        self,
        run: TrainingRun,
        federation: Federation,
        ready: list[str],
        model: Model,
        live: ReleaseRecord | None,
    ) -> None:
        current = self._model(live) if live else None
        if current and current.schema.layout != model.schema.layout:
            current = None  # the two cannot be scored on the same rows
        trusted = self._trusted if model.schema.layout == FLOWS else None
        types = federation.device_types(self._round_log.partnered(ready))
        if types is None:
            types = current.device_types if current else b""
        model, groups = federation.finish(ready, model, current)
        model, costs = replace(model, device_types=types), self._policy.controls.costs
        gate = check_release(model, current, groups, costs=costs, trusted=trusted)
        counts, last = total(groups), self._round_log.last
        assert last is not None
        with self._rollout.lock:
            if self._database.release("live") != live or self._database.release("canary"):
                return  # the live release changed meanwhile, so the next step evaluates again
            number = self._database.next_id(ReleaseRecord)
            candidate = ReleaseRecord(
                number=number,
                epoch=last.epoch,
                time=time.time(),
                state="refused" if gate.objections else "waiting",
                origin=f"{'recalibrated' if run.recalibrates else 'trained'}: {run.reason}",
                model_of=number,
                run=run.number,
                note="; ".join(gate.objections),
                ruling=gate,
                evaluation=HeldOutEvaluation(
                    model.classes,
                    model.calibration,
                    counts["outputs"].tolist(),
                    counts["confusion"].tolist(),
                    _ranks(model, counts),
                    attacks_are_generated(groups),
                ),
            )
            outcome = f"was refused: {candidate.note}" if gate.objections else "passed the gate"
            with self._database.change() as changes:
                self._rollout.offer(changes, candidate, model.encode())
                self._end(changes, f"release {number} {outcome}")

    def _end(self, changes: Changes, outcome: str) -> None:
        state, now = self.state, time.time()
        # The first baseline should cover a whole period, like the observations compared with it.
        observed_at = state.observed_at or now
        changes.set(replace(state, ended_at=now, observed_at=observed_at, outcome=outcome))
        changes.unset(TrainingRun)
        log.info("%s", outcome)

    def _observe(self, state: ScheduleState, ready: list[str], live: ReleaseRecord) -> bool:
        members, now = self._presence.members, time.time()
        flows = self._presence.flows(
            name
            for name in ready
            if (it := members[name].presence).release == live.id
            and "observe" not in it.status.declines
        )
        if not (invited := triggers.observers(state, flows, self._schedule, now)):
            return False
        self.activity, self.resting = "observing", False
        # Stored first: gateways discard their sample as they answer, so a failure is not retried.
        state.observed_at = now
        state.observed |= flows
        self._database.save(state)
        model, number = self._model(live), self._database.next_id(Observation)
        counts = self._federation_for(-number, 0).observe(invited, model)
        baseline = self._database.baseline(live)
        found = drift.measure(model, baseline, counts) if baseline else None
        if not found:
            state.answered = []
        state.drift = found if found and set(found.moved) - set(state.answered) else None
        with self._database.change() as changes:
            if not baseline and counts["actions"].any():
                changes.baseline(live, counts)
            changes.set(state)
            changes.observation(
                Observation(
                    id=number,
                    time=now,
                    release=live.number,
                    rows=int(counts["actions"].sum()),
                    actions=dict(zip(ACTIONS, counts["actions"].tolist(), strict=True)),
                    faithfulness=mean_faithfulness(counts),
                    ranks=_ranks(model, counts),
                    drift=found,
                )
            )
        if state.drift:
            log.warning("%s", state.drift)
        return True

    def _federation_for(self, job: int, failures: int, rounds: int = 1) -> Federation:
        """Seeded anew after a failure, or the gateways that failed would be sampled again."""
        seed = (self._settings.training.seed + 1000 * (job - 1) + failures) % 2**32
        plan = replace(self._settings.training, seed=seed, rounds=rounds)
        if not self._federation or self._federation[0] != plan:
            self._federation = plan, Federation(self._round_log, plan)
        return self._federation[1]

    def _model(self, release: ReleaseRecord) -> Model:
        return Model.decode(self._database.model(release) or b"")


def _ranks(model: Model, counts: Counts) -> Ranks:
    return dict(zip(model.schema.features(), counts["ranks"].tolist(), strict=True))


def _trusted_rows(settings: CoordinatorSettings) -> Rows | None:
    if not settings.release.trusted:
        return None
    _, batch = read_labelled([settings.release.trusted], layout=FLOWS)
    cells = Extractor(FLOWS, settings.training.architecture).extract(batch).cells
    return Rows(cells, label_indexes(batch["label"], settings.classes))
