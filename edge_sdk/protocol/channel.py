"""A gateway's line to its coordinator: who that is, what it may be believed on, and downloads."""

from hashlib import sha256

from nacl.public import Box
from nacl.secret import SecretBox
from nacl.utils import random

from edge_sdk.protocol.backoff import Backoff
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
from edge_sdk.protocol.heartbeat import TICKET_BYTES, HeartbeatTimer
from edge_sdk.protocol.member_state import MemberState, StateStore
from edge_sdk.protocol.messages import BlobRef, CatchUp, IncidentReport, Need, Receipt
from edge_sdk.trust.encoding import T, WireStruct, decode, encode
from edge_sdk.trust.identity import COORDINATOR, Certificate, Identity
from edge_sdk.trust.merkle import Checkpoint
from edge_sdk.trust.refusal import RefusedError, require


class Download:
    """A blob on its way. It is `cleared` once its offer's checkpoint has been accepted."""

    def __init__(self, blob: BlobRef) -> None:
        self.blob, self.chunks, self.cleared = blob, Chunks(blob.size), False

    @property
    def ready(self) -> bool:
        return self.cleared and self.chunks.complete

    def open(self) -> bytes:
        ciphertext = self.chunks.join()
        require(sha256(ciphertext).digest() == self.blob.sha256, "not the blob announced")
        return decrypt(SecretBox(self.blob.key), ciphertext)


class Channel:
    """The coordinator is whoever the authority certified for the highest epoch yet seen."""

    def __init__(self, identity: Identity, store: StateStore) -> None:
        self.identity, self.state = identity, MemberState(identity, store)
        self._box: tuple[Certificate, Box] | None = None

    @property
    def coordinator(self) -> Certificate:
        """There is one as soon as any message has been authenticated."""
        assert self.state.stored.coordinator is not None
        return self.state.stored.coordinator

    @property
    def box(self) -> Box:
        if not self._box or self._box[0] is not self.coordinator:
            self._box = self.coordinator, box_between(self.identity, self.coordinator)
        return self._box[1]

    def authenticate(self, wire: bytes) -> Envelope:
        """A message from the coordinator to this gateway, or `RefusedError`."""
        message = Envelope.parse(wire)
        header, known = message.header, self.state.stored.coordinator
        ours = header.recipient in (self.identity.name, EVERYONE)
        require(ours, "a message for another party", "misaddressed")
        signer = header.certificate or known
        if signer is None:
            raise RefusedError("stranger", "a message from a coordinator not yet met")
        self.state.trust.check(signer, "coordinator")
        message.verify(signer)
        require(header.epoch == signer.epoch, "a message from another epoch", "stale")
        if signer != known:
            require(not known or signer.epoch > known.epoch, "an earlier epoch", "stale")
            self.state.follow(signer)
        return message

    def read(self, message: Envelope, shape: type[T]) -> T:
        return decode(decrypt(self.box, message.body), shape)

    def write(self, kind: Kind, body: WireStruct, *, number: int = 0, group: bytes = b"") -> bytes:
        header = Header(
            kind, self.coordinator.epoch, number, group, self.identity.name, COORDINATOR
        )
        return seal(self.identity, header, bytes(self.box.encrypt(encode(body))))

    def introduction(self, ticket: bytes) -> bytes:
        """A heartbeat with no body, which a coordinator of any epoch can read."""
        me = self.identity
        header = Header(Kind.HEARTBEAT, 0, 0, ticket, me.name, COORDINATOR, 0, 1, me.certificate)
        return seal(me, header)

    def clear(self, note: str, revocations: int, catch_up: CatchUp) -> Checkpoint | None:
        """The checkpoint, if the gateway now holds all that it needs to go on from there."""
        self.state.adopt(catch_up.revocations)
        self.state.trust.check_not_revoked(self.coordinator)
        checkpoint = self.state.witness(note, catch_up, self.coordinator)
        return checkpoint if self.state.sync_state.revocations >= revocations else None

    def ask_for_rest(self, download: Download, number: int, *, chunks_follow: bool) -> list[bytes]:
        """After an offer, ask for whatever is neither here nor on its way."""
        missing = () if chunks_follow else download.chunks.missing()
        if download.cleared and not missing:
            return []
        need = Need(self.state.sync_state, missing)
        return [self.write(Kind.NEED, need, number=number, group=download.blob.sha256)]


class Outbox:
    """Each side has the other's word that a message is fresh. A report bears the coordinator's
    current ticket, and a challenge that only its receipt repeats."""

    def __init__(self, channel: Channel, pulse: HeartbeatTimer) -> None:
        self._channel, self._pulse = channel, pulse
        self._report: IncidentReport | None = None
        self._challenge = self._sent_on = b""
        self._again = Backoff(0, first_s=0, longest_s=0)

    def put(self, report: IncidentReport) -> None:
        self._report, self._challenge, self._sent_on = report, random(TICKET_BYTES), b""

    def tick(self, now: float) -> list[bytes]:
        ticket = self._pulse.ticket
        if self._report is None or not self._pulse.holds_ticket:
            return []
        if ticket != self._sent_on:
            self._sent_on, self._again = ticket, Backoff(now, first_s=5, longest_s=600)
        elif not self._again.due(now):
            return []
        return [self._channel.write(Kind.REPORT, self._report, group=ticket + self._challenge)]

    def on_receipt(self, message: Envelope) -> Receipt:
        awaited = self._report and message.header.group == self._challenge
        require(awaited, "a receipt for no report", "stale")
        receipt = self._channel.read(message, Receipt)
        self._report = None
        return receipt
