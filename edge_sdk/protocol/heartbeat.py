"""Schedules a gateway's heartbeats, and holds the single-use ticket that each must carry."""

from math import inf

from nacl.utils import random

from edge_sdk.protocol.backoff import retry_wait_s
from edge_sdk.protocol.messages import Welcome

TICKET_BYTES = 16
_FIRST_RETRY_S = 2.0
_ATTEMPTS_PER_TICKET = 2
_RESTART_GAP_S = 1.0  # bounds the traffic that replayed roll calls can cause


class HeartbeatTimer:
    """Decides when a heartbeat is due.

    A gateway sends an introduction and receives a ticket. Each heartbeat spends a ticket, and its
    `Welcome` brings the next. After unanswered heartbeats the gateway sends an introduction again,
    since the coordinator may have been replaced.

    Attributes:
        admitted: The ticket came from the coordinator, and is not the gateway's own challenge.
        heard: The coordinator has accepted a heartbeat and has kept answering since.
        revocations: The number of the coordinator's revocation list.
    """

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s
        self._next, self._sent_at, self._attempts, self._changed = inf, -inf, 0, False
        self.ticket, self.admitted, self.heard = random(TICKET_BYTES), False, False
        self.revocations = 0

    def restart(self, now: float) -> None:
        """Schedule a new introduction."""
        if self.admitted:
            self.ticket, self.admitted = random(TICKET_BYTES), False
        self._attempts = min(self._attempts, 1)
        self._next = min(self._next, max(now, self._sent_at + _RESTART_GAP_S))

    def send_soon(self, now: float) -> None:
        """Send the next heartbeat without waiting for the interval."""
        if self._attempts or self._next == inf:  # one is in flight, or there is no link yet
            self._changed = True
        else:
            self._next = now

    def due(self, now: float) -> bool:
        """Whether to send now. Returning True counts as an attempt."""
        if now < self._next:
            return False
        if self.admitted and self._attempts >= _ATTEMPTS_PER_TICKET:
            self.ticket, self.admitted, self.heard = random(TICKET_BYTES), False, False
        self._next = now + retry_wait_s(
            self._attempts, first_s=_FIRST_RETRY_S, longest_s=self.interval_s
        )
        self._sent_at, self._attempts = now, self._attempts + 1
        return True

    @property
    def holds_ticket(self) -> bool:
        """Whether the coordinator issued `ticket`, and no heartbeat in flight has spent it."""
        return self.admitted and not self._attempts

    def awaits(self, ticket: bytes) -> bool:
        return self._attempts > 0 and ticket == self.ticket

    def on_welcome(self, welcome: Welcome, now: float) -> None:
        self._next = now + self.interval_s if welcome.heard and not self._changed else now
        self.ticket, self.admitted, self.revocations = welcome.ticket, True, welcome.revocations
        self.heard, self._attempts, self._changed = self.heard or welcome.heard, 0, False
