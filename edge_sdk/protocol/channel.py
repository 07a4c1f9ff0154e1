"""A gateway's authenticated channel to its coordinator, and the downloads over it."""

from contextlib import suppress
from hashlib import sha256

from nacl.public import Box
from nacl.secret import SecretBox

from edge_sdk.protocol.envelope import (
    EVERYONE,
    Chunks,
    Envelope,
    Header,
    Kind,
    OtherVersionError,
    box_between,
    decrypt,
    seal,
)
from edge_sdk.protocol.member_state import MemberState, StateStore
from edge_sdk.protocol.messages import BlobRef, CatchUp, Need
from edge_sdk.trust.encoding import WireStruct, encode
from edge_sdk.trust.identity import COORDINATOR, Certificate, Identity
from edge_sdk.trust.merkle import Checkpoint
from edge_sdk.trust.refusal import RefusedError, require


class Download:
    """A blob being received. `authorised` is set once its offer's checkpoint is accepted."""

    def __init__(self, blob: BlobRef) -> None:
        self.blob, self.chunks, self.authorised = blob, Chunks(blob.size), False

    @property
    def ready(self) -> bool:
        return self.authorised and self.chunks.complete

    def open(self) -> bytes:
        ciphertext = self.chunks.join()
        require(sha256(ciphertext).digest() == self.blob.sha256, "a blob with the wrong hash")
        return decrypt(SecretBox(self.blob.key), ciphertext)


class Channel:
    """Signs, encrypts and checks the messages between one gateway and its coordinator.

    The coordinator is the party that the authority certified for the highest epoch yet seen.

    Attributes:
        other_version: The protocol version of the coordinator's last message, if it is not ours.
    """

    def __init__(self, identity: Identity, store: StateStore) -> None:
        self.identity, self.state = identity, MemberState(identity, store)
        self.other_version: int | None = None

    @property
    def coordinator(self) -> Certificate:
        """The coordinator's certificate, which is known once any message is authenticated."""
        assert self.state.stored.coordinator is not None
        return self.state.stored.coordinator

    @property
    def box(self) -> Box:
        return box_between(self.identity, self.coordinator)

    def authenticate(self, wire: bytes) -> Envelope:
        """Parse a message from the coordinator to this gateway, or raise `RefusedError`."""
        try:
            message = Envelope.parse(wire)
        except OtherVersionError:
            with suppress(RefusedError):
                other = Envelope.parse(wire, any_version=True)
                self._verify(other)
                self.other_version = other.version
            raise
        signer = self._verify(message)
        if signer != self.state.stored.coordinator:
            self.state.follow(signer)
        self.other_version = None
        return message

    def _verify(self, message: Envelope) -> Certificate:
        header, known = message.header, self.state.stored.coordinator
        ours = header.recipient in (self.identity.name, EVERYONE)
        require(ours, "a message for another party", "misaddressed")
        signer = header.certificate or known
        if signer is None:
            raise RefusedError("stranger", "a message from an unknown coordinator")
        self.state.trust.check(signer, "coordinator")
        message.verify(signer)
        require(header.epoch == signer.epoch, "a message from another epoch", "stale")
        if signer != known:
            require(not known or signer.epoch > known.epoch, "an earlier epoch", "stale")
        return signer

    def write(self, kind: Kind, body: WireStruct, *, number: int = 0, group: bytes = b"") -> bytes:
        header = Header(
            kind, self.coordinator.epoch, number, group, self.identity.name, COORDINATOR
        )
        return seal(self.identity, header, bytes(self.box.encrypt(encode(body))))

    def introduction(self, ticket: bytes) -> bytes:
        """Make a heartbeat with no body, which a coordinator of any epoch can read."""
        own = self.identity
        header = Header(Kind.HEARTBEAT, 0, 0, ticket, own.name, COORDINATOR, 0, 1, own.certificate)
        return seal(own, header)

    def catch_up(self, note: str, revocations: int, catch_up: CatchUp) -> Checkpoint | None:
        """Apply `catch_up`. Returns the checkpoint, or None if a proof or a list is missing."""
        self.state.adopt(catch_up.revocations)
        self.state.trust.check_not_revoked(self.coordinator)
        checkpoint = self.state.witness(note, catch_up, self.coordinator)
        return checkpoint if self.state.sync_state.revocations >= revocations else None

    def ask_missing(self, download: Download, number: int, *, chunks_follow: bool) -> list[bytes]:
        """Request the chunks or the proof that an offer left missing."""
        missing = () if chunks_follow else download.chunks.missing()
        if download.authorised and not missing:
            return []
        need = Need(self.state.sync_state, missing)
        return [self.write(Kind.NEED, need, number=number, group=download.blob.sha256)]
