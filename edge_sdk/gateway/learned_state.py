"""Keeps the devices' baseline and looked-up names across restarts, within the flash budget."""

import time
import zlib
from collections import deque

from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.findings import Suspect
from edge_sdk.devices.measures import DAY
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.errors import InputError
from edge_sdk.features.habits import Habits
from edge_sdk.flows import NameTable
from edge_sdk.flows.payloads import NameOptions
from edge_sdk.gateway.database import GatewayDatabase, rewrite_bytes
from edge_sdk.service.gateway_settings import MB, GatewaySettings
from edge_sdk.service.health import Health

_BASELINE_SHARE, _NAMES_SHARE = 0.2, 0.05  # of the daily budget
_SHORTEST_S, _LONGEST_S = 1800, DAY


class LearnedState:
    """Gives the ensemble the stored baseline, or else a bundle's. Use it on the detection thread.

    Names are kept too, since a device may not look its server up again for days.

    Attributes:
        suspects: What screening has found. Any thread may append; `tick` makes findings of them.
        naming: For the readers of all the gateway's inputs.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        ensemble: Ensemble,
        database: GatewayDatabase,
        health: Health,
    ) -> None:
        self.suspects: deque[Suspect] = deque()
        self._ensemble, self._database, self._health = ensemble, database, health
        self._saved_flows = self._saved_name_changes = 0
        daily_bytes = settings.limits.flash_mb_a_day * MB
        self._baseline_saves = _Schedule(database, _BASELINE_SHARE * daily_bytes)
        self._name_saves = _Schedule(database, _NAMES_SHARE * daily_bytes)
        self._load_baseline(settings.learning.period_s)
        if not settings.payloads and database.value("names"):
            database.put("state", "names")
        self._names = self._load_names()
        self.naming = NameOptions(
            names=self._names, on_announcement=ensemble.baseline.observe, payloads=settings.payloads
        )

    def tick(self, flows: int, *, final: bool = False) -> None:
        """Save what has changed, if that is due. `flows` counts those scored since the start."""
        while self.suspects:
            self._ensemble.baseline.add_finding(self.suspects.popleft())
            self._saved_flows = -1  # so that it is saved even if no more flows come
        if flows > self._saved_flows and (final or self._baseline_saves.is_due):
            self.save_baseline(flows, always=final)
        if final or self._name_saves.is_due:
            self._save_names(always=final)

    def save_baseline(self, flows: int, *, always: bool) -> None:
        ensemble = self._ensemble
        values = {"baseline": encode_baseline(ensemble.baseline)}
        if ensemble.habits and ensemble.reads_habits:
            values["habits"] = zlib.compress(ensemble.habits.encode(), 1)
        if self._baseline_saves.save(values, always=always):
            self._saved_flows = flows

    def _save_names(self, *, always: bool) -> None:
        """Without the names that workstations have looked up."""
        workstations = (it for it in self._ensemble.baseline.devices() if it.general_purpose)
        self._names.mark_browsing(each for device in workstations for each in device.addresses)
        changes, values = self._names.changes, {}
        if changes != self._saved_name_changes:
            values["names"] = zlib.compress(self._names.encode(), 1)
        if self._name_saves.save(values, always=always):
            self._saved_name_changes = changes

    def _load_baseline(self, period_s: float) -> None:
        ensemble, baseline = self._ensemble, None
        try:
            if stored := self._database.value("habits", b""):
                ensemble.habits = Habits.decode(zlib.decompress(stored))
            if stored := self._database.value("baseline", b""):
                baseline = decode_baseline(stored)
        except (InputError, zlib.error) as error:
            message = f"devices are learned again: {error}"
            self._health.raise_alarm("damaged state", message, of="habits")
        baseline = baseline or ensemble.bundled_baseline()
        if not baseline:
            baseline = Baseline(period_s=period_s)
            baseline.expect(ensemble.habits.hosts() if ensemble.habits else {})
        ensemble.baseline, baseline.catalogue.period_s = baseline, period_s

    def _load_names(self) -> NameTable:
        try:
            if stored := self._database.value("names", b""):
                return NameTable.decode(zlib.decompress(stored), time.time())
        except (InputError, zlib.error) as error:
            message = f"names are learned again: {error}"
            self._health.raise_alarm("damaged state", message, of="names")
        return NameTable()


class _Schedule:
    """Spaces the saves of a large value, so that they take no more than `daily_bytes`."""

    def __init__(self, database: GatewayDatabase, daily_bytes: float) -> None:
        self._database, self._daily_bytes = database, daily_bytes
        self._due_at = time.monotonic() + _SHORTEST_S

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def save(self, values: dict[str, bytes], *, always: bool) -> bool:
        """Returns False if the day's budget has no room, unless it must `always` be saved."""
        size = sum(rewrite_bytes(len(value)) for value in values.values())
        pause_s = min(max(_SHORTEST_S, DAY * size / self._daily_bytes), _LONGEST_S)
        self._due_at = time.monotonic() + pause_s
        if not (always or self._database.has_flash_for(size)):
            return False
        for key, value in values.items():
            self._database.put("state", key, value)
        return True
