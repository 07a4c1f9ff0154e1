"""The bodies of messages, and the constants that both sides of a round must share."""

from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta, Struct
from nacl.secret import SecretBox
from nacl.utils import random

from edge_sdk.protocol.envelope import Kind
from edge_sdk.protocol.partners import MAX_PARTNERS, Partners
from edge_sdk.text import MAX_TEXT
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId
from edge_sdk.trust.encoding import Digest, Key, Name, Number, WireStruct
from edge_sdk.trust.identity import Certificate, JoinConfirmation, Revocations

Stage = Literal["advertise", "share", "mask", "confirm", "unmask"]

STAGES: dict[Stage, tuple[Kind, Kind]] = {
    "advertise": (Kind.INVITATION, Kind.ADVERTISE_KEYS),
    "share": (Kind.ROSTER, Kind.SHARES),
    "mask": (Kind.SHARERS, Kind.MASKED),
    "confirm": (Kind.SURVIVORS, Kind.CONFIRMATION),
    "unmask": (Kind.CONFIRMATIONS, Kind.REVEAL),
}
"""In order: the coordinator's request at each stage, and the answer that it calls for."""

MIN_BATCH = 3
MAX_COHORT = 100
MAX_GROUP = 106  # the largest cohort, in whole batches. A roster must fit in one message.
LABELS = "labels"  # the kind of task whose sum changes when a member's labels do
MAX_BLOB_BYTES = 64_000_000
MAX_SETTINGS_BYTES = 1_000_000
SETTINGS_PART_BYTES = 16_000  # a slow link must carry one before the heartbeat is given up
SETTINGS_ID_DIGITS = 12  # of their hash, by which people and heartbeats name them
MAX_VECTOR_SIZE = 16_000_000
MAX_SHARED, MAX_ANSWERS = 64, 16  # in one message
MAX_INCIDENT_BYTES = 20_000
MAX_DEVICES, MAX_DEVICE_BYTES = 512, 20_000  # in one message; of one device
RHO_RANGE = (1.0, 1000.0)

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Version = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.+!_-]{0,40}\Z")]
Token = Annotated[bytes, Meta(min_length=16, max_length=16)]
Handle = Annotated[bytes, Meta(max_length=128)]
Cohort = Annotated[int, Meta(ge=2, le=MAX_COHORT)]
Proof = Annotated[tuple[Digest, ...], Meta(max_length=128)]
Index = Annotated[int, Meta(ge=0, lt=MAX_GROUP)]
"""A member's index in the roster, which is sorted by name."""


def threshold(members: int) -> int:
    """The Shamir threshold t. It exceeds two thirds, as an active adversary requires."""
    return 2 * members // 3 + 1


class BlobRef(WireStruct, frozen=True):
    """The key, hash and size of a large body that is encrypted once for many recipients."""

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
    """The consistency proof and revocation list that a gateway needs to accept a checkpoint.

    `proof` links the checkpoint with the ledger at size `since`, whichever is the longer.
    """

    since: Number
    proof: Proof
    revocations: Revocations | None = None


class RoundDescription(WireStruct, frozen=True):
    """What all gateways invited to a round must agree on. `blob` holds the task."""

    epoch: Number
    round: Number
    blob: BlobRef
    lifetime_s: Annotated[float, Meta(gt=0, le=1e7)]
    checkpoint: str
    revocations: Number


class Invitation(WireStruct, frozen=True):
    announcement: RoundDescription
    catch_up: CatchUp
    chunks_follow: bool


class ReleaseEntry(Struct, frozen=True, tag="release"):
    """The ledger's entry for a release. It is JSON, as all entries are."""

    epoch: int
    number: int
    sha256: str
    time: str = ""


class Terms(Struct, frozen=True, tag="terms"):
    """The ledger's entry for the fleet's decision policy, which a site's own settings override.

    Attributes:
        rho: The cost of a miss, in false alarms. Under 1 it could silence a site's own detector.
    """

    rho: Annotated[float, Meta(ge=RHO_RANGE[0], le=RHO_RANGE[1])]
    referrals_a_day: Number
    time: str = ""


