"""The protocol state that a gateway keeps across restarts, and the checks that use it."""

import logging
from collections.abc import Iterable
from typing import Protocol

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from edge_sdk.errors import InputError, decode_versioned
from edge_sdk.protocol.messages import CatchUp, EntryOffer, SettingsEntry, SyncState, Terms, Welcome
from edge_sdk.protocol.partners import Partners
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId
from edge_sdk.trust.encoding import T, decode
from edge_sdk.trust.identity import Certificate, Identity, JoinConfirmation, Revocations, Trust
from edge_sdk.trust.merkle import (
    EMPTY_ROOT,
    Checkpoint,
    is_consistent,
    is_included,
    open_checkpoint,
)
from edge_sdk.trust.refusal import RefusedError, require

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
REWRITTEN = "the coordinator rewrote its ledger; this gateway stays out until a new epoch"
_EMPTY_LEDGER = Checkpoint(0, EMPTY_ROOT, "")


class StateStore(Protocol):
    """Keeps one small value: the protocol's state, or the fleet's settings."""

    def load(self) -> bytes | None:
        """The value last saved, or None if there never was one."""

    def save(self, value: bytes) -> None:
        """Replace the value atomically and durably, or raise. Nothing is acted on unsaved."""


class VolatileStore:
    """A `StateStore` in memory, for a gateway that need not survive a restart."""

    def __init__(self) -> None:
        self._value: bytes | None = None

    def load(self) -> bytes | None:
        return self._value

    def save(self, value: bytes) -> None:
        self._value = value


class StoredState(Struct, frozen=True):
    """The stored value, as JSON.

    Attributes:
        round: The last round of this epoch that the gateway has begun.
        release: The highest release that it has accepted.
        contradiction: A signed checkpoint that does not fit `checkpoint`. The two are the
            evidence that the ledger was rewritten.
        terms_at: The ledger index of `terms`; 0 with none, or with those of an earlier epoch.
        pinned: By an invite's fingerprint, the hash of the first keys seen to use it.
        partners: The gateways that it is summed with, itself included. No epoch resets them.
        partner_certificates: Theirs, as of the last vector that it sent.
        settings_at: The same for `settings`.
        earlier_settings: The hash of the settings that apply until `settings` have arrived.
    """

    version: int
    authority: bytes
    coordinator: Certificate | None = None
    round: int = 0
    release: ReleaseId = NO_RELEASE
    revocations: Revocations = Revocations()
    checkpoint: Checkpoint = _EMPTY_LEDGER
    contradiction: str = ""
    terms: Terms | None = None
    terms_at: int = 0
    pinned: dict[bytes, bytes] = {}
    confirmation: JoinConfirmation | None = None
    partners: Partners | None = None
    partner_certificates: tuple[Certificate, ...] = ()
    settings: SettingsEntry | None = None
    settings_at: int = 0
    earlier_settings: str = ""


