"""A gateway's checks on a release, from the offer to a bundle that is safe to parse."""

import logging
from dataclasses import dataclass
from hashlib import sha256

from edge_sdk.errors import BundleError
from edge_sdk.protocol.channel import Channel, Download
from edge_sdk.protocol.envelope import Envelope
from edge_sdk.protocol.member_state import REWRITTEN
from edge_sdk.protocol.messages import MAX_BLOB_BYTES, ReleaseEntry, ReleaseOffer
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId, open_release
from edge_sdk.trust.encoding import decode
from edge_sdk.trust.merkle import is_included
from edge_sdk.trust.refusal import RefusedError, require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Install:
    """Start using this verified bundle, and pass the outcome to `Member.installed`."""

    release: ReleaseId
    bundle: bytes


class Installer:
    """Takes only a later release, signed by the coordinator and proved to be in its ledger.

    Attributes:
        release: The release that the gateway runs.
        rejected: The last release that it rejected.
        problem: Why the last release offered is not running; empty if it is running.
    """

    def __init__(self, channel: Channel, release: ReleaseId) -> None:
        self._channel = channel
        self.release, self.rejected, self.problem = release, NO_RELEASE, ""
        self.download: Download | None = None
        self._offer: ReleaseOffer | None = None
        self._busy = False

    def on_offer(self, message: Envelope) -> list[bytes]:
        offer = message.read(self._channel.box, ReleaseOffer)
        release, number = offer.release, offer.release[1]
        floor = max(
            self._channel.state.stored.release, self._offer.release if self._offer else NO_RELEASE
        )
        is_new = release > self.release and release >= floor and release != self.rejected
        require(is_new, f"release {number} is not new to this gateway", "stale")
        require(release[0] == message.header.epoch, "a release of another epoch")
        if self._busy:
            return []
        if offer.blob.size > MAX_BLOB_BYTES:
            self._fail(release, f"it has over {MAX_BLOB_BYTES:,} bytes")
            raise RefusedError("oversized", self.problem)
        if not self.download or self.download.blob != offer.blob:
            self._offer, self.download = offer, Download(offer.blob)
        if head := self._channel.catch_up(offer.checkpoint, offer.revocations, offer.catch_up):
            logged = is_included(offer.entry, offer.index, head.size, head.root, offer.inclusion)
            require(logged, f"release {number} is not in the ledger")
            self._offer, self.download.authorised = offer, True
        return self._channel.ask_missing(self.download, number, chunks_follow=offer.chunks_follow)

    def jobs(self) -> list[Install]:
        """Return the job to install the bundle, once it is complete and passes every check."""
        offer, download = self._offer, self.download
        if not (offer and download and download.ready):
            return []
        try:
            bundle = download.open()
            self._check(offer, bundle)
        except RefusedError as error:
            self._offer = self.download = None
            self._fail(offer.release, str(error))
            raise
        self._channel.state.save(release=offer.release)
        self._offer, self.download, self._busy = None, None, True
        return [Install(offer.release, bundle)]

    def done(self, job: Install, problem: str, *, retry: bool) -> None:
        self._busy = False
        if problem:
            self._fail(job.release, problem, retry=retry)
        else:
            self.release, self.problem = job.release, ""

    def _check(self, offer: ReleaseOffer, bundle: bytes) -> None:
        require(not self._channel.state.stored.contradiction, REWRITTEN)
        try:
            release = open_release(bundle, self._channel.identity.authority)
        except BundleError as error:
            raise RefusedError("signature", str(error)) from error
        entry = decode(offer.entry, ReleaseEntry, as_json=True)
        self._channel.state.trust.check(release.signer, "coordinator")
        require(release.id == offer.release, "it is not the release that was offered")
        logged = (entry.epoch, entry.number), entry.sha256
        require(logged == (release.id, sha256(bundle).hexdigest()), "the ledger has another bundle")

    def _fail(self, release: ReleaseId, why: str, *, retry: bool = False) -> None:
        self.problem = f"release {release[1]} is not installed: {why}"
        log.warning("%s: %s", self._channel.identity.name, self.problem)
        if not retry:
            self.rejected = release
