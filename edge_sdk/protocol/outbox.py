"""A gateway's one report in flight, which it repeats until the coordinator has stored it."""

from nacl.utils import random

from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.channel import Channel
from edge_sdk.protocol.envelope import Envelope, Kind
from edge_sdk.protocol.heartbeat import TICKET_BYTES, HeartbeatTimer
from edge_sdk.protocol.messages import IncidentReport, Receipt
from edge_sdk.trust.refusal import require


class Outbox:
    """Each side has the other's word that a message is fresh. A report bears the coordinator's
    current ticket, and a challenge that only its receipt repeats."""

    def __init__(self, channel: Channel, pulse: HeartbeatTimer) -> None:
        self._channel, self._pulse = channel, pulse
        self._report: IncidentReport | None = None
        self._challenge = self._sent_on = b""
        self._again = Backoff(0, first_s=0, longest_s=0)

    def put(self, report: IncidentReport) -> None:
        self._report, self._challenge, self._sent_on = report, random(TICKET_BYTES), b""

    def tick(self, now: float) -> list[bytes]:
        ticket = self._pulse.ticket
        if self._report is None or not self._pulse.holds_ticket:
            return []
        if ticket != self._sent_on:
            self._sent_on, self._again = ticket, Backoff(now, first_s=5, longest_s=600)
        elif not self._again.due(now):
            return []
        return [self._channel.write(Kind.REPORT, self._report, group=ticket + self._challenge)]

    def on_receipt(self, message: Envelope) -> Receipt:
        awaited = self._report and message.header.group == self._challenge
        require(awaited, "a receipt for no report", "stale")
        receipt = self._channel.read(message, Receipt)
        self._report = None
        return receipt
