"""What the coordinator must not forget: its gateways, revocations, rounds, releases and terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256

from msgspec import json
from msgspec.structs import replace

from coordinator.store.ledger import Enrolment, Ledger, Revocation
from edge_sdk.errors import BundleError
from edge_sdk.protocol.messages import MAX_BLOB_BYTES, ReleaseEntry, Terms, TermsOffer
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId, open_release
from edge_sdk.trust.encoding import decode, encode
from edge_sdk.trust.identity import Certificate, Identity, Revocations, Trust

_WHOLE_FLEET = ""

_TABLES = (
    "fleet_gateways (name TEXT PRIMARY KEY, certificate BLOB NOT NULL)",
    "fleet_revocations (number INTEGER PRIMARY KEY, list BLOB NOT NULL)",
    "fleet_rounds (epoch INTEGER PRIMARY KEY, last INTEGER NOT NULL)",
    # `bundle` becomes NULL once no gateway is meant to have it.
    "fleet_releases (epoch INTEGER, number INTEGER, sha256 TEXT NOT NULL,"
    " position INTEGER NOT NULL, bundle BLOB, PRIMARY KEY (epoch, number))",
    "fleet_targets (name TEXT PRIMARY KEY, epoch INTEGER NOT NULL, number INTEGER NOT NULL)",
    "fleet_terms (position INTEGER PRIMARY KEY)",
)


@dataclass(frozen=True)
class StoredRelease:
    """A bundle, and the entry at `position` in the ledger that records it."""

    bundle: bytes
    entry: bytes
    position: int


class Registry:
    """Tables named `fleet_*` in the ledger's database, under the ledger's format version.

    Each change is committed together with its ledger entry, before it takes effect.

    Attributes:
        gateways: The latest certificate of every gateway ever enrolled, revoked or not.
    """

    def __init__(self, ledger: Ledger, identity: Identity) -> None:
        self._ledger, self._identity = ledger, identity
        self.trust = Trust(identity.authority, identity.fleet)
        with ledger.transaction() as database:
            for table in _TABLES:
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            rows = database.execute("SELECT name, certificate FROM fleet_gateways")
            self.gateways = {name: decode(stored, Certificate) for name, stored in rows}
            for (stored,) in database.execute("SELECT list FROM fleet_revocations"):
                self.trust.adopt(decode(stored, Revocations))
            # An earlier epoch's key is revoked, so gateways would refuse what it signed.
            query = "SELECT name, epoch, number FROM fleet_targets WHERE epoch = ?"
            rows = database.execute(query, (identity.epoch,))
            self._targets = {name: (epoch, number) for name, epoch, number in rows}
        self._load_terms()

    def enrol(self, certificates: Iterable[Certificate]) -> None:
        """Admit gateways. A known name changes its key only for one that was certified later.

        Raises:
            RefusedError: One is not a gateway of this fleet, or is revoked. None is admitted.
        """
        news: dict[str, Certificate] = {}
        for certificate in certificates:
            known = news.get(certificate.name) or self.gateways.get(certificate.name)
            if not known or certificate.epoch > known.epoch:
                self.trust.check(certificate, "gateway")
                news[certificate.name] = certificate
        if not news:
            return
        with self._ledger.transaction(*map(Enrolment, news.values())) as database:
            rows = [(name, encode(certificate)) for name, certificate in news.items()]
            database.executemany("REPLACE INTO fleet_gateways VALUES (?, ?)", rows)
        self.gateways.update(news)

    def revoke(self, revocations: Revocations) -> bool:
        """Adopt a list if it is later than the one held, and say whether it was."""
        if not self.trust.is_newer(revocations):
            return False
        with self._ledger.transaction(Revocation(revocations)) as database:
            database.execute("DELETE FROM fleet_revocations")
            row = revocations.number, encode(revocations)
            database.execute("INSERT INTO fleet_revocations VALUES (?, ?)", row)
        self.trust.adopt(revocations)
        return True

    def set_terms(self, terms: Terms) -> None:
        """Record them, unless they are the ones in force."""
        if self._terms and replace(json.decode(self._terms[0], type=Terms), time="") == terms:
            return
        with self._ledger.transaction(terms) as database:
            database.execute("INSERT INTO fleet_terms VALUES (?)", (self._ledger.head.size,))
        self._load_terms()

    def terms_after(self, position: int, size: int) -> TermsOffer | None:
        """Any that are later than this entry, proved to be in the ledger of this size."""
        if not self._terms or self._terms[1] <= position:
            return None
        return TermsOffer(*self._terms, self._ledger.inclusion_proof(self._terms[1], size))

    def _load_terms(self) -> None:
        with self._ledger.transaction() as database:
            query = "SELECT entry, position FROM fleet_terms JOIN ledger USING (position)"
            latest = database.execute(f"{query} ORDER BY position DESC").fetchone()
        self._terms: tuple[bytes, int] | None = latest

    def next_round(self) -> int:
        """A number that this epoch has never used, and that no crash can bring back."""
        epoch = (self._identity.epoch,)
        with self._ledger.transaction() as database:
            database.execute("INSERT OR IGNORE INTO fleet_rounds VALUES (?, 0)", epoch)
            database.execute("UPDATE fleet_rounds SET last = last + 1 WHERE epoch = ?", epoch)
            query = "SELECT last FROM fleet_rounds WHERE epoch = ?"
            return int(database.execute(query, epoch).fetchone()[0])

    def last_release(self) -> ReleaseId:
        """The highest release that was ever published."""
        with self._ledger.transaction() as database:
            query = "SELECT epoch, number FROM fleet_releases ORDER BY epoch DESC, number DESC"
            last: ReleaseId | None = database.execute(query).fetchone()
        return last or NO_RELEASE

    def publish(self, bundle: bytes, to: Sequence[str] | None) -> ReleaseId:
        """Record a release, and whom it is meant for: these gateways, or with None, all.

        Raises:
            BundleError: It is not this coordinator's release, is too large, or is no later than
                the last release without being that very bundle.
        """
        release = open_release(bundle, self._identity.authority)
        if release.signer != self._identity.certificate:
            raise BundleError(f"the bundle is from epoch {release.epoch}: sign its payload again")
        if len(bundle) > MAX_BLOB_BYTES - 64:
            raise BundleError(f"gateways take bundles of under {MAX_BLOB_BYTES:,} bytes")
        digest, last = sha256(bundle).hexdigest(), self.last_release()
        with self._ledger.transaction() as database:
            query = "SELECT 1 FROM fleet_releases WHERE sha256 = ? AND bundle IS NOT NULL"
            is_known = database.execute(query, (digest,)).fetchone()
        if not is_known and release.id <= last:
            raise BundleError(
                f"release {release.number} of epoch {release.epoch} does not follow"
                f" release {last[1]} of epoch {last[0]}"
            )
        # A gateway never goes back, so each is meant to have the highest ever meant for it.
        targets = dict(self._targets)
        for name in [_WHOLE_FLEET] if to is None else to:
            targets[name] = max(release.id, targets.get(name, NO_RELEASE))
        fleet_wide = targets.get(_WHOLE_FLEET, NO_RELEASE)
        targets = {
            name: target
            for name, target in targets.items()
            if target > fleet_wide or name == _WHOLE_FLEET
        }
        entries = [] if is_known else [ReleaseEntry(*release.id, digest)]
        with self._ledger.transaction(*entries) as database:
            row = *release.id, digest, self._ledger.head.size, bundle
            database.execute("INSERT OR IGNORE INTO fleet_releases VALUES (?, ?, ?, ?, ?)", row)
            database.execute("DELETE FROM fleet_targets")
            rows = [(name, *target) for name, target in targets.items()]
            database.executemany("INSERT INTO fleet_targets VALUES (?, ?, ?)", rows)
            database.execute(
                "UPDATE fleet_releases SET bundle = NULL WHERE bundle IS NOT NULL"
                " AND (epoch, number) NOT IN (SELECT epoch, number FROM fleet_targets)"
            )
        self._targets = targets
        return release.id

    def meant_for(self, name: str) -> ReleaseId:
        return self._targets.get(name) or self._targets.get(_WHOLE_FLEET, NO_RELEASE)

    def release(self, release: ReleaseId) -> StoredRelease:
        """A release that some gateway is meant to have."""
        with self._ledger.transaction() as database:
            query = (
                "SELECT bundle, entry, position FROM fleet_releases JOIN ledger USING (position)"
                " WHERE epoch = ? AND number = ?"
            )
            return StoredRelease(*database.execute(query, release).fetchone())
