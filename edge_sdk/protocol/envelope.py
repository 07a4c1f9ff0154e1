"""Signed envelopes for every message, and the chunks that carry a large body.

    protocol version (1 byte) | header length (2) | header | body | signature (64)

The signature covers the fleet's name and every byte before it. Every version of the protocol keeps
this layout and the header, so that two parties can tell each other which of them is out of date.
"""

from dataclasses import dataclass
from enum import IntEnum
from struct import Struct
from typing import Annotated, NamedTuple

from msgspec import Meta
from msgspec.structs import replace
from nacl.exceptions import CryptoError
from nacl.public import Box, PublicKey
from nacl.secret import SecretBox

from edge_sdk.trust.encoding import Name, Number, T, WireStruct, decode, encode
from edge_sdk.trust.identity import Certificate, Identity, is_signed
from edge_sdk.trust.refusal import RefusedError, require

VERSION = 2
CHUNK_BYTES = 60_000
MAX_MESSAGE_BYTES = 120_000
BOX_OVERHEAD = Box.NONCE_SIZE + SecretBox.MACBYTES
EVERYONE = ""
_PREFIX = Struct(">BH")


class Kind(IntEnum):
    # The five stages: the coordinator's request, then the gateway's answer.
    INVITATION = 1
    ADVERTISE_KEYS = 2
    ROSTER = 3
    SHARES = 4
    SHARERS = 5
    MASKED = 6
    SURVIVORS = 7
    CONFIRMATION = 8
    CONFIRMATIONS = 9
    REVEAL = 10
    DECLINE = 11  # instead of any answer
    # Models and bundles.
    RELEASE = 12
    BLOB = 13
    NEED = 14
    # Heartbeats.
    ROLL_CALL = 15
    HEARTBEAT = 16
    WELCOME = 17
    # Shared incidents, and analysts' answers.
    REPORT = 18
    RECEIPT = 19


class OtherVersionError(RefusedError):
    def __init__(self, version: int) -> None:
        super().__init__("version", f"protocol version {version}; this is {VERSION}")


def upgrade_advice(*, gateway: int, coordinator: int) -> str:
    """Which of two parties needs an upgrade, given their versions of the protocol."""
    older = "the gateway" if gateway < coordinator else "the coordinator"
    return (
        f"{older} needs an upgrade: the gateway speaks protocol {gateway}, and the coordinator"
        f" {coordinator}; until then the gateway detects with what it has"
    )


class Header(WireStruct, frozen=True):
    """Identifies a message's kind, round and parties.

    Attributes:
        number: The round, or for a release its number.
        group: From the roster on, the roster's hash. For a blob, the blob's hash. For a
            heartbeat and its answer, the heartbeat's ticket. For a report, the ticket and a
            challenge; for its receipt, that challenge.
        certificate: The sender's, where the recipient may not have it.
    """

    kind: Kind
    epoch: Number
    number: Number
    group: Annotated[bytes, Meta(max_length=32)]
    sender: Name
    recipient: Annotated[str, Meta(max_length=48)]
    part: Number = 0
    parts: Number = 1
    certificate: Certificate | None = None


@dataclass(frozen=True)
class Envelope:
    """A received message. Its contents are untrusted until `verify` returns."""

    header: Header
    body: bytes
    wire: bytes

    @property
    def version(self) -> int:
        return self.wire[0]

    @classmethod
    def parse(cls, wire: bytes, *, any_version: bool = False) -> "Envelope":
        size = len(wire)
        require(size <= MAX_MESSAGE_BYTES, f"a message of {size:,} bytes", "oversized")
        require(size >= _PREFIX.size + 64, f"a message of {size} bytes", "malformed")
        version, length = _PREFIX.unpack_from(wire)
        if version != VERSION and not any_version:
            raise OtherVersionError(version)
        start = _PREFIX.size + length
        require(start <= size - 64, "a header longer than its message", "malformed")
        return cls(decode(wire[_PREFIX.size : start], Header), wire[start:-64], wire)

    def verify(self, signer: Certificate) -> None:
        """Raise `RefusedError` unless the holder of this trusted certificate sent it."""
        signed, signature = self.wire[:-64], self.wire[-64:]
        genuine = self.header.sender == signer.name and is_signed(
            signer.sign_key, signature, "message", signer.fleet, signed
        )
        require(genuine, f"a message that {signer.name} did not sign", "signature")

    def read(self, box: Box, shape: type[T]) -> T:
        """Decrypt and validate its body, or raise `RefusedError`."""
        return decode(decrypt(box, self.body), shape)


class Outgoing(NamedTuple):
    """A message from the coordinator to one gateway, or to `EVERYONE`."""

    to: str
    wire: bytes


def seal(sender: Identity, header: Header, body: bytes = b"") -> bytes:
    encoded = encode(header)
    signed = _PREFIX.pack(VERSION, len(encoded)) + encoded + body
    return signed + sender.sign("message", signed)


def in_version(version: int, sender: Identity, wire: bytes) -> bytes:
    """The sender's own message, signed again as one of another version of the protocol."""
    signed = bytes([version]) + wire[1:-64]
    return signed + sender.sign("message", signed)


def seal_chunks(sender: Identity, header: Header, body: bytes) -> list[bytes]:
    """Cut a body into messages that can each be authenticated alone."""
    starts = range(0, len(body), CHUNK_BYTES)
    return [
        seal(sender, replace(header, part=part, parts=len(starts)), body[at : at + CHUNK_BYTES])
        for part, at in enumerate(starts)
    ]


class Chunks:
    """Collects the verified chunks of a body whose size is known, and never holds more."""

    def __init__(self, size: int) -> None:
        self._size, self._count = size, -(-size // CHUNK_BYTES)
        self._parts: dict[int, bytes] = {}

    def add(self, chunk: Envelope) -> None:
        part = chunk.header.part
        expected = min(CHUNK_BYTES, self._size - part * CHUNK_BYTES)
        fits = chunk.header.parts == self._count > part and len(chunk.body) == expected
        require(fits, f"a chunk that does not fit a body of {self._size:,} bytes", "oversized")
        require(part not in self._parts, "a repeated chunk", "stale")
        self._parts[part] = chunk.body

    @property
    def complete(self) -> bool:
        return len(self._parts) == self._count

    def missing(self) -> tuple[int, ...]:
        return tuple(part for part in range(self._count) if part not in self._parts)

    def join(self) -> bytes:
        return b"".join(self._parts[part] for part in range(self._count))


def box_between(identity: Identity, peer: Certificate) -> Box:
    return Box(identity.keys.boxing, PublicKey(peer.box_key))


def decrypt(box: Box | SecretBox, untrusted: bytes) -> bytes:
    try:
        return box.decrypt(untrusted)
    except CryptoError as error:
        raise RefusedError("malformed", "a body that cannot be decrypted") from error
