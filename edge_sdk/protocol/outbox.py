"""Sends a gateway's reports of shared incidents, one at a time."""

from nacl.utils import random

from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.channel import Channel
from edge_sdk.protocol.envelope import Envelope, Kind
from edge_sdk.protocol.heartbeat import TICKET_BYTES, HeartbeatTimer
from edge_sdk.protocol.messages import IncidentReport, Receipt
from edge_sdk.trust.refusal import require


class Outbox:
    """Holds one incident report, and resends it until the coordinator's receipt arrives.

    Neither can be replayed: the report carries the coordinator's current ticket, and a random
    challenge that the receipt must repeat.
    """

    def __init__(self, channel: Channel, timer: HeartbeatTimer) -> None:
        self._channel, self._timer = channel, timer
        self._report: IncidentReport | None = None
        self._challenge = self._last_ticket = b""
        self._resend = Backoff(0, first_s=0, longest_s=0)

    def put(self, report: IncidentReport) -> None:
        self._report, self._challenge, self._last_ticket = report, random(TICKET_BYTES), b""

    def tick(self, now: float) -> list[bytes]:
        ticket = self._timer.ticket
        if self._report is None or not self._timer.holds_ticket:
            return []
        if ticket != self._last_ticket:
            self._last_ticket, self._resend = ticket, Backoff(now, first_s=5, longest_s=600)
        elif not self._resend.due(now):
            return []
        return [self._channel.write(Kind.REPORT, self._report, group=ticket + self._challenge)]

    def on_receipt(self, message: Envelope) -> Receipt:
        awaited = self._report and message.header.group == self._challenge
        require(awaited, "a receipt for no report", "stale")
        receipt = message.read(self._channel.box, Receipt)
        self._report = None
        return receipt