class SettingsEntry(Struct, frozen=True, tag="settings"):
    """The ledger's entry for the settings of the whole fleet, which replace all earlier ones."""

    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(ge=1, le=2**53)]
    time: Text = ""
    by: Text = ""


class SettingsPart(WireStruct, frozen=True):
    offset: Number
    content: bytes


class EntryOffer(WireStruct, frozen=True):
    """A ledger entry, with the proof that the ledger holds it."""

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
    """Requests an offer again, with a proof from `sync_state` and with the `missing` chunks."""

    sync_state: SyncState
    missing: tuple[Number, ...]


class AdvertiseKeys(WireStruct, frozen=True):
    """Round 0 of Bonawitz et al.: `share_key` is c_u^PK, and `mask_key` is s_u^PK.

    `partners` and `released` tell the coordinator which rosters the gateway would accept.
    """

    share_key: Key
    mask_key: Key
    seed_hash: Digest
    announcement: Digest
    min_cohort: Cohort
    revocations: Number
    partners: Partners | None
    released: Annotated[tuple[Name, ...], Meta(max_length=MAX_PARTNERS)]


class Roster(WireStruct, frozen=True):
    """The set U1: each member's certificate and signed `AdvertiseKeys`, and its partners."""

    members: Annotated[tuple[tuple[Certificate, bytes], ...], Meta(max_length=MAX_GROUP)]
    partners: Annotated[tuple[Partners, ...], Meta(max_length=MAX_GROUP)]


class Shares(WireStruct, frozen=True):
    """Encrypted pairs of shares (e_uv), keyed by recipient from a gateway, by sender to one."""

    boxes: dict[Index, bytes]


class Survivors(WireStruct, frozen=True):
    """The set U3: the members whose masked vectors arrived, with those of all their partners."""

    indexes: frozenset[Index]


class Confirmations(WireStruct, frozen=True):
    """The members' signatures on the list of survivors, as the envelopes that they sent."""

    signed: Annotated[tuple[bytes, ...], Meta(max_length=MAX_GROUP)]


class Reveal(WireStruct, frozen=True):
    """One share per member of U2: of its self-mask seed if it survived, else of its mask key."""

    shares: dict[Index, bytes]


class Decline(WireStruct, frozen=True):
    reason: Text


class HeartbeatStatus(WireStruct, frozen=True):
    """What a gateway reports about itself. The coordinator reads it, unmasked.

    Attributes:
        inference_us: Microseconds per flow scored.
        incidents: Incidents since the gateway started.
        problem: What an operator should know; empty when all is well.
        flows: Flows scored since the gateway started.
        declines: Kinds of task, or `release`, that it is not to be sent, as on a metered link.
            With `trial` it is not to be a canary.
        ledger_conflict: It has seen two histories of the ledger, and waits for a new epoch.
        devices: How many it has seen in the last day.
        settings: The start of the hash of the fleet's settings that it has in force.
        settings_declined: The keys of those settings under which it declined anything.
        training_bytes: What its link budget can still spare for training, if it has one.
    """

    inference_us: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    incidents: Number = 0
    problem: Text = ""
    flows: Number = 0
    declines: Annotated[tuple[Text, ...], Meta(max_length=16)] = ()
    ledger_conflict: bool = False
    devices: Number = 0
    settings: Version = ""
    settings_declined: Annotated[tuple[Version, ...], Meta(max_length=16)] = ()
    training_bytes: Number | None = None


