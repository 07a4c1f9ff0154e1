"""A gateway's protocol state machine: it takes messages and the time, and returns outputs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.protocol import envelope
from edge_sdk.protocol.channel import Channel, Download
from edge_sdk.protocol.envelope import Envelope, Header, Kind, upgrade_advice
from edge_sdk.protocol.heartbeat import HeartbeatTimer
from edge_sdk.protocol.installer import Install, Installer
from edge_sdk.protocol.masking import check_contribution
from edge_sdk.protocol.member_state import REWRITTEN, StateStore
from edge_sdk.protocol.messages import (
    MAX_BLOB_BYTES,
    MAX_COHORT,
    MAX_VECTOR_SIZE,
    Decline,
    Heartbeat,
    HeartbeatStatus,
    IncidentReport,
    Invitation,
    Receipt,
    RoundDescription,
    Welcome,
)
from edge_sdk.protocol.outbox import Outbox
from edge_sdk.protocol.refusals import Refusals
from edge_sdk.protocol.secagg_client import REQUESTS, SecAggClient
from edge_sdk.protocol.settings_download import SettingsDownload
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.text import one_line
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId
from edge_sdk.trust.encoding import decode
from edge_sdk.trust.identity import Identity
from edge_sdk.trust.refusal import RefusedError, require
from edge_sdk.version import VERSION

__all__ = ["AnswersWaiting", "Install", "Member", "Output", "Work"]

log = logging.getLogger(__name__)

_IN_FLIGHT_S = 0.1  # a request repeated this soon was sent before the answer arrived


@dataclass(frozen=True)
class Work:
    """Compute a contribution, and pass the outcome to `Member.worked`."""

    announcement: RoundDescription
    task: Task


class AnswersWaiting:
    """The coordinator holds analysts' answers for this gateway. Any report fetches them."""


Output = bytes | Work | Install | Receipt | AnswersWaiting


@dataclass
class _ActiveRound:
    announcement: RoundDescription
    ends_at: float
    download: Download | None = None
    client: SecAggClient | None = None
    request: bytes = b""  # the last request answered, from the roster on
    answer: list[bytes] = field(default_factory=list)
    answered_at: float = 0.0
    declined: bool = False

    def matches(self, header: Header) -> bool:
        return (header.epoch, header.number) == (self.announcement.epoch, self.announcement.round)

    def send(self, answer: list[bytes], now: float) -> list[Output]:
        self.answer, self.answered_at = answer, now
        return [*answer]

    def repeat(self, now: float) -> list[Output]:
        return [] if now < self.answered_at + _IN_FLIGHT_S else self.send(self.answer, now)


