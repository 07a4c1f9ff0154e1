"""Follows the fleet's heartbeats, and saves what a restart must not forget."""

import time

from coordinator.fleet.presence import PresenceTable
from coordinator.store.database import CoordinatorDatabase
from coordinator.store.records import TrackRecord

_SAVE_S = 60


class FleetMonitor:
    """One thread calls its methods. Times are on a monotonic clock.

    Attributes:
        record: Since the live release went live. Any thread may read it.
    """

    def __init__(self, presence: PresenceTable, database: CoordinatorDatabase, now: float) -> None:
        self._presence, self._database, self._saved_at = presence, database, now
        self.record = database.get(TrackRecord) or TrackRecord()
        self._saved_silent: set[str] = set()

    def count(self) -> None:
        """Call it after each update of the presence table."""
        live = self._database.release("live")
        if live and live.number != self.record.release:
            self.record = TrackRecord(live.number, since=time.time())
        elif live:
            incidents, device_seconds = self.record.incidents, self.record.device_seconds
            for it in self._presence.members.values():
                incidents += it.recent.incidents
                device_seconds += it.recent.seconds * it.presence.status.devices
            self.record = TrackRecord(live.number, self.record.since, incidents, device_seconds)

    def save_if_due(self, now: float) -> None:
        silent = {name for name, it in self._presence.members.items() if it.silent}
        if silent != self._saved_silent or now - self._saved_at >= _SAVE_S:
            self.save()
            self._saved_at, self._saved_silent = now, silent

    def save(self) -> None:
        self._database.save(self.record, self._presence.roll())
