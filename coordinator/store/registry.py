"""The fleet's gateways, revocations, terms and published releases, as the ledger records them."""

import threading
import time
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from coordinator.store.ledger import Enrolment, Ledger, PartnersEntry, Revocation, RoundEntry
from coordinator.training.round_result import RoundResult
from edge_sdk.errors import BundleError
from edge_sdk.protocol.messages import (
    MAX_BLOB_BYTES,
    SETTINGS_PART_BYTES,
    EntryOffer,
    ReleaseEntry,
    SettingsEntry,
    SettingsPart,
    Terms,
)
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.tasks import Task
from edge_sdk.text import one_line
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId, open_release
from edge_sdk.trust.encoding import digest
from edge_sdk.trust.identity import Certificate, Identity, JoinConfirmation, Revocations, Trust
from edge_sdk.trust.refusal import require

_WHOLE_FLEET = ""


class Published(NamedTuple):
    """A bundle or the fleet's settings, and the entry at `position` that records them."""

    content: bytes
    entry: bytes
    position: int


class Registry:
    """A view of the ledger, in memory. Each change is committed there before it takes effect.

    Any thread may read it, and none waits for a commit to do so. `revoke` and `publish` belong to
    the thread of the `FleetServer`, whose deliveries must change with them.

    Attributes:
        gateways: The latest certificate of every gateway ever enrolled, revoked or not. Like
            `partners`, it is replaced whole, so that other threads can iterate over it.
        partners: The partners that each gateway was last given.
        last_release: The highest release that was ever published; (0, 0) before the first.
        settings: The settings of the whole fleet, if any were published.
        last_enrolment: That entry of the ledger, and its position.
    """

    def __init__(self, ledger: Ledger, identity: Identity) -> None:
        self.ledger, self.identity = ledger, identity
        self.trust = Trust(identity.authority, identity.fleet)
        self.gateways: dict[str, Certificate] = {}
        self.partners: dict[str, Partners] = {}
        self.confirmations: dict[str, JoinConfirmation] = {}
        self.last_release, self.last_enrolment = NO_RELEASE, (b"", 0)
        self.settings: Published | None = None
        self._terms: Published | None = None
        self._release_entries: dict[str, tuple[bytes, int]] = {}  # by the bundle's hash
        self._targets: dict[str, ReleaseId] = {}
        self._published: dict[ReleaseId, Published] = {}
        self._entries_read, self._changing = 0, threading.RLock()
        self._read_ledger()
        for entry, _ in ledger.entries("partners", 0):
            self._note_partners(json.decode(entry, type=PartnersEntry).partners)

    def is_new(self, certificate: Certificate) -> bool:
        """Whether it has yet to be enrolled. A name changes its key only for a later one.

        Raises:
            RefusedError: It is not a gateway of this fleet, or is revoked, or its invite has
                expired or was used by another key.
        """
        known = self.gateways.get(certificate.name)
        if certificate.invite and certificate != known:
            self._check_first_use(certificate, known)
        if is_new := not known or certificate.epoch > known.epoch:
            self.trust.check(certificate, "gateway")
        return is_new

    def enrol(self, certificates: Iterable[Certificate]) -> None:
        """Admit those that are new, at most one for each name, or raise as `is_new` does."""
        with self._changing:  # or a revocation could enter the ledger after the check
            if new := {it.name: it for it in certificates if self.is_new(it)}:
                self._record(*map(Enrolment, new.values()))

    def confirm(self, confirmations: Iterable[JoinConfirmation]) -> None:
        """Hold these for their gateways. They pin a key even where a restored ledger lacks it."""
        new = [it for it in confirmations if it != self.confirmations.get(it.certificate.name)]
        genuine = all(it.is_from(self.identity.authority) for it in new)
        require(genuine, "a confirmation is not from this fleet's authority", "signature")
        self.confirmations |= {it.certificate.name: it for it in new}

    def revoke(self, revocations: Revocations) -> bool:
        """Adopt a list if it is later than the one held, and return whether it was."""
        if is_newer := self.trust.is_newer(revocations):
            self._record(Revocation(revocations))
        return is_newer

    def set_terms(self, terms: Terms) -> None:
        """Record how gateways are to decide, unless that is in force already."""
        if not self._terms or replace(json.decode(self._terms.entry, type=Terms), time="") != terms:
            self._record(terms)

    def set_settings(self, content: bytes, by: str = "") -> None:
        """Record the fleet's settings, unless they are in force already."""
        entry = SettingsEntry(sha256(content).hexdigest(), len(content), by=one_line(by))
        with self._changing:
            if self.settings and self.settings.content == content:
                return
            with self.ledger.transaction(entry) as database:
                database.execute("DELETE FROM fleet_settings")
                database.execute("INSERT INTO fleet_settings VALUES (?)", (content,))
            self._read_ledger()

    def terms_after(self, position: int, size: int) -> EntryOffer | None:
        return self._offer(self._terms, position, size)

    def settings_after(self, position: int | None, size: int) -> EntryOffer | None:
        """A gateway with no `position` takes no settings."""
        return None if position is None else self._offer(self.settings, position, size)

    def _offer(self, held: Published | None, after: int, size: int) -> EntryOffer | None:
        """The entry if it is later than `after`, with proof that the ledger of this size has it."""
        if not held or not after < held.position < size:
            return None
        proof = self.ledger.inclusion_proof(held.position, size)
        return EntryOffer(held.entry, held.position, proof)

    def settings_part(self, position: int | None, offset: int | None) -> SettingsPart | None:
        """A part of the settings, for a gateway that holds their entry and asks for one."""
        if not (held := self.settings) or held.position != position or offset is None:
            return None
        return SettingsPart(offset, held.content[offset : offset + SETTINGS_PART_BYTES])

    def next_round(self) -> int:
        """A round number that this epoch has never used, even before a crash."""
        epoch = (self.identity.epoch,)
        with self.ledger.transaction() as database:
            database.execute("INSERT OR IGNORE INTO fleet_rounds VALUES (?, 0)", epoch)
            database.execute("UPDATE fleet_rounds SET last = last + 1 WHERE epoch = ?", epoch)
            query = "SELECT last FROM fleet_rounds WHERE epoch = ?"
            return int(database.execute(query, epoch).fetchone()[0])

    def record_round(self, task: Task, result: RoundResult) -> None:
        sums, epoch = result.groups, self.identity.epoch
        summed = digest(*((each.counts.tobytes(), each.update.tobytes()) for each in sums)).hex()
        model, groups = sha256(task.model).hexdigest(), tuple(each.members for each in sums)
        known = self.partners
        new = tuple(it for it in result.partners if any(known.get(n) != it for n in it.names))
        entry = RoundEntry(epoch, result.number, task.kind, model, groups, summed)
        self.ledger.append(*([PartnersEntry(new)] if new else []), entry)
        self._note_partners(new)

    def _note_partners(self, sets: Iterable[Partners]) -> None:
        self.partners = self.partners | {name: each for each in sets for name in each.names}

    def publish(self, bundle: bytes, to: Sequence[str] | None) -> None:
        """Record a release's hash, and offer it to these gateways, or with None, to all.

        The bundle is held only in memory: its owner publishes it again after a restart.

        Raises:
            BundleError: It is not this coordinator's release, is too large, or does not follow
                the last release and is not a recorded bundle that is still in use.
        """
        release = open_release(bundle, self.identity.authority)
        if release.signer != self.identity.certificate:
            raise BundleError(f"the bundle is from epoch {release.epoch}: sign its payload again")
        if len(bundle) > MAX_BLOB_BYTES - 64:
            raise BundleError(f"gateways take bundles of under {MAX_BLOB_BYTES:,} bytes")
        hashed, last = sha256(bundle).hexdigest(), self.last_release
        if release.id > last:
            self._record(ReleaseEntry(*release.id, hashed))
        elif hashed not in self._release_entries or release.id < self.meant_for(_WHOLE_FLEET):
            raise BundleError(
                f"release {release.number} of epoch {release.epoch} does not follow"
                f" release {last[1]} of epoch {last[0]}"
            )
        self._published[release.id] = Published(bundle, *self._release_entries[hashed])
        for name in [_WHOLE_FLEET] if to is None else to:
            self._targets[name] = max(release.id, self._targets.get(name, NO_RELEASE))
        in_use = set(map(self.meant_for, self._targets))
        self._published = {each: self._published[each] for each in in_use}

    def meant_for(self, name: str) -> ReleaseId:
        """The highest release ever offered to this gateway, since gateways never go back."""
        return max(self._targets.get(each, NO_RELEASE) for each in (name, _WHOLE_FLEET))

    def release(self, release: ReleaseId) -> Published:
        """A release that some gateway is meant to have."""
        return self._published[release]

    def _check_first_use(self, certificate: Certificate, known: Certificate | None) -> None:
        assert certificate.invite
        name, confirmation = certificate.name, self.confirmations.get(certificate.name)
        confirmed = confirmation.certificate if confirmation else None
        others = {each for each in (known, confirmed) if each and each != certificate}
        used = any(each.fingerprint == certificate.fingerprint for each in others)
        require(not used, f"another key has already used the invite of {name}", "invite")
        if confirmed != certificate:
            expired = f"the invite of {name} expired at {certificate.invite.expiry}"
            require(time.time() <= certificate.invite.expires, expired, "invite")

    def _record(self, *entries: Enrolment | Revocation | Terms | ReleaseEntry) -> None:
        with self._changing:
            self.ledger.append(*entries)
            self._read_ledger()

    def _read_ledger(self) -> None:
        ledger, start, end = self.ledger, self._entries_read, self.ledger.head.size
        if enrolments := ledger.entries("enrolment", start):
            enrolled = (json.decode(entry, type=Enrolment).certificate for entry, _ in enrolments)
            self.gateways = self.gateways | {it.name: it for it in enrolled if it.role == "gateway"}
            self.last_enrolment = enrolments[-1]
        for entry, _ in ledger.entries("revocation", start)[-1:]:
            self.trust.adopt(json.decode(entry, type=Revocation).revocations)
        for entry, position in ledger.entries("release", start):
            release = json.decode(entry, type=ReleaseEntry)
            self._release_entries[release.sha256] = entry, position
            self.last_release = release.epoch, release.number
        for entry, position in ledger.entries("terms", start)[-1:]:
            self._terms = Published(b"", entry, position)
        for entry, position in ledger.entries("settings", start)[-1:]:
            self.settings = Published(ledger.settings(), entry, position)
        self._entries_read = end
