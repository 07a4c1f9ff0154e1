"""Keeps the name table across restarts, within the budget for flash writes."""

import time
import zlib

from edge_sdk.devices.baseline import Baseline
from edge_sdk.errors import InputError
from edge_sdk.flows import NameTable
from edge_sdk.flows.announcements import OnAnnouncement
from edge_sdk.flows.payloads import NameOptions
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.save_schedule import SaveSchedule
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.health import Health

_KEY = "names"
_FLASH_SHARE = 0.05  # of the daily budget


class NameStore:
    """A device may not look its server up again for days. Use it on the detection thread.

    Attributes:
        options: For the readers of all the gateway's inputs.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        database: GatewayDatabase,
        health: Health,
        on_announcement: OnAnnouncement | None,
    ) -> None:
        self.names = NameTable()
        self._schedule = SaveSchedule(database, settings.limits, _FLASH_SHARE)
        self._saved_changes = 0
        stored = database.value(_KEY, b"")
        if stored and not settings.payloads:
            database.put("state", _KEY)
        elif stored:
            try:
                self.names = NameTable.decode(zlib.decompress(stored), time.time())
            except (InputError, zlib.error) as error:
                health.raise_alarm("damaged state", f"names are learned again: {error}", of=_KEY)
        self.options = NameOptions(
            names=self.names, on_announcement=on_announcement, payloads=settings.payloads
        )

    def tick(self, baseline: Baseline, *, final: bool = False) -> None:
        """Save it if it has changed and that is due, without the names of workstations."""
        if not (final or self._schedule.is_due):
            return
        workstations = (device for device in baseline.devices() if device.general_purpose)
        self.names.mark_browsing(each for device in workstations for each in device.addresses)
        changes, values = self.names.changes, {}
        if changes != self._saved_changes:
            values[_KEY] = zlib.compress(self.names.encode(), 1)
        if self._schedule.save(values, final=final):
            self._saved_changes = changes
