"""A gateway's state machine: messages and the time go in, messages and jobs come out."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256

from msgspec import DecodeError, json
from msgspec.structs import replace
from nacl.public import Box
from nacl.secret import SecretBox

from edge_sdk.errors import BundleError, InputError
from edge_sdk.protocol.checkpoint import Checkpoint
from edge_sdk.protocol.encoding import Record, decode, encode
from edge_sdk.protocol.envelope import (
    EVERYONE,
    Chunks,
    Envelope,
    Header,
    Kind,
    box_between,
    decrypt,
    seal,
)
from edge_sdk.protocol.identity import COORDINATOR, Certificate, Identity
from edge_sdk.protocol.masker import REQUESTS, Masker
from edge_sdk.protocol.memory import REWRITTEN, Memory, Store
from edge_sdk.protocol.merkle import is_included
from edge_sdk.protocol.messages import (
    MAX_GROUP,
    MAX_PARCEL_BYTES,
    Announcement,
    CatchUp,
    Decline,
    Heartbeat,
    Invitation,
    Need,
    Parcel,
    ReleaseEntry,
    ReleaseOffer,
    Status,
    Welcome,
    one_line,
)
from edge_sdk.protocol.pulse import Pulse
from edge_sdk.protocol.refusal import Reason, RefusedError, demand
from edge_sdk.protocol.release import NO_RELEASE, ReleaseId, open_release
from edge_sdk.protocol.ring import check_contribution
from edge_sdk.protocol.tasks import Contribution, Task

log = logging.getLogger(__name__)

_CROSSED_S = 0.1  # a repeat this soon after its answer has only crossed it on the way


@dataclass(frozen=True)
class Limits:
    """A gateway's own terms, which no coordinator can change.

    Attributes:
        min_cohort: The fewest gateways that it will be summed with, itself included.
        max_parcel_bytes: The largest task or bundle that it downloads.
        max_vector_size: The most numbers, update and counts together, in a task's answer.
        heartbeat_s: Seconds between its heartbeats.
    """

    min_cohort: int = 3
    max_parcel_bytes: int = MAX_PARCEL_BYTES
    max_vector_size: int = 16_000_000
    heartbeat_s: float = 60.0

    def __post_init__(self) -> None:
        if not 2 <= self.min_cohort <= MAX_GROUP:
            raise InputError(f"min_cohort must be 2 to {MAX_GROUP}, not {self.min_cohort}")
        if not 0 < self.heartbeat_s <= 86_400:
            raise InputError(f"heartbeat_s must be above 0 and up to a day, not {self.heartbeat_s}")


@dataclass(frozen=True)
class Work:
    """Compute a contribution, and pass the outcome to `Member.worked`."""

    announcement: Announcement
    task: Task


@dataclass(frozen=True)
class Install:
    """Start using this verified bundle, and pass the outcome to `Member.installed`."""

    release: ReleaseId
    bundle: bytes


Output = bytes | Work | Install


class _Download:
    """A parcel on its way. It is `cleared` once its offer's checkpoint has been accepted."""

    def __init__(self, parcel: Parcel) -> None:
        self.parcel, self.chunks, self.cleared = parcel, Chunks(parcel.size), False

    @property
    def ready(self) -> bool:
        return self.cleared and self.chunks.complete

    def open(self) -> bytes:
        ciphertext = self.chunks.join()
        demand(sha256(ciphertext).digest() == self.parcel.sha256, "not the parcel announced")
        return decrypt(SecretBox(self.parcel.key), ciphertext)


@dataclass
class _Round:
    announcement: Announcement
    ends_at: float
    download: _Download | None = None
    task: Task | None = None  # once downloaded, until the work on it begins
    masker: Masker | None = None
    request: bytes = b""  # the last one answered, from the roster on
    answer: list[bytes] = field(default_factory=list)
    answered_at: float = 0.0
    declined: bool = False


