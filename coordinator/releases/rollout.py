"""From a judged candidate to the fleet's release, and the operator's controls over that.

    waiting -> canary -> live -> retired        A small fleet skips `canary`.
       |         |
    dropped    halted                           The gate's `refused` go nowhere.

A decision is stored first and published afterwards, so a crash between the two loses nothing.
"""

import logging
import threading
import time
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from coordinator.fleet.mqtt import Rounds
from coordinator.fleet.presence import PresenceTable
from coordinator.releases import canary
from coordinator.settings import CoordinatorSettings
from coordinator.store.database import Changes, CoordinatorDatabase
from coordinator.store.ledger import PolicyEntry
from coordinator.store.records import Controls, ReleaseRecord, ReleaseState
from edge_sdk.detect.costs import Costs
from edge_sdk.errors import InputError
from edge_sdk.protocol.messages import RHO_RANGE, Terms
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Identity

log = logging.getLogger(__name__)

_MODEL_OF = attrgetter("model_of")


class Rollout:
    """Any thread may call it. A control that cannot be obeyed raises `InputError`.

    Attributes:
        lock: Hold it to keep releases as they are.
    """

    def __init__(
        self,
        settings: CoordinatorSettings,
        identity: Identity,
        rounds: Rounds,
        state: CoordinatorDatabase,
        roster: PresenceTable,
    ) -> None:
        self._settings, self._identity = settings, identity
        self._rounds, self._state, self._roster = rounds, state, roster
        self.lock = threading.RLock()
        self._published: tuple[int, ReleaseState] | None = None
        self._record_policy()

    @property
    def controls(self) -> Controls:
        return self._state.get(Controls) or Controls()

    def pause(self, paused: bool, *, by: str = "") -> None:
        self._control("paused" if paused else "resumed", by, paused=paused)

    def require_approval(self, required: bool, *, by: str = "") -> None:
        self._control(f"releases need {'' if required else 'no '}approval", by, approval=required)

    def set_policy(self, costs: Costs, budget: int, *, by: str = "") -> None:
        """The costs and referrals a day of the gate, the review queue and the gateways."""
        change = f"the gate's costs are {msgspec.json.encode(costs).decode()}"
        self._control(f"{change}; the referral budget is {budget}", by, costs=costs, budget=budget)

    def ask_for_training(self, *, by: str = "") -> None:
        with self.lock:
            self._control(
                "training was asked for", by, trainings_asked=self.controls.trainings_asked + 1
            )

    def approve(self, number: int, *, by: str = "") -> ReleaseRecord:
        """Ship the waiting candidate, which the caller names so as not to approve a later one."""
        with self.lock:
            waiting = self._state.release("waiting")
            if not waiting or waiting.number != number:
                which = f"release {waiting.number} is" if waiting else "none is"
                raise InputError(f"release {number} is not waiting for approval: {which}")
            self._ship(waiting, PolicyEntry(f"release {number} was approved", by=by))
            self._publish()
            return waiting

    def roll_back(self, number: int | None = None, *, by: str = "") -> ReleaseRecord:
        """Release an earlier model under a new number.

        By default that ends a trial, or else goes to the last model from before the live one.
        """
        with self.lock:
            live, on_trial = self._state.release("live"), self._state.release("canary")
            if not live:
                raise InputError("nothing has been released yet")
            once_live = self._state.releases("retired")
            if number is None:
                earlier = (it for it in once_live if it.model_of < live.model_of)
                target = live if on_trial else max(earlier, key=_MODEL_OF, default=None)
                if not target:
                    raise InputError(f"release {live.number} has no earlier model to go back to")
            elif not (target := {it.number: it for it in [live, *once_live]}.get(number)):
                raise InputError(f"release {number} was never live, or is no longer kept")
            if target.model_of == live.model_of and not on_trial:
                raise InputError(f"the model of release {target.number} is live already")
            if not self._state.model(target):
                raise InputError(f"the model of release {target.number} is no longer kept")
            reissued = self._reissue(target, f"rolled back to release {target.number}", by)
            self._publish()
            return reissued

    def offer(self, changes: Changes, candidate: ReleaseRecord, model: bytes) -> None:
        """Store a judged candidate, in place of any that still waits. Call it under `lock`."""
        if candidate.state == "waiting":
            self._leave(changes, "waiting", "dropped", f"release {candidate.number} replaced it")
        changes.release(candidate, model)
        changes.prune_releases()

    def tick(self, elapsed: float) -> None:
        """Call it after each update of the roster."""
        with self.lock:
            live, controls = self._state.release("live"), self.controls
            if live and live.epoch != self._identity.epoch:
                self._reissue(live, f"release {live.number} signed again for a new epoch")
            elif live and (on_trial := self._state.release("canary")):
                self._watch(on_trial, live, elapsed, paused=controls.paused)
            elif not (controls.paused or controls.approval) and (
                waiting := self._state.release("waiting")
            ):
                self._ship(waiting)
            self._publish()
            if controls.budget is not None:
                rho = controls.costs.miss / controls.costs.false_alarm
                rho = min(max(rho, RHO_RANGE[0]), RHO_RANGE[1])
                self._rounds.set_terms(Terms(rho, controls.budget))

    def _ship(self, record: ReleaseRecord, *entries: PolicyEntry) -> None:
        if live := self._state.release("live"):
            members, rules = self._roster.members, self._settings.release
            record.trial = canary.begin(members, (live.epoch, live.number), rules)
        record.epoch = self._identity.epoch
        with self._state.change(*entries) as changes:
            if record.trial:
                record.state = "canary"
                changes.release(record)
            else:
                self._make_live(changes, record)

    def _watch(
        self, record: ReleaseRecord, live: ReleaseRecord, elapsed: float, *, paused: bool
    ) -> None:
        trial, release = record.trial, (record.epoch, record.number)
        members, rules = self._roster.members, self._settings.release
        assert trial is not None
        canary.watch(trial, release, members, elapsed)
        objection = canary.objection(trial, release, members, rules)
        with self._state.change() as changes:
            if not objection and not paused and canary.has_passed(trial, rules):
                self._make_live(changes, record)
            else:
                changes.release(record)
        if objection:
            self._reissue(live, f"release {record.number} was halted: {objection}")

    def _reissue(self, old: ReleaseRecord, why: str, by: str = "") -> ReleaseRecord:
        """No gateway goes back to a lower number, so the old model takes the next."""
        number, epoch = self._state.next_id(ReleaseRecord), self._identity.epoch
        record = replace(old, number=number, epoch=epoch, time=time.time(), origin=why)
        record.note, record.trial = "", None
        with self._state.change(PolicyEntry(why, by=by)) as changes:
            self._leave(changes, "canary", "halted", why)
            self._leave(changes, "waiting", "dropped", why)
            self._make_live(changes, record)
        log.warning("%s", why)
        return record

    def _make_live(self, changes: Changes, record: ReleaseRecord) -> None:
        self._leave(changes, "live", "retired", "")
        record.state = "live"
        changes.release(record)
        changes.prune_releases()

    def _leave(self, changes: Changes, old: ReleaseState, new: ReleaseState, note: str) -> None:
        if record := self._state.release(old):
            changes.release(replace(record, state=new, note=note))

    def _publish(self) -> None:
        record = self._state.release("canary") or self._state.release("live")
        if not record or (record.number, record.state) == self._published:
            return
        # Signatures are deterministic, so after a restart this is the very bundle again.
        bundle = sign_release(self._identity, record.number, self._state.model(record) or b"")
        canaries = record.trial.canaries if record.trial and record.state == "canary" else None
        self._rounds.publish(bundle, canaries)
        self._published = record.number, record.state
        audience = f"on trial at {len(canaries)} gateways" if canaries else "live"
        log.info("release %d is %s", record.number, audience)

    def _control(self, change: str, by: str = "", /, **switches: object) -> None:
        with self.lock:
            before = self.controls
            if (after := replace(before, **switches)) != before:
                with self._state.change(PolicyEntry(change, by=by)) as changes:
                    changes.set(after)
                if "policy" not in switches:
                    log.info("%s", change)

    def _record_policy(self) -> None:
        """Put in the ledger each setting that has changed since the last start."""
        settings, release, controls = self._settings, self._settings.release, self.controls
        sections = {
            "classes": settings.classes,
            "schedule": settings.schedule,
            "training": settings.training,
            "costs": settings.costs,
            "canary": (release.canary_from, release.canary_share, release.canary_hours),
            "approval": release.approval,
            "trusted file": release.trusted and release.trusted.name,
        }
        policy = {name: msgspec.json.encode(value).decode() for name, value in sections.items()}
        news = {name: text for name, text in policy.items() if controls.policy.get(name) != text}
        # Between the file and the command line, the later change counts.
        approval = release.approval if "approval" in news else controls.approval
        costs = settings.costs if "costs" in news else controls.costs
        change = "; ".join(f"{name} = {text}" for name, text in news.items())
        self._control(f"settings: {change}", policy=policy, approval=approval, costs=costs)