def read_state(stored: bytes) -> StoredState:
    """Parse what a `StateStore` holds, or raise `InputError`."""
    try:
        what = "the gateway's fleet state"
        return decode_versioned(json.decode, stored, StoredState, what, FORMAT_VERSION)
    except (DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the gateway's fleet state is damaged: {error}") from error


def _proved(offer: EntryOffer, head: Checkpoint, held_at: int, shape: type[T], what: str) -> T:
    require(offer.index > held_at, f"{what} that are not new", "stale")
    logged = is_included(offer.entry, offer.index, head.size, head.root, offer.inclusion)
    require(logged, f"{what} that are not in the ledger")
    return decode(offer.entry, shape, as_json=True)


class MemberState:
    """A gateway's stored state. Each method saves its change before it returns.

    If the store fails, a method changes nothing, sets `problem` and raises `RefusedError`.
    """

    def __init__(self, identity: Identity, store: StateStore) -> None:
        self._store, self._name, self.problem = store, identity.name, ""
        self._certificate = identity.certificate
        stored = store.load()
        fresh = StoredState(FORMAT_VERSION, identity.authority)
        self.stored = fresh if stored is None else read_state(stored)
        if self.stored.authority != identity.authority:
            self.stored = fresh  # the gateway has moved to another fleet
        self.trust = Trust(identity.authority, identity.fleet)
        try:
            self._check_signatures(identity.authority)
        except RefusedError as error:
            raise InputError(f"the gateway's fleet state is damaged: {error}") from error

    def _check_signatures(self, authority: bytes) -> None:
        """Detect a damaged file, which would otherwise be reported as a rewritten ledger."""
        self.trust.adopt(self.stored.revocations)
        coordinator, held = self.stored.coordinator, self.stored.checkpoint
        if coordinator:
            require(coordinator.is_from(authority), "the coordinator's certificate has changed")
            intact = held == _EMPTY_LEDGER or held == open_checkpoint(held.note, coordinator)
            require(intact, "the checkpoint is not the one that was signed")

    @property
    def sync_state(self) -> SyncState:
        return SyncState(self.stored.revocations.number, self.stored.checkpoint.size)

    @property
    def released(self) -> tuple[str, ...]:
        """The partners that it may leave: those whose key is revoked, or all if its own was."""
        certificates = self.stored.partner_certificates
        revoked = tuple(each.name for each in certificates if self.trust.is_revoked(each))
        return tuple(each.name for each in certificates) if self._name in revoked else revoked

    def save(self, **changes: object) -> None:
        state = replace(self.stored, **changes)
        if state == self.stored:
            return
        try:
            self._store.save(json.encode(state))
        except Exception as error:
            self.problem = f"this gateway cannot save its fleet state: {error}"
            raise RefusedError("unsaved", self.problem) from error
        self.stored, self.problem = state, ""

    def follow(self, coordinator: Certificate) -> None:
        """Start a later epoch, whose round numbers and ledger begin afresh.

        The terms and settings stay in force until that ledger is heard. Settings that had ended
        with a revoked key do not come back.
        """
        before = self.stored.coordinator
        settings = None if before and self.trust.is_revoked(before) else self.stored.settings
        no_ledger = {"checkpoint": _EMPTY_LEDGER, "contradiction": "", "terms_at": 0}
        self.save(coordinator=coordinator, round=0, settings=settings, settings_at=0, **no_ledger)

    def end_inherited(self, welcome: Welcome) -> None:
        """Drop an earlier epoch's terms or settings, if this reply to a heartbeat offers none."""
        if not (self.stored.terms_at or welcome.terms):
            self.save(terms=None)
        if not (self.stored.settings_at or welcome.settings):
            self.save(settings=None)

    def adopt(self, revocations: Revocations | None) -> None:
        if revocations is not None and self.trust.is_newer(revocations):
            self.save(revocations=revocations)
            self.trust.adopt(revocations)

    def pin(self, peers: Iterable[Certificate]) -> None:
        """Remember which key used each invite, and refuse another, in this or any later epoch."""
        pinned = dict(self.stored.pinned)
        for peer in peers:
            if peer.invite:
                key = peer.keys_hash
                is_first = pinned.setdefault(peer.fingerprint, key) == key
                require(is_first, f"a second key has used the invite of {peer.name}", "invite")
        self.save(pinned=pinned)

    @property
    def confirmation(self) -> JoinConfirmation | None:
        """None if the stored one is for keys that this gateway no longer has."""
        held = self.stored.confirmation
        return held if held and held.certificate == self._certificate else None

    def confirm(self, confirmation: JoinConfirmation | None) -> None:
        if confirmation and confirmation.certificate == self._certificate:
            genuine = confirmation.is_from(self.stored.authority)
            require(genuine, "the confirmation is not from this fleet's authority", "signature")
            self.save(confirmation=confirmation)

    def accept(self, offer: EntryOffer, head: Checkpoint) -> None:
        """Store newer terms, given proof that the ledger at the checkpoint `head` holds them."""
        terms = _proved(offer, head, self.stored.terms_at, Terms, "terms")
        self.save(terms=terms, terms_at=offer.index)

    def accept_settings(self, offer: EntryOffer, head: Checkpoint, *, in_force: str) -> None:
        """The same for the fleet's settings. `in_force` is the hash of those that apply now."""
        entry = _proved(offer, head, self.stored.settings_at, SettingsEntry, "settings")
        # An earlier epoch's settings end here, since its key may have been stolen.
        earlier = in_force if self.stored.settings_at else ""
        self.save(settings=entry, settings_at=offer.index, earlier_settings=earlier)

    def witness(self, note: str, catch_up: CatchUp, coordinator: Certificate) -> Checkpoint | None:
        """Accept a checkpoint that shares its history with the one held, and keep the longer.

        Returns None if the proof starts from another size, which a lost message can cause.

        Raises:
            RefusedError: The histories differ. The gateway stays halted for this epoch.
        """
        require(not self.stored.contradiction, REWRITTEN)
        held = self.stored.checkpoint
        offered = held if note and note == held.note else open_checkpoint(note, coordinator)
        needs_proof = 0 < held.size != offered.size
        if needs_proof and catch_up.since != held.size:
            return None
        old, new = sorted((held, offered), key=lambda checkpoint: checkpoint.size)
        proof = catch_up.proof if needs_proof else ()
        if not is_consistent(old.size, old.root, new.size, new.root, proof):
            log.error("%s: %s", self._name, REWRITTEN)
            self.save(contradiction=note)
            raise RefusedError("forbidden", REWRITTEN)
        self.save(checkpoint=new)
        return offered
