"""A gateway's part in what its fleet knows of each type of device, if the site has chosen it."""

import logging
from collections.abc import Callable

from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.fleet_knowledge import FleetKnowledge
from edge_sdk.devices.sketch import is_plausible, marks_of
from edge_sdk.devices.type_facts import site_facts
from edge_sdk.gateway.detection_loop import DetectionLoop
from edge_sdk.gateway.model_store import ModelStore
from edge_sdk.protocol.tasks import Contribution
from edge_sdk.service.gateway_settings import FleetSettings
from edge_sdk.service.key_files import load_sharing_file

log = logging.getLogger(__name__)


class DeviceTypes:
    """Any thread may call it.

    Args:
        secret: Returns the gateways' common secret, which is empty until this one is confirmed.
    """

    def __init__(
        self,
        fleet: FleetSettings,
        secret: Callable[[], bytes],
        models: ModelStore,
        detection: DetectionLoop,
    ) -> None:
        chosen = fleet.device_types
        if chosen is None:
            chosen = load_sharing_file(fleet.keys).device_types
        # No privacy budget accounts for the marks.
        self._is_on = chosen and fleet.epsilon is None and fleet.site_epsilon is None
        self._own_domains, self._secret = fleet.own_domains, secret
        self._models, self._detection = models, detection
        self._applied = ("", b"")

    def marks(self) -> Contribution:
        """A site that takes no part marks nothing, since declining would leave out its partners."""
        if not (self._is_on and (secret := self._secret())):
            return Contribution(marks_of((), b""))
        return Contribution(marks_of(self._detection.with_baseline(self._facts), secret))

    def apply_release(self) -> None:
        """Give the baseline the running release's sketch, if that or the secret has changed."""
        if not (self._is_on and (secret := self._secret())):
            return
        if (current := (self._models.release_digest, secret)) != self._applied:
            model, self._applied = self._models.model("fleet"), current
            known = None
            if model and is_plausible(model.device_types):
                known = FleetKnowledge(model.device_types, secret, self._own_domains)
            elif model and model.device_types:
                log.warning("the release's sketch of device types is ignored: it is too full")
            self._models.ensemble.baseline.catalogue.fleet = known

    def _facts(self, baseline: Baseline) -> set[str]:
        return site_facts(baseline.catalogue, baseline.clock, self._own_domains)
