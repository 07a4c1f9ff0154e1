"""The one owner of releases: it moves each through its states, and publishes those in use.

    waiting -> canary -> live -> retired        A small fleet skips `canary`.
       |         |
    dropped    halted                           `refused`, by the release gate, is final.

A decision is stored first and published afterwards, so a crash between the two loses nothing.
"""

import logging
import time

from msgspec.structs import replace

from coordinator.fleet.mqtt import Rounds
from coordinator.fleet.presence import PresenceTable
from coordinator.releases import canary
from coordinator.releases.policy import FleetPolicy
from coordinator.settings import CoordinatorSettings
from coordinator.store.database import Changes, CoordinatorDatabase
from coordinator.store.ledger import PolicyEntry
from coordinator.store.records import ReleaseRecord, ReleaseState
from edge_sdk.errors import InputError
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Identity

log = logging.getLogger(__name__)


class Rollout:
    """Any thread may call it. A request that cannot be carried out raises `InputError`.

    Attributes:
        lock: Neither releases nor the policy change while this is held.
    """

    def __init__(
        self,
        settings: CoordinatorSettings,
        identity: Identity,
        rounds: Rounds,
        database: CoordinatorDatabase,
        presence: PresenceTable,
        policy: FleetPolicy,
    ) -> None:
        self._settings, self._identity = settings, identity
        self._rounds, self._database, self._presence = rounds, database, presence
        self._policy, self.lock = policy, policy.lock
        self._published: dict[ReleaseState, int] = {}

    def approve(self, number: int, *, by: str = "") -> ReleaseRecord:
        """Ship the waiting candidate, which the caller names so as not to approve a later one."""
        with self.lock:
            waiting = self._database.release("waiting")
            if not waiting or waiting.number != number:
                which = f"release {waiting.number} is" if waiting else "none is"
                raise InputError(f"release {number} is not waiting for approval: {which}")
            self._ship(waiting, PolicyEntry(f"release {number} was approved", by=by))
            self._publish()
            return waiting

    def roll_back(self, number: int | None = None, *, by: str = "") -> ReleaseRecord:
        """Release an earlier model under a new number.

        By default that ends a trial, or else goes to the last model from before the live one.
        A waiting candidate is dropped, and the next one needs approval.
        """
        with self.lock:
            live, on_trial = self._database.release("live"), self._database.release("canary")
            if not live:
                raise InputError("nothing has been released yet")
            once_live = self._database.releases("retired")
            if number is None:
                earlier = (it for it in once_live if it.model_of < live.model_of)
                target = (
                    live if on_trial else max(earlier, key=lambda it: it.model_of, default=None)
                )
                if not target:
                    raise InputError(f"release {live.number} has no earlier model to go back to")
            elif not (target := {it.number: it for it in [live, *once_live]}.get(number)):
                raise InputError(f"release {number} was never live, or is no longer kept")
            if target.model_of == live.model_of and not on_trial:
                raise InputError(f"the model of release {target.number} is live already")
            if not self._database.model(target):
                raise InputError(f"the model of release {target.number} is no longer kept")
            why = f"rolled back to release {target.number}"
            reissued = self._reissue(replace(target, holds_next=True), why, by)
            self._publish()
            return reissued

    def offer(self, changes: Changes, candidate: ReleaseRecord, model: bytes) -> None:
        """Store an evaluated candidate, in place of any that still waits. Call it under `lock`."""
        if candidate.state == "waiting":
            self._change_state(
                changes, "waiting", "dropped", f"release {candidate.number} replaced it"
            )
        changes.release(candidate, model)
        changes.prune_releases()

    def tick(self, elapsed: float) -> None:
        """Advance trials and releases. Call it after each update of the presence table."""
        with self.lock:
            try:
                self._advance(elapsed)
            finally:
                self._publish()  # gateways still get the live release while the disk is full
            if terms := self._policy.terms:
                self._rounds.registry.set_terms(terms)

    def _advance(self, elapsed: float) -> None:
        live, controls = self._database.release("live"), self._policy.controls
        held = controls.paused or controls.approval or (live and live.holds_next)
        if live and live.epoch != self._identity.epoch:
            self._reissue(live, f"release {live.number} signed again for a new epoch")
        elif live and (on_trial := self._database.release("canary")):
            self._watch(on_trial, live, elapsed, paused=controls.paused)
        elif not held and (waiting := self._database.release("waiting")):
            self._ship(waiting)

    def _ship(self, record: ReleaseRecord, *entries: PolicyEntry) -> None:
        if live := self._database.release("live"):
            members, rules = self._presence.members, self._settings.release
            record.trial = canary.begin(members, live.id, rules)
        record.epoch = self._identity.epoch
        with self._database.change(*entries) as changes:
            if record.trial:
                record.state = "canary"
                changes.release(record)
            else:
                self._make_live(changes, record)

    def _watch(
        self, record: ReleaseRecord, live: ReleaseRecord, elapsed: float, *, paused: bool
    ) -> None:
        trial, members, rules = record.trial, self._presence.members, self._settings.release
        assert trial is not None
        canary.watch(trial, record.id, members, elapsed)
        objection = canary.objection(trial, record.id, members, rules)
        with self._database.change() as changes:
            if not objection and not paused and canary.has_passed(trial, rules):
                self._make_live(changes, record)
            else:
                changes.release(record)
        if objection:
            self._reissue(live, f"release {record.number} was halted: {objection}")

    def _reissue(self, old: ReleaseRecord, why: str, by: str = "") -> ReleaseRecord:
        """No gateway goes back to a lower number, so the old model gets a new number."""
        number, epoch = self._database.next_id(ReleaseRecord), self._identity.epoch
        record = replace(old, number=number, epoch=epoch, time=time.time(), origin=why)
        record.note, record.trial = "", None
        with self._database.change(PolicyEntry(why, by=by)) as changes:
            self._change_state(changes, "canary", "halted", why)
            self._change_state(changes, "waiting", "dropped", why)
            self._make_live(changes, record)
        log.warning("%s", why)
        return record

    def _make_live(self, changes: Changes, record: ReleaseRecord) -> None:
        self._change_state(changes, "live", "retired", "")
        record.state = "live"
        changes.release(record)
        changes.prune_releases()

    def _change_state(
        self, changes: Changes, old: ReleaseState, new: ReleaseState, note: str
    ) -> None:
        if record := self._database.release(old):
            changes.release(replace(record, state=new, note=note))

    def _publish(self) -> None:
        for record in filter(None, map(self._database.release, ("live", "canary"))):
            is_published = self._published.get(record.state) == record.number
            if is_published or record.epoch != self._identity.epoch:
                continue
            # Signatures are deterministic, so after a restart this is the bundle in the ledger.
            bundle = sign_release(
                self._identity, record.number, self._database.model(record) or b""
            )
            canaries = record.trial.canaries if record.trial and record.state == "canary" else None
            self._rounds.publish(bundle, canaries)
            self._published[record.state] = record.number
            audience = f"on trial at {len(canaries)} gateways" if canaries else "live"
            log.info("release %d is %s", record.number, audience)