class Member:
    """One gateway's part in the fleet. It touches no socket, clock or disk.

    Send every `bytes` that a method returns to the coordinator. Carry out every `Work` and
    `Install`; at most one of each is outstanding. An error from the store passes through, and
    the message that met it has no effect.
    """

    def __init__(
        self, identity: Identity, store: Store, limits: Limits, release: ReleaseId = NO_RELEASE
    ) -> None:
        self._identity, self._limits = identity, limits
        self.memory = Memory(identity, store)
        self.release, self._rejected = release, NO_RELEASE
        self.status = Status()
        self.refused: Counter[Reason] = Counter()
        self.pulse = Pulse(limits.heartbeat_s)
        self._box_cache: tuple[Certificate, Box] | None = None
        self._round: _Round | None = None
        self._offer: tuple[ReleaseOffer, _Download] | None = None
        self._working = self._installing = False
        self._release_problem = ""

    @property
    def problem(self) -> str:
        """What keeps this gateway from following the fleet; empty if nothing does."""
        state, trust = self.memory.state, self.memory.trust
        if state.contradiction:
            return REWRITTEN
        if trust.is_revoked(self._identity.certificate):
            return "this gateway's key is revoked"
        if state.coordinator and trust.is_revoked(state.coordinator):
            return "the coordinator's key is revoked"
        return self._release_problem

    def connected(self, now: float) -> list[Output]:
        """The link has come up, and anything sent before may be lost."""
        self.pulse.restart(now)
        return [*self.tick(now), *(self._round.answer if self._round else ())]

    def tick(self, now: float) -> list[Output]:
        if self._round and now >= self._round.ends_at:
            self._round = None
        if not self.pulse.due(now):
            return []
        if not self.pulse.admitted:
            return [self._seal(Kind.HEARTBEAT, group=self.pulse.ticket)]
        state = self.memory.state
        problem = one_line("; ".join(filter(None, (self.problem, self.status.problem))))
        heartbeat = Heartbeat(
            self.memory.standing,
            state.checkpoint.root,
            self._limits.heartbeat_s,
            replace(self.status, problem=problem),
            self.release,
            self._rejected,
            state.revocations if state.revocations.number > self.pulse.revocations else None,
        )
        return [self._seal(Kind.HEARTBEAT, group=self.pulse.ticket, body=heartbeat)]

    def receive(self, wire: bytes, now: float) -> list[Output]:
        """Take any bytes at all. What is refused is counted in `refused`."""
        try:
            return self._dispatch(self._authenticate(wire), now)
        except RefusedError as error:
            self._count(error)
            return []

    def worked(self, work: Work, outcome: Contribution | str, now: float) -> list[Output]:
        """Advertise a contribution, or decline for the reason given in its place."""
        self._working, current = False, self._round
        if not current or current.announcement is not work.announcement:
            return self._next_jobs(now)
        if isinstance(outcome, str):
            return self._decline(current, outcome, now)
        try:
            check_contribution(work.task, outcome)
        except InputError as error:
            log.warning("%s leaves a round: %s", self._identity.name, error)
            return self._decline(current, str(error), now)
        current.masker = Masker(
            self._identity,
            self.memory.trust,
            self._box,
            work.announcement,
            work.task,
            outcome,
            min_cohort=self._limits.min_cohort,
        )
        return self._answer(current, [current.masker.advert], now)

    def installed(
        self, job: Install, now: float, *, problem: str = "", retry: bool = False
    ) -> list[Output]:
        """With a `problem` the release was not installed; only with `retry` is it sent again."""
        self._installing = False
        if problem:
            self._reject(job.release, problem, now, retry=retry)
        else:
            self.release, self._release_problem = job.release, ""
            self.pulse.hurry(now)
        return self.tick(now)

    def _authenticate(self, wire: bytes) -> Envelope:
        message = Envelope.parse(wire)
        header, known = message.header, self.memory.state.coordinator
        demand(header.recipient in (self._identity.name, EVERYONE), "not for us", "misaddressed")
        signer = header.certificate or known
        if signer is None:
            raise RefusedError("stranger", "a message from a coordinator not yet met")
        self.memory.trust.check(signer, "coordinator")
        message.verify(signer)
        demand(header.epoch == signer.epoch, "a message from another epoch", "stale")
        if signer != known:
            demand(not known or signer.epoch > known.epoch, "an earlier epoch", "stale")
            self.memory.follow(signer)
            self._round = self._offer = None
        return message

    def _dispatch(self, message: Envelope, now: float) -> list[Output]:
        kind = message.header.kind
        if kind is Kind.ROLL_CALL:
            self.pulse.restart(now)
            return self.tick(now)
        if kind is Kind.WELCOME:
            return self._on_welcome(message, now)
        if kind is Kind.INVITATION:
            return self._on_invitation(message, now)
        if kind is Kind.RELEASE:
            return self._on_release(message, now)
        if kind is Kind.PARCEL:
            return self._on_chunk(message, now)
        demand(kind in REQUESTS, f"a coordinator cannot send {kind.name}")
        return self._on_request(message, now)

    def _on_welcome(self, message: Envelope, now: float) -> list[Output]:
        demand(self.pulse.awaits(message.header.group), "an answer to no heartbeat", "stale")
        welcome = decode(decrypt(self._box, message.body), Welcome)
        self.pulse.welcomed(welcome, now)
        self.memory.adopt(welcome.catch_up.revocations)
        if welcome.checkpoint and not self.memory.state.contradiction:
            self._clear(welcome.checkpoint, welcome.revocations, welcome.catch_up, now)
        return self.tick(now)

    def _on_invitation(self, message: Envelope, now: float) -> list[Output]:
        header, current = message.header, self._round
        invitation = decode(decrypt(self._box, message.body), Invitation)
        announcement = invitation.announcement
        same = (announcement.epoch, announcement.round) == (header.epoch, header.number)
        demand(same, "an announcement of another round")
        if header.number > self.memory.state.round:
            self.memory.save(round=header.number)
            current = self._round = _Round(announcement, now + announcement.lifetime_s)
            if announcement.parcel.size > self._limits.max_parcel_bytes:
                self.refused["oversized"] += 1
                return self._decline(current, "the task is larger than this gateway takes", now)
            current.download = _Download(announcement.parcel)
        elif not current or current.announcement.round != header.number:
            return self._missed(header)
        demand(announcement == current.announcement, "two announcements of one round")
        if not (download := current.download):
            demand(not current.request, "an invitation after the roster", "stale")
            return self._repeat(current, now)
        try:
            download.cleared = download.cleared or bool(
                self._clear(
                    announcement.checkpoint, announcement.revocations, invitation.catch_up, now
                )
            )
        except RefusedError as error:
            return self._leave(current, error, now)
        return self._pursue(download, header, invitation.chunks_follow, now)

    def _on_release(self, message: Envelope, now: float) -> list[Output]:
        offer = decode(decrypt(self._box, message.body), ReleaseOffer)
        release = offer.release
        is_new = self.release < release >= self.memory.state.release and release != self._rejected
        is_latest = not self._offer or release >= self._offer[0].release
        demand(is_new and is_latest, f"release {release[1]} is not new to this gateway", "stale")
        if self._installing:
            return []
        if offer.parcel.size > self._limits.max_parcel_bytes:
            self._reject(release, "it is larger than this gateway takes", now)
            raise RefusedError("oversized", f"a bundle of {offer.parcel.size:,} bytes")
        if not self._offer or self._offer[0].parcel != offer.parcel:
            self._offer = offer, _Download(offer.parcel)
        download = self._offer[1]
        if checkpoint := self._clear(offer.checkpoint, offer.revocations, offer.catch_up, now):
            logged = is_included(
                offer.entry, offer.index, checkpoint.size, checkpoint.root, offer.inclusion
            )
            demand(logged, f"release {release[1]} is not in the ledger")
            self._offer, download.cleared = (offer, download), True
        return self._pursue(download, message.header, offer.chunks_follow, now)

    def _on_chunk(self, message: Envelope, now: float) -> list[Output]:
        for download in (self._round and self._round.download, self._offer and self._offer[1]):
            if download and download.parcel.sha256 == message.header.group:
                download.chunks.add(message)
                return self._next_jobs(now)
        raise RefusedError("stale", "a chunk that nothing awaits")

    def _on_request(self, request: Envelope, now: float) -> list[Output]:
        current = self._round
        if not current or current.announcement.round != request.header.number:
            return self._missed(request.header)
        if current.declined or request.wire == current.request:
            return self._repeat(current, now)
        if not current.masker or request.header.kind is not current.masker.expects:
            raise RefusedError("stale", "a request for a stage that is not the next")
        if self.memory.state.contradiction:
            return self._decline(current, REWRITTEN, now)
        current.request = request.wire
        try:
            return self._answer(current, current.masker.answer(request), now)
        except RefusedError as error:
            return self._leave(current, error, now)

    def _clear(
        self, note: str, revocations: int, catch_up: CatchUp, now: float
    ) -> Checkpoint | None:
        """The checkpoint, if this gateway now holds all that it needs to go on from there."""
        self.memory.adopt(catch_up.revocations)
        self.memory.trust.check_not_revoked(self._coordinator)
        halted = bool(self.memory.state.contradiction)
        try:
            checkpoint = self.memory.witness(note, catch_up, self._coordinator)
        finally:
            if self.memory.state.contradiction and not halted:
                log.error("%s: %s", self._identity.name, REWRITTEN)
                self.pulse.hurry(now)
        return checkpoint if self.memory.standing.revocations >= revocations else None

    def _pursue(
        self, download: _Download, offer: Header, chunks_follow: bool, now: float
    ) -> list[Output]:
        missing = () if chunks_follow else download.chunks.missing()
        if download.cleared and not missing:
            return self._next_jobs(now)
        need = Need(self.memory.standing, missing)
        return [self._seal(Kind.NEED, offer.number, download.parcel.sha256, need)]

    def _next_jobs(self, now: float) -> list[Output]:
        jobs: list[Output] = []
        if self._offer and self._offer[1].ready and not self._installing:
            (offer, download), self._offer = self._offer, None
            try:
                jobs.append(self._accept_release(offer, download.open()))
            except (RefusedError, BundleError) as error:
                self.refused[getattr(error, "reason", "signature")] += 1
                self._reject(offer.release, str(error), now)
        current = self._round
        if current and current.download and current.download.ready:
            download, current.download = current.download, None
            try:
                task = decode(download.open(), Task)
                small = task.update_size + task.counts_size <= self._limits.max_vector_size
                demand(small, "the task's vector is longer than this gateway takes", "oversized")
            except RefusedError as error:
                return jobs + self._leave(current, error, now)
            current.task = task
        if current and current.task and not self._working:
            jobs.append(Work(current.announcement, current.task))
            self._working, current.task = True, None
        return jobs

    def _accept_release(self, offer: ReleaseOffer, bundle: bytes) -> Install:
        demand(not self.memory.state.contradiction, REWRITTEN)
        release = open_release(bundle, self._identity.authority)
        self.memory.trust.check(release.signer, "coordinator")
        try:
            entry = json.decode(offer.entry, type=ReleaseEntry)
        except (DecodeError, UnicodeDecodeError) as error:
            raise RefusedError("malformed", "its ledger entry is not a release") from error
        logged = (entry.epoch, entry.number), entry.sha256
        demand(
            logged == (release.id, sha256(bundle).hexdigest()), "the ledger names another bundle"
        )
        demand(release.id == offer.release, "it is not the release that was offered")
        self.memory.save(release=release.id)
        self._installing = True
        return Install(release.id, bundle)

    def _reject(self, release: ReleaseId, why: str, now: float, *, retry: bool = False) -> None:
        self._release_problem = f"release {release[1]} is not installed: {why}"
        log.warning("%s: %s", self._identity.name, self._release_problem)
        if not retry:
            self._rejected = release
            self.pulse.hurry(now)

    def _missed(self, header: Header) -> list[Output]:
        demand(header.number == self.memory.state.round, "a message of another round", "stale")
        self.refused["stale"] += 1
        return [self._seal(Kind.DECLINE, header.number, body=Decline("it restarted in mid-round"))]

    def _leave(self, current: _Round, error: RefusedError, now: float) -> list[Output]:
        self._count(error)
        return self._decline(current, str(error), now)

    def _decline(self, current: _Round, reason: str, now: float) -> list[Output]:
        current.declined, current.download, current.task, current.masker = True, None, None, None
        body = Decline(one_line(reason))
        notice = self._seal(Kind.DECLINE, current.announcement.round, body=body)
        return self._answer(current, [notice], now)

    def _answer(self, current: _Round, answer: list[bytes], now: float) -> list[Output]:
        current.answer, current.answered_at = answer, now
        return [*answer]

    def _repeat(self, current: _Round, now: float) -> list[Output]:
        if now < current.answered_at + _CROSSED_S:
            return []
        return self._answer(current, current.answer, now)

    def _count(self, error: RefusedError) -> None:
        first = not self.refused[error.reason] and error.reason != "stale"
        self.refused[error.reason] += 1
        level = logging.WARNING if first else logging.DEBUG
        log.log(level, "%s refused a message: %s", self._identity.name, one_line(str(error)))

    @property
    def _coordinator(self) -> Certificate:
        assert self.memory.state.coordinator is not None
        return self.memory.state.coordinator

    @property
    def _box(self) -> Box:
        if not self._box_cache or self._box_cache[0] is not self._coordinator:
            self._box_cache = self._coordinator, box_between(self._identity, self._coordinator)
        return self._box_cache[1]

    def _seal(
        self, kind: Kind, number: int = 0, group: bytes = b"", body: Record | None = None
    ) -> bytes:
        """A message with no body introduces the gateway to a coordinator of any epoch."""
        me = self._identity
        if body is None:
            return seal(me, Header(kind, 0, 0, group, me.name, COORDINATOR, 0, 1, me.certificate))
        header = Header(kind, self._coordinator.epoch, number, group, me.name, COORDINATOR)
        return seal(me, header, bytes(self._box.encrypt(encode(body))))
