"""Loads, checks and stores a gateway's bundles, as files that survive damage to its database."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import PASS
from edge_sdk.detect.detector import MAX_BUNDLE_BYTES, Detector
from edge_sdk.detect.ensemble import Ensemble, check_reads_flows
from edge_sdk.errors import BundleError, PinnedError
from edge_sdk.gateway.sample import SampledRun
from edge_sdk.gateway.state_folder import LAST_GOOD, OWN, PERSONAL, RELEASE
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.health import Health
from edge_sdk.storage import write_atomically
from edge_sdk.trust.bundle_file import NO_RELEASE, ReleaseId, open_release, sign_release
from edge_sdk.trust.identity import Identity

_PINNED = "the gateway is pinned to release"
_FEWEST_TRIAL_FLOWS = 100

Slot = Literal["fleet", "own"]


class _LoadedBundle(NamedTuple):
    """If `is_personal`, the detector is the site's own copy of the one in the bundle."""

    id: ReleaseId
    bundle: bytes
    detector: Detector
    is_personal: bool = False


class ModelStore:
    """Loads the best bundles at the start, and swaps in new ones between two batches.

    Args:
        authority: The fleet's key. With it, only the fleet's bundles and the gateway's own run.

    Raises:
        BundleError: The settings' `model` is unusable, and there is no other detector.
    """

    def __init__(
        self, settings: GatewaySettings, authority: bytes | None, own: Identity, health: Health
    ) -> None:
        self.ensemble = Ensemble({})
        self._folder, self._authority, self._own = settings.state, authority, own
        self._health = health
        self._pin = settings.fleet.pin if settings.fleet else None
        self._lock = threading.RLock()
        self._loaded: dict[Slot, _LoadedBundle] = {}

        paths = [self._folder / name for name in (RELEASE, LAST_GOOD) if authority]
        releases = [loaded for path in paths if (loaded := self._load(path, "fleet"))]
        if settings.learning.own and (loaded := self._load(self._folder / OWN, "own")):
            self._activate("own", loaded)
        if settings.model:
            try:
                releases.append(self._read(settings.model, "fleet"))
            except BundleError as error:
                if not releases and not self._loaded:
                    raise
                health.raise_alarm("damaged state", str(error), of="model")
        if releases:
            self._activate(
                "fleet", max(releases, key=lambda each: (each.id[1] == self._pin, each.id))
            )
            if settings.learning.own and (loaded := self._load(self._personal_path, "own")):
                self._activate_personal(loaded.detector)
        if self._pin not in (None, self.release[1]):
            health.raise_alarm("pin", f"{_PINNED} {self._pin}, which it lacks")
        if not self._loaded:
            health.raise_alarm("no detector", "no detector is loaded, so only rules find attacks")

    @property
    def release(self) -> ReleaseId:
        return self._loaded["fleet"].id if "fleet" in self._loaded else NO_RELEASE

    @property
    def numbers(self) -> dict[str, int]:
        slots = self._loaded.items()
        return {"personalised" if it.is_personal else slot: it.id[1] for slot, it in slots}

    @property
    def release_digest(self) -> str:
        """Distinguishes even two bundles with one number. Empty with no release."""
        loaded = self._loaded.get("fleet")
        return sha256(loaded.bundle).hexdigest()[:16] if loaded else ""

    @property
    def is_personal(self) -> bool:
        return "fleet" in self._loaded and self._loaded["fleet"].is_personal

    def model(self, slot: Slot) -> Model | None:
        """The model as released, even if a personalised copy runs in its place."""
        loaded = self._loaded.get(slot)
        if loaded and loaded.is_personal:
            return Model.decode(open_release(loaded.bundle).payload)
        return loaded.detector.scorer.model if loaded else None

    def install_release(self, untrusted: bytes, trial: Sequence[SampledRun]) -> None:
        """Check a release, try it on recent traffic, and swap it in, or else keep the old one.

        Raises:
            BundleError: It is not the fleet's, not the pinned one, or fails its trial.
        """
        loaded = self._open(untrusted, "fleet")
        # After a restore from backup, a new epoch can give the pinned number to another model.
        if self._pin is not None and (loaded.id[1] != self._pin or self.release[1] == self._pin):
            raise PinnedError(f"{_PINNED} {self._pin}")
        if loaded.id <= self.release and self._pin is None:
            raise BundleError(f"offered release {loaded.id[1]}, running {self.release[1]}")
        # Without an earlier detector, the sampled traffic is not known to be benign.
        _check_on_sample(loaded.detector, trial if self._loaded else ())
        self._save({LAST_GOOD: self._loaded.get("fleet", loaded).bundle, RELEASE: untrusted})
        self._activate("fleet", loaded)
        self._health.clear_alarm("pin")
        self._health.notify("release", f"now running the fleet's release {loaded.id[1]}")

    def install_own(self, model: bytes) -> None:
        """Sign and swap in what the gateway has learned."""
        bundle = sign_release(self._own, self.numbers.get("own", 0) + 1, model)
        loaded = self._open(bundle, "own")
        self._save({OWN: bundle})
        self._activate("own", loaded)

    def install_personal(self, release_digest: str, model: bytes) -> bool:
        """Run a personalised copy in place of the release; with no `model`, run the release.

        Returns False, and does nothing, if another release has come in the meantime.
        """
        bundle = model and sign_release(self._own, self.release[1], model)
        copy = self._open(bundle, "own") if bundle else None
        with self._lock:
            if release_digest != self.release_digest:
                return False
            path = self._personal_path
            if copy:
                self._activate_personal(copy.detector)
            elif self.is_personal:
                self._activate("fleet", self._open(self._loaded["fleet"].bundle, "fleet"))
        for earlier in self._folder.glob(PERSONAL):
            with suppress(OSError):
                earlier.unlink()
                self._health.clear_alarm("damaged state", of=earlier.name)
        if bundle:
            self._save({path.name: bundle})
        return True

    @property
    def _personal_path(self) -> Path:
        return self._folder / PERSONAL.replace("*", self.release_digest)

    def _activate_personal(self, copy: Detector) -> None:
        self._activate("fleet", self._loaded["fleet"]._replace(detector=copy, is_personal=True))

    def _save(self, bundles: dict[str, bytes]) -> None:
        try:
            for name, bundle in bundles.items():
                write_atomically(self._folder / name, bundle)
                self._health.clear_alarm("damaged state", of=name)
        except OSError as error:
            message = f"a new detector runs, but will not survive a restart: {error.strerror}"
            self._health.count_loss("disk", message)

    def _activate(self, slot: Slot, loaded: _LoadedBundle) -> None:
        with self._lock:
            self._loaded = dict(sorted((self._loaded | {slot: loaded}).items()))
            self.ensemble.detectors = {slot: each.detector for slot, each in self._loaded.items()}
        self._health.clear_alarm("no detector")

    def _load(self, path: Path, slot: Slot) -> _LoadedBundle | None:
        try:
            return self._read(path, slot) if path.exists() else None
        except BundleError as error:
            self._health.raise_alarm("damaged state", f"{error}; it is skipped", of=path.name)
            return None

    def _read(self, path: Path, slot: Slot) -> _LoadedBundle:
        try:
            with path.open("rb") as file:
                return self._open(file.read(MAX_BUNDLE_BYTES), slot)
        except (BundleError, OSError) as error:
            raise BundleError(f"{path}: {getattr(error, 'strerror', error)}") from None

    def _open(self, bundle: bytes, slot: Slot) -> _LoadedBundle:
        if slot == "own":
            release = open_release(bundle, self._own.authority, role="gateway")
        else:
            release = open_release(bundle, self._authority)
        return _LoadedBundle(
            release.id, bundle, check_reads_flows(Detector(Model.decode(release.payload)))
        )


def _check_on_sample(detector: Detector, trial: Sequence[SampledRun]) -> None:
    """Refuse a detector that alerts on most of the site's benign traffic, hiding true alerts."""
    fresh = Detector(detector.scorer.model)
    ordinary = [
        action
        for flows, _ in trial
        for action in fresh.score(flows).actions[flows["action"] == PASS].tolist()
    ]
    share = ordinary.count("intrusion") / max(len(ordinary), 1)
    if len(ordinary) >= _FEWEST_TRIAL_FLOWS and share > 0.5:
        raise BundleError(f"it takes {share:.0%} of this site's ordinary flows for attacks")
