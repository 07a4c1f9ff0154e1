"""Spaces the saves of a large stored value, so that it keeps to its share of the flash budget."""

import time

from edge_sdk.devices.measures import DAY
from edge_sdk.gateway.database import GatewayDatabase, rewrite_bytes
from edge_sdk.service.gateway_settings import MB, Limits

_SHORTEST_S, _LONGEST_S = 1800, DAY


class SaveSchedule:
    """`share` is of the daily budget."""

    def __init__(self, database: GatewayDatabase, limits: Limits, share: float) -> None:
        self._database, self._daily_bytes = database, share * limits.flash_mb_a_day * MB
        self._due_at = time.monotonic() + _SHORTEST_S

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def save(self, values: dict[str, bytes], *, final: bool) -> bool:
        """Returns False if the day's budget has no room, which a `final` save ignores."""
        size = sum(rewrite_bytes(len(value)) for value in values.values())
        pause_s = min(max(_SHORTEST_S, DAY * size / self._daily_bytes), _LONGEST_S)
        self._due_at = time.monotonic() + pause_s
        if not (final or self._database.has_flash_for(size)):
            return False
        for key, value in values.items():
            self._database.put("state", key, value)
        return True
