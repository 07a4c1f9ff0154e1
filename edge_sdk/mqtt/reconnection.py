"""Decides when a client reconnects, so that a lasting fault cannot use up a metered link."""

from edge_sdk.protocol.backoff import retry_wait_s

# These suit a heartbeat of up to a minute, and grow in proportion to a slower one.
_SILENCE_S, _LONGEST_SILENCE_S = 180.0, 3000.0
LONGEST_WAIT_S = 15.0  # after an attempt that reached nothing, and cost a few packets
_LONGEST_COSTLY_WAIT_S = 120.0  # after one that cost a TLS handshake

_FIRST_WAIT_S = 0.1
_DAY_S = 86_400
_CONTESTED_AFTER = 5


class Reconnection:
    """The waits of one connection. Times are seconds on a monotonic clock."""

    def __init__(self, heartbeat_s: float) -> None:
        self._scale = max(1.0, heartbeat_s / 60)
        self._failures = self._silences = self._short_connections = 0
        self._connected_at = 0.0

    @property
    def silence_s(self) -> float:
        """How long to wait for any answer before reconnecting. It doubles while none comes."""
        first_s = _SILENCE_S * self._scale
        longest_s = max(first_s, min(_LONGEST_SILENCE_S * self._scale, _DAY_S))
        return retry_wait_s(self._silences, first_s=first_s, longest_s=longest_s)

    @property
    def is_contested(self) -> bool:
        """Whether a running broker keeps closing new connections, as two equal clients cause."""
        return self._short_connections >= _CONTESTED_AFTER

    def answered(self) -> None:
        self._silences = 0

    def unanswered(self) -> None:
        self._silences += 1

    def connected(self, now: float) -> None:
        self._connected_at, self._failures = now, 0

    def still_connected(self, now: float) -> None:
        # A second client with this name waits about as long as this one, and would be back by now.
        wait_s = self._wait_s(self._short_connections, _LONGEST_COSTLY_WAIT_S)
        if now - self._connected_at > 30 + 4 * wait_s:
            self._short_connections = 0

    def lost(self, *, by_broker: bool) -> float:
        """The wait after an established connection has ended."""
        wait_s = self._wait_s(self._short_connections, _LONGEST_COSTLY_WAIT_S)
        self._short_connections += by_broker
        return wait_s

    def failed(self, *, reached_broker: bool) -> float:
        """The wait after an attempt to connect has failed."""
        self._failures, self._short_connections = self._failures + 1, 0
        longest_s = _LONGEST_COSTLY_WAIT_S if reached_broker else LONGEST_WAIT_S
        return self._wait_s(self._failures, longest_s)

    def _wait_s(self, retries: int, longest_s: float) -> float:
        longest_s = min(longest_s * self._scale, _DAY_S)
        return retry_wait_s(retries, first_s=_FIRST_WAIT_S, longest_s=longest_s)
