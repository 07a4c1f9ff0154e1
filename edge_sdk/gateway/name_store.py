"""Keeps the name table across restarts, within the budget for flash writes."""

import time
import zlib

from edge_sdk.errors import InputError
from edge_sdk.flows import NameTable
from edge_sdk.flows.announcements import OnAnnouncement
from edge_sdk.flows.payloads import NameOptions
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.service.gateway_settings import MB, GatewaySettings
from edge_sdk.service.health import Health

_KEY = "names"
_SHORTEST_S, _LONGEST_S = 900, 86_400  # between two saves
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
        self._database = database
        self._daily_bytes = _FLASH_SHARE * settings.limits.flash_mb_a_day * MB
        self._due_at, self._saved_changes = time.monotonic() + _SHORTEST_S, 0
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

    def tick(self, *, final: bool = False) -> None:
        """Save it if it has changed and that is due."""
        changes = self.names.changes
        if changes == self._saved_changes or not (final or time.monotonic() >= self._due_at):
            return
        packed = zlib.compress(self.names.encode(), 1)
        pause_s = min(max(_SHORTEST_S, 86_400 * len(packed) / self._daily_bytes), _LONGEST_S)
        self._due_at = time.monotonic() + pause_s
        if final or self._database.has_flash_for(len(packed)):
            self._database.put("state", _KEY, packed)
            self._saved_changes = changes
