"""Keeps the devices' baseline across restarts, within the budget for flash writes."""

import zlib
from collections import deque

from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.findings import Suspect
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.errors import InputError
from edge_sdk.features.habits import Habits
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.save_schedule import SaveSchedule
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.health import Health

_FLASH_SHARE = 0.2  # of the daily budget


class BaselineStore:
    """Gives the ensemble the stored baseline, or else a bundle's. Use it on the detection thread.

    Attributes:
        suspects: What screening has found. Any thread may append; `tick` makes findings of them.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        ensemble: Ensemble,
        database: GatewayDatabase,
        health: Health,
    ) -> None:
        self.suspects: deque[Suspect] = deque()
        self._ensemble, self._saved_flows = ensemble, 0
        self._schedule = SaveSchedule(database, settings.limits, _FLASH_SHARE)
        baseline = None
        try:
            if stored := database.value("habits", b""):
                ensemble.habits = Habits.decode(zlib.decompress(stored))
            if stored := database.value("baseline", b""):
                baseline = decode_baseline(stored)
        except (InputError, zlib.error) as error:
            health.raise_alarm("damaged state", f"devices are learned again: {error}", of="habits")
        period_s = 3600 * settings.learning.hours
        baseline = baseline or ensemble.bundled_baseline()
        if not baseline:
            baseline = Baseline(period_s=period_s)
            baseline.expect(ensemble.habits.hosts() if ensemble.habits else {})
        ensemble.baseline, baseline.catalogue.period_s = baseline, period_s

    def save_now(self, flows: int) -> None:
        """After a change that no flow has made."""
        self._saved_flows = -1
        self.tick(flows, final=True)

    def tick(self, flows: int, *, final: bool = False) -> None:
        """Save it if that is due. `flows` counts those scored since the start."""
        ensemble, changed = self._ensemble, flows > self._saved_flows or bool(self.suspects)
        while self.suspects:
            ensemble.baseline.add_finding(self.suspects.popleft())
        if not changed or not (final or self._schedule.is_due):
            return
        values = {"baseline": encode_baseline(ensemble.baseline)}
        if ensemble.habits and ensemble.reads_habits:
            values["habits"] = zlib.compress(ensemble.habits.encode(), 1)
        if self._schedule.save(values, final=final):
            self._saved_flows = flows