class Member:
    """One gateway's part in the fleet. It touches no socket, clock or disk.

    Send every `bytes` that a method returns to the coordinator. Carry out every `Work` and
    `Install`; at most one of each is outstanding. The arguments are those of `Participant`.
    """

    def __init__(
        self,
        identity: Identity,
        store: StateStore,
        *,
        min_cohort: int = 3,
        heartbeat_s: float = 60.0,
        release: ReleaseId = NO_RELEASE,
        settings_store: StateStore | None = None,
        affords_settings: Callable[[int], bool] = lambda _: True,
    ) -> None:
        if not 2 <= min_cohort <= MAX_COHORT:
            raise InputError(f"min_cohort must be 2 to {MAX_COHORT}, not {min_cohort}")
        if not 0 < heartbeat_s <= 86_400:
            raise InputError(f"heartbeat_s must be above 0 and up to a day, not {heartbeat_s}")
        self._identity, self._min_cohort = identity, min_cohort
        self._channel = Channel(identity, store)
        self.state = self._channel.state
        self.installer = Installer(self._channel, release)
        self.settings: SettingsDownload | None = None
        if settings_store:
            self.settings = SettingsDownload(self.state, settings_store, affords_settings)
        self.heartbeat_timer = HeartbeatTimer(float(heartbeat_s))
        self._outbox = Outbox(self._channel, self.heartbeat_timer)
        self.status = HeartbeatStatus()
        self.refused = Refusals(identity.name)
        self._round: _ActiveRound | None = None
        self._working = False
        self._reported = self._urgent_status()

    @property
    def problem(self) -> str:
        """What stops this gateway from following the fleet; empty if nothing does."""
        return self.state_problem or self.installer.problem

    @property
    def state_problem(self) -> str:
        """The same, leaving out a release that was not installed."""
        stored, trust = self.state.stored, self.state.trust
        if stored.contradiction:
            return REWRITTEN
        if trust.is_revoked(self._identity.certificate):
            return "this gateway's key is revoked"
        if stored.coordinator and trust.is_revoked(stored.coordinator):
            return "the coordinator's key is revoked"
        if (theirs := self._channel.other_version) is not None:
            return upgrade_advice(gateway=envelope.VERSION, coordinator=theirs)
        return self.state.problem

    def connected(self, now: float) -> list[Output]:
        """Handle a new connection, after which earlier messages may have been lost."""
        self.heartbeat_timer.restart(now)
        return [*self.tick(now), *(self._round.answer if self._round else ())]

    def tick(self, now: float) -> list[Output]:
        if self._round and now >= self._round.ends_at:
            self._round = None
        if (urgent := self._urgent_status()) != self._reported:
            self._reported = urgent
            self.heartbeat_timer.send_soon(now)
        if not self.heartbeat_timer.due(now):
            return [*self._outbox.tick(now)] if self._trusts_coordinator() else []
        if not self.heartbeat_timer.admitted:
            return [self._channel.introduction(self.heartbeat_timer.ticket)]
        stored = self.state.stored
        problem = one_line("; ".join(filter(None, (self.problem, self.status.problem))))
        heartbeat = Heartbeat(
            self.state.sync_state,
            stored.checkpoint.root,
            self.heartbeat_timer.interval_s,
            replace(self.status, problem=problem, ledger_conflict=bool(stored.contradiction)),
            self.installer.release,
            self.installer.rejected,
            stored.revocations if self._has_later_revocations() else None,
            stored.terms_at,
            unconfirmed=bool(self._identity.certificate.invite and not self.state.confirmation),
            version=VERSION,
            min_cohort=self._min_cohort,
            settings_at=stored.settings_at if self.settings else None,
            settings_from=self.settings.next_offset(now) if self.settings else None,
        )
        return [self._channel.write(Kind.HEARTBEAT, heartbeat, group=self.heartbeat_timer.ticket)]

    def receive(self, wire: bytes, now: float) -> list[Output]:
        """Handle untrusted bytes. A refused message is counted in `refused`, and never raises."""
        outputs: list[Output] = []
        try:
            message = self._channel.authenticate(wire)
            if self._round and self._round.announcement.epoch != message.header.epoch:
                self._round = None
            outputs += self._dispatch(message, now)
            outputs += self._start_work(now)
            outputs += self.installer.jobs()
        except RefusedError as error:
            self.refused.add(error)
        return outputs

    def worked(self, work: Work, outcome: Contribution | str, now: float) -> list[Output]:
        """Advertise keys for a finished contribution, or decline if `outcome` is a reason."""
        self._working, current = False, self._round
        if not current or current.announcement is not work.announcement or current.declined:
            return self._start_work(now)
        if isinstance(outcome, str):
            return self._decline(current, outcome, now)
        try:
            check_contribution(work.task, outcome)
        except InputError as error:
            log.warning("%s leaves a round: %s", self._identity.name, error)
            return self._decline(current, str(error), now)
        current.client = SecAggClient(
            self._channel, work.announcement, work.task, outcome, min_cohort=self._min_cohort
        )
        return current.send([current.client.advertisement], now)

    def installed(
        self, job: Install, now: float, *, problem: str = "", retry: bool = False
    ) -> list[Output]:
        """Report an install. A `problem` rejects the release for good, unless `retry` is set."""
        self.installer.done(job, problem, retry=retry)
        return self.tick(now)

    def share(self, report: IncidentReport, now: float) -> list[Output]:
        """Send a report until its `Receipt` is returned. It replaces any report still waiting."""
        self._outbox.put(report)
        return self.tick(now)

    def _trusts_coordinator(self) -> bool:
        known = self.state.stored.coordinator
        return known is not None and not self.state.trust.is_revoked(known)

    def _has_later_revocations(self) -> bool:
        return self.state.stored.revocations.number > self.heartbeat_timer.revocations

    def _urgent_status(self) -> object:
        """The state whose changes are reported without waiting for the next heartbeat."""
        ahead = self._has_later_revocations()
        releases = self.installer.release, self.installer.rejected
        return releases, self.problem, self.status.declines, self.status.settings, ahead

    def _dispatch(self, message: Envelope, now: float) -> list[Output]:
        kind = message.header.kind
        if kind is Kind.ROLL_CALL:
            self.heartbeat_timer.restart(now)
            return self.tick(now)
        if kind is Kind.WELCOME:
            return self._on_welcome(message, now)
        if kind is Kind.INVITATION:
            return self._on_invitation(message, now)
        if kind is Kind.RELEASE:
            return [*self.installer.on_offer(message)]
        if kind is Kind.RECEIPT:
            return [self._outbox.on_receipt(message)]
        if kind is Kind.BLOB:
            return self._on_chunk(message)
        require(kind in REQUESTS, f"a coordinator cannot send {kind.name}")
        return self._on_request(message, now)

    def _on_welcome(self, message: Envelope, now: float) -> list[Output]:
        is_awaited = self.heartbeat_timer.awaits(message.header.group)
        require(is_awaited, "a welcome that matches no heartbeat", "stale")
        welcome = message.read(self._channel.box, Welcome)
        self.heartbeat_timer.on_welcome(welcome, now)
        self.state.adopt(welcome.catch_up.revocations)
        self.state.confirm(welcome.confirmation)
        if welcome.heard:
            self.state.end_inherited(welcome)
        if welcome.checkpoint and not self.state.stored.contradiction:
            head = self._channel.catch_up(welcome.checkpoint, welcome.revocations, welcome.catch_up)
            if head and welcome.terms:
                self.state.accept(welcome.terms, head)
            if head and welcome.settings and self.settings:
                self.settings.accept(welcome.settings, head)
                self.heartbeat_timer.send_soon(now)
        if self.settings and (part := welcome.settings_part) and self.settings.add(part, now):
            self.heartbeat_timer.send_soon(now)
        return [*self.tick(now), *([AnswersWaiting()] if welcome.answers_waiting else [])]

    def _on_invitation(self, message: Envelope, now: float) -> list[Output]:
        header, current = message.header, self._round
        invitation = message.read(self._channel.box, Invitation)
        announcement = invitation.announcement
        is_new = header.number > self.state.stored.round
        if is_new:
            current = _ActiveRound(announcement, now + announcement.lifetime_s)
            require(current.matches(header), "an announcement of another round")
            self._round = current
        elif not current or not current.matches(header):
            return self._on_unknown_round(header)
        require(announcement == current.announcement, "two announcements of one round")
        if not is_new and not current.download:
            require(not current.request, "an invitation after the roster", "stale")
            return current.repeat(now)
        try:
            self.state.save(round=header.number)
            small = announcement.blob.size <= MAX_BLOB_BYTES
            require(small, f"a task of over {MAX_BLOB_BYTES:,} bytes", "oversized")
            download = current.download = current.download or Download(announcement.blob)
            download.authorised = download.authorised or bool(
                self._channel.catch_up(
                    announcement.checkpoint, announcement.revocations, invitation.catch_up
                )
            )
        except RefusedError as error:
            return self._refuse_round(current, error, now)
        follow = invitation.chunks_follow
        return [*self._channel.ask_missing(download, header.number, chunks_follow=follow)]

    def _on_chunk(self, message: Envelope) -> list[Output]:
        for download in (self._round.download if self._round else None, self.installer.download):
            if download and download.blob.sha256 == message.header.group:
                download.chunks.add(message)
                return []
        raise RefusedError("stale", "a chunk of no current download")

    def _start_work(self, now: float) -> list[Output]:
        current = self._round
        if self._working or not (current and current.download and current.download.ready):
            return []
        download, current.download = current.download, None
        try:
            task = decode(download.open(), Task)
            small = task.update_size + task.counts_size <= MAX_VECTOR_SIZE
            require(small, f"a vector of over {MAX_VECTOR_SIZE:,} numbers", "oversized")
        except RefusedError as error:
            return self._refuse_round(current, error, now)
        self._working = True
        return [Work(current.announcement, task)]

    def _on_request(self, request: Envelope, now: float) -> list[Output]:
        current = self._round
        if not current or not current.matches(request.header):
            return self._on_unknown_round(request.header)
        if current.declined or request.wire == current.request:
            return current.repeat(now)
        if not current.client or request.header.kind is not current.client.expects:
            raise RefusedError("stale", "a request for a stage that is not the next")
        current.request = request.wire
        try:
            require(not self.state.stored.contradiction, REWRITTEN)
            answer = current.client.answer(request)
        except RefusedError as error:
            return self._refuse_round(current, error, now)
        if current.client.expects is None:
            current.client = None  # discards the round's secrets
        return current.send(answer, now)

    def _on_unknown_round(self, header: Header) -> list[Output]:
        """Decline a round that was begun before a restart, so that its group need not wait."""
        require(header.number == self.state.stored.round, "a message of another round", "stale")
        self.refused["stale"] += 1
        notice = Decline("it restarted in mid-round")
        return [self._channel.write(Kind.DECLINE, notice, number=header.number)]

    def _refuse_round(self, current: _ActiveRound, error: RefusedError, now: float) -> list[Output]:
        self.refused.add(error)
        return self._decline(current, str(error), now)

    def _decline(self, current: _ActiveRound, reason: str, now: float) -> list[Output]:
        current.declined, current.download, current.client = True, None, None
        notice, number = Decline(one_line(reason)), current.announcement.round
        return current.send([self._channel.write(Kind.DECLINE, notice, number=number)], now)
