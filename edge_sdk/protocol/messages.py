"""The bodies of messages, and the rules of a round that both sides must share."""

from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta, Struct
from nacl.secret import SecretBox
from nacl.utils import random

from edge_sdk.protocol.envelope import Kind
from edge_sdk.text import MAX_TEXT
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId
from edge_sdk.trust.encoding import Digest, Key, Number, WireStruct
from edge_sdk.trust.identity import Certificate, Revocations

Stage = Literal["advertise", "share", "mask", "confirm", "unmask"]

STAGES: dict[Stage, tuple[Kind, Kind]] = {
    "advertise": (Kind.INVITATION, Kind.ADVERTISE_KEYS),
    "share": (Kind.ROSTER, Kind.SHARES),
    "mask": (Kind.SHARERS, Kind.MASKED),
    "confirm": (Kind.SURVIVORS, Kind.CONFIRMATION),
    "unmask": (Kind.CONFIRMATIONS, Kind.REVEAL),
}
"""In order: the coordinator's request at each stage, and the answer that it calls for."""

MAX_GROUP = 100  # a roster must fit in one message
MAX_BLOB_BYTES = 64_000_000
MAX_VECTOR_SIZE = 16_000_000
MAX_SHARED, MAX_ANSWERS = 64, 16  # in one message
MAX_INCIDENT_BYTES = 20_000
RHO_RANGE = (1.0, 1000.0)

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Token = Annotated[bytes, Meta(min_length=16, max_length=16)]
Handle = Annotated[bytes, Meta(max_length=128)]
Proof = Annotated[tuple[Digest, ...], Meta(max_length=128)]
Index = Annotated[int, Meta(ge=0, lt=MAX_GROUP)]
"""A member's place in the roster, which is sorted by name."""


def threshold(members: int) -> int:
    """How many shares rebuild a secret. Above two thirds, as an active adversary requires."""
    return 2 * members // 3 + 1


class BlobRef(WireStruct, frozen=True):
    """Names a large body that was encrypted once for many, and opens it."""

    key: Key
    sha256: Digest
    size: Annotated[int, Meta(ge=1, le=2**53)]


def encrypt_blob(content: bytes) -> tuple[BlobRef, bytes]:
    key = random(SecretBox.KEY_SIZE)
    ciphertext = bytes(SecretBox(key).encrypt(content))
    return BlobRef(key, sha256(ciphertext).digest(), len(ciphertext)), ciphertext


class SyncState(WireStruct, frozen=True):
    """How far a gateway has followed the revocation list and the ledger."""

    revocations: Number = 0
    ledger_size: Number = 0


class CatchUp(WireStruct, frozen=True):
    """What a gateway lacks before it can accept a checkpoint.

    `proof` links the checkpoint with the ledger at size `since`, whichever is the longer.
    """

    since: Number
    proof: Proof
    revocations: Revocations | None = None


class Announcement(WireStruct, frozen=True):
    """What all invited to a round must agree on. The blob's key and hash fix the task."""

    epoch: Number
    round: Number
    blob: BlobRef
    lifetime_s: Annotated[float, Meta(gt=0, le=1e7)]
    checkpoint: str
    revocations: Number


class Invitation(WireStruct, frozen=True):
    announcement: Announcement
    catch_up: CatchUp
    chunks_follow: bool


class ReleaseEntry(Struct, frozen=True, tag="release"):
    """The ledger's entry for a release. It is JSON, as all entries are."""

    epoch: int
    number: int
    sha256: str
    time: str = ""


class Terms(Struct, frozen=True, tag="terms"):
    """The ledger's entry for how gateways decide, where a site has not said so itself.

    Attributes:
        rho: The cost of a miss, in false alarms. Under 1 it could silence a site's own detector.
    """

    rho: Annotated[float, Meta(ge=RHO_RANGE[0], le=RHO_RANGE[1])]
    referrals_a_day: Number
    time: str = ""


class TermsOffer(WireStruct, frozen=True):
    entry: bytes
    index: Number
    inclusion: Proof


class ReleaseOffer(WireStruct, frozen=True):
    release: ReleaseId
    blob: BlobRef
    entry: bytes
    index: Number
    inclusion: Proof
    checkpoint: str
    revocations: Number
    catch_up: CatchUp
    chunks_follow: bool


