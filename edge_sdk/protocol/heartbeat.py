"""When a gateway sends a heartbeat, and with which ticket."""

from math import inf

from nacl.utils import random

from edge_sdk.protocol.backoff import retry_wait_s
from edge_sdk.protocol.messages import Welcome

TICKET_BYTES = 16
_FIRST_RETRY_S = 2.0
_TRIES_ON_A_TICKET = 2
_RESTART_GAP_S = 1.0  # bounds the traffic that replayed roll calls can cause


class HeartbeatTimer:
    """A gateway introduces itself, is given a ticket, and spends it on a heartbeat for the next.

    When heartbeats go unanswered it introduces itself again, since the coordinator may have
    been replaced.

    Attributes:
        admitted: The ticket came from the coordinator, and is not the gateway's own challenge.
        heard: The coordinator has accepted a heartbeat and has not fallen silent since.
        revocations: The number of the coordinator's revocation list.
    """

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s
        self._next, self._sent_at, self._tries, self._news = inf, -inf, 0, False
        self.ticket, self.admitted, self.heard = random(TICKET_BYTES), False, False
        self.revocations = 0

    def restart(self, now: float) -> None:
        """Introduce the gateway again, soon."""
        if self.admitted:
            self.ticket, self.admitted = random(TICKET_BYTES), False
        self._tries = min(self._tries, 1)
        self._next = min(self._next, max(now, self._sent_at + _RESTART_GAP_S))

    def hurry(self, now: float) -> None:
        """Report a change without waiting for the interval."""
        if self._tries or self._next == inf:  # one is on its way, or there is no link yet
            self._news = True
        else:
            self._next = now

    def due(self, now: float) -> bool:
        """Whether to send now. A true answer counts as a try."""
        if now < self._next:
            return False
        if self.admitted and self._tries >= _TRIES_ON_A_TICKET:
            self.ticket, self.admitted, self.heard = random(TICKET_BYTES), False, False
        self._next = now + retry_wait_s(
            self._tries, first_s=_FIRST_RETRY_S, longest_s=self.interval_s
        )
        self._sent_at, self._tries = now, self._tries + 1
        return True

    @property
    def holds_ticket(self) -> bool:
        """Whether the coordinator knows `ticket`, and no heartbeat is on its way to spend it."""
        return self.admitted and not self._tries

    def awaits(self, ticket: bytes) -> bool:
        return self._tries > 0 and ticket == self.ticket

    def welcomed(self, welcome: Welcome, now: float) -> None:
        self._next = now + self.interval_s if welcome.heard and not self._news else now
        self.ticket, self.admitted, self.revocations = welcome.ticket, True, welcome.revocations
        self.heard, self._tries, self._news = self.heard or welcome.heard, 0, False