class Heartbeat(WireStruct, frozen=True):
    """A gateway's state. `rejected` is the last release that it refused, which is not resent.

    `terms_at` is the ledger index of the terms that it holds. `unconfirmed` means that it joined
    by invite and lacks its `JoinConfirmation`. `version` is that of its software.
    `settings_at` is the index of its `SettingsEntry`, or None if it takes no settings, and
    `settings_from` asks for the part of them that begins at that byte.
    """

    sync_state: SyncState
    ledger_root: Digest
    interval_s: Annotated[float, Meta(gt=0, le=86_400)]
    status: HeartbeatStatus
    release: ReleaseId = NO_RELEASE
    rejected: ReleaseId = NO_RELEASE
    revocations: Revocations | None = None
    terms_at: Number = 0
    unconfirmed: bool = False
    version: Version = ""
    min_cohort: Cohort = MIN_BATCH
    settings_at: Number | None = None
    settings_from: Number | None = None


class Welcome(WireStruct, frozen=True):
    """Acknowledges a heartbeat. Each `ticket` admits one heartbeat, so a replay is refused.

    With `answers_waiting`, the gateway should send a report to fetch analysts' answers.
    """

    ticket: Token
    heard: bool
    revocations: Number
    catch_up: CatchUp
    checkpoint: str = ""
    answers_waiting: bool = False
    terms: EntryOffer | None = None
    confirmation: JoinConfirmation | None = None
    settings: EntryOffer | None = None
    settings_part: SettingsPart | None = None


class SharedIncident(WireStruct, frozen=True):
    """An incident as JSON, with the details that its site's sharing level allows.

    Attributes:
        handle: Its id at the gateway, encrypted by the gateway for itself.
        destination: Its peers, in a form that is equal at every gateway and holds no address.
    """

    incident: Annotated[bytes, Meta(max_length=MAX_INCIDENT_BYTES)]
    handle: Handle
    destination: Text


InventoryVersion = Annotated[bytes, Meta(max_length=8)]
_DeviceEntry = tuple[
    Annotated[bytes, Meta(min_length=8, max_length=8)],
    Annotated[bytes, Meta(max_length=MAX_DEVICE_BYTES)],
]


class InventoryUpdate(WireStruct, frozen=True):
    """Turns the coordinator's copy of a site's inventory from version `base` into `version`.

    Attributes:
        base: Empty to replace the whole copy. If `version` is empty too, the copy is deleted.
        devices: Each changed device's key, and its entry as JSON. A removed one has no entry.
    """

    base: InventoryVersion
    version: InventoryVersion
    devices: Annotated[tuple[_DeviceEntry, ...], Meta(max_length=MAX_DEVICES)] = ()


class SiteOutcome(WireStruct, frozen=True):
    """The verdict of a site's own analyst on a shared incident, or empty if there is none now."""

    id: Annotated[str, Meta(max_length=12)]
    outcome: Literal["", "attack", "benign", "allow"]


class IncidentReport(WireStruct, frozen=True):
    """`acknowledged` holds the tokens of the answers dealt with since the previous report.

    Those that the gateway could not apply are in `refused` too.
    """

    incidents: Annotated[tuple[SharedIncident, ...], Meta(max_length=MAX_SHARED)] = ()
    acknowledged: Annotated[tuple[Token, ...], Meta(max_length=MAX_ANSWERS)] = ()
    inventory: InventoryUpdate | None = None
    outcomes: Annotated[tuple[SiteOutcome, ...], Meta(max_length=MAX_SHARED + MAX_ANSWERS)] = ()
    refused: Annotated[tuple[Token, ...], Meta(max_length=MAX_ANSWERS)] = ()


class CaseAnswer(WireStruct, frozen=True):
    """An analyst's answer, as JSON. With `undone`, it names only the analyst who withdrew it."""

    token: Token
    handle: Handle
    answer: bytes
    undone: bool = False


class Receipt(WireStruct, frozen=True):
    """Confirms that one report is stored, and carries the answers that wait for its gateway."""

    answers: Annotated[tuple[CaseAnswer, ...], Meta(max_length=MAX_ANSWERS)]
    inventory: InventoryVersion = b""  # after the report's update, if it had one