class Need(WireStruct, frozen=True):
    """Asks for an offer again: with a proof from this sync_state, and with these chunks."""

    sync_state: SyncState
    missing: tuple[Number, ...]


class AdvertiseKeys(WireStruct, frozen=True):
    share_key: Key
    mask_key: Key
    seed_hash: Digest
    announcement: Digest
    min_cohort: Annotated[int, Meta(ge=2, le=MAX_GROUP)]
    revocations: Number


class Roster(WireStruct, frozen=True):
    """Each member's certificate, and its advert as it signed it."""

    members: Annotated[tuple[tuple[Certificate, bytes], ...], Meta(max_length=MAX_GROUP)]


class Shares(WireStruct, frozen=True):
    """Boxed pairs of shares: by recipient on the way up, by sender on the way down."""

    boxes: dict[Index, bytes]


class Survivors(WireStruct, frozen=True):
    seats: frozenset[Index]


class Confirmations(WireStruct, frozen=True):
    """Confirmations as their members signed them."""

    signed: Annotated[tuple[bytes, ...], Meta(max_length=MAX_GROUP)]


class Reveal(WireStruct, frozen=True):
    """One share for each sharer: of its seed if it survived, else of its mask key."""

    shares: dict[Index, bytes]


class Decline(WireStruct, frozen=True):
    reason: Text


class HeartbeatStatus(WireStruct, frozen=True):
    """What a gateway tells the coordinator about itself, in the clear between the two.

    Attributes:
        inference_us: Microseconds to score a flow.
        incidents: Incidents since the gateway started.
        problem: What an operator should know; empty when all is well.
        flows: Flows scored since the gateway started.
        declines: Kinds of task, or `release`, that it is not to be sent, as on a metered link.
            With `trial` it is not to be a canary.
        labels: Drawn at random whenever its labelled rows change. 0 says nothing.
    """

    inference_us: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    incidents: Number = 0
    problem: Text = ""
    flows: Number = 0
    declines: Annotated[tuple[Text, ...], Meta(max_length=16)] = ()
    labels: Number = 0


class Heartbeat(WireStruct, frozen=True):
    """`rejected` is the last release that the gateway will not take, so none is sent again.

    `terms_at` is the place in the ledger of the terms that it holds.
    """

    sync_state: SyncState
    ledger_root: Digest
    interval_s: Annotated[float, Meta(gt=0, le=86_400)]
    status: HeartbeatStatus
    release: ReleaseId = NO_RELEASE
    rejected: ReleaseId = NO_RELEASE
    revocations: Revocations | None = None
    terms_at: Number = 0


class Welcome(WireStruct, frozen=True):
    """Answers a heartbeat. Each `ticket` admits one heartbeat, so a replayed one is not heard.

    With `verdicts`, analysts' answers wait for the gateway, which fetches them with a report.
    """

    ticket: Token
    heard: bool
    revocations: Number
    catch_up: CatchUp
    checkpoint: str = ""
    answers_waiting: bool = False
    terms: TermsOffer | None = None


class SharedIncident(WireStruct, frozen=True):
    """An incident, as JSON, with as much in it as its site shares.

    Attributes:
        handle: Its id at the gateway, encrypted by the gateway for itself.
        destination: Its peers, in words that are the same at every gateway and name no address.
    """

    incident: Annotated[bytes, Meta(max_length=MAX_INCIDENT_BYTES)]
    handle: Handle
    destination: Text


class IncidentReport(WireStruct, frozen=True):
    """`settled` are the tokens of the verdicts that the gateway has stored since its last."""

    incidents: Annotated[tuple[SharedIncident, ...], Meta(max_length=MAX_SHARED)] = ()
    acknowledged: Annotated[tuple[Token, ...], Meta(max_length=MAX_ANSWERS)] = ()


class CaseAnswer(WireStruct, frozen=True):
    """An analyst's answer, as JSON. If it is `undone`, it says only by whom."""

    token: Token
    handle: Handle
    answer: bytes
    undone: bool = False


class Receipt(WireStruct, frozen=True):
    """A report is stored. This answers only that report, so a replayed one is not heard."""

    answers: Annotated[tuple[CaseAnswer, ...], Meta(max_length=MAX_ANSWERS)]
