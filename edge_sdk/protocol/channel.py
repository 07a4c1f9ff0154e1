"""A gateway's line to its coordinator: who that is, what it may be believed on, and downloads."""

from hashlib import sha256

from nacl.public import Box
from nacl.secret import SecretBox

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
from edge_sdk.protocol.member_state import MemberState, StateStore
from edge_sdk.protocol.messages import BlobRef, CatchUp, Need
from edge_sdk.trust.checkpoint import Checkpoint
from edge_sdk.trust.encoding import T, WireStruct, decode, encode
from edge_sdk.trust.identity import COORDINATOR, Certificate, Identity
from edge_sdk.trust.refusal import RefusedError, require


class Download:
    """A parcel on its way. It is `cleared` once its offer's checkpoint has been accepted."""

    def __init__(self, parcel: BlobRef) -> None:
        self.parcel, self.chunks, self.cleared = parcel, Chunks(parcel.size), False

    @property
    def ready(self) -> bool:
        return self.cleared and self.chunks.complete

    def open(self) -> bytes:
        ciphertext = self.chunks.join()
        require(sha256(ciphertext).digest() == self.parcel.sha256, "not the parcel announced")
        return decrypt(SecretBox(self.parcel.key), ciphertext)


class Channel:
    """The coordinator is whoever the authority certified for the highest epoch yet seen."""

    def __init__(self, identity: Identity, store: StateStore) -> None:
        self.identity, self.memory = identity, MemberState(identity, store)
        self._box: tuple[Certificate, Box] | None = None

    @property
    def coordinator(self) -> Certificate:
        """There is one as soon as any message has been authenticated."""
        assert self.memory.state.coordinator is not None
        return self.memory.state.coordinator

    @property
    def box(self) -> Box:
        if not self._box or self._box[0] is not self.coordinator:
            self._box = self.coordinator, box_between(self.identity, self.coordinator)
        return self._box[1]

    def authenticate(self, wire: bytes) -> Envelope:
        """A message from the coordinator to this gateway, or `RefusedError`."""
        message = Envelope.parse(wire)
        header, known = message.header, self.memory.state.coordinator
        ours = header.recipient in (self.identity.name, EVERYONE)
        require(ours, "a message for another party", "misaddressed")
        signer = header.certificate or known
        if signer is None:
            raise RefusedError("stranger", "a message from a coordinator not yet met")
        self.memory.trust.check(signer, "coordinator")
        message.verify(signer)
        require(header.epoch == signer.epoch, "a message from another epoch", "stale")
        if signer != known:
            require(not known or signer.epoch > known.epoch, "an earlier epoch", "stale")
            self.memory.follow(signer)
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
        self.memory.adopt(catch_up.revocations)
        self.memory.trust.check_not_revoked(self.coordinator)
        checkpoint = self.memory.witness(note, catch_up, self.coordinator)
        return checkpoint if self.memory.standing.revocations >= revocations else None

    def ask_for_rest(self, download: Download, number: int, *, chunks_follow: bool) -> list[bytes]:
        """After an offer, ask for whatever is neither here nor on its way."""
        missing = () if chunks_follow else download.chunks.missing()
        if download.cleared and not missing:
            return []
        need = Need(self.memory.standing, missing)
        return [self.write(Kind.NEED, need, number=number, group=download.parcel.sha256)]
