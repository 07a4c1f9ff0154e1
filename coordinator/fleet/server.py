"""The protocol's server: it passes each message to the gateway's session or to the round."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from coordinator.fleet.ports import RegistryPort, ReviewPort
from coordinator.fleet.running_round import RoundRequest, RunningRound
from coordinator.fleet.session_table import SessionTable
from coordinator.fleet.sessions import GatewaySession
from coordinator.fleet.upgrade_notice import FIRST_PROTOCOL, UpgradeNotice
from coordinator.training.round_result import RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.protocol.envelope import (
    EVERYONE,
    VERSION,
    Envelope,
    Header,
    Kind,
    OtherVersionError,
    Outgoing,
    seal,
    upgrade_advice,
)
from edge_sdk.protocol.heartbeat import TICKET_BYTES
from edge_sdk.protocol.messages import STAGES, IncidentReport, Need, Receipt
from edge_sdk.protocol.refusals import Refusals
from edge_sdk.trust.identity import Certificate, Revocations
from edge_sdk.trust.refusal import RefusedError, require

_ANSWERS = {Kind.DECLINE, *(answer for _, answer in STAGES.values())}


class ReceivedReport(NamedTuple):
    """An authentic incident report. Store it, and then call `FleetServer.report_filed`."""

    gateway: str
    report: IncidentReport
    challenge: bytes


class Newcomer(NamedTuple):
    """A certified key that the ledger lacks. Enrol it, and then call `FleetServer.enrolled`."""

    gateway: str
    certificate: Certificate
    introduction: Envelope


ServerOutput = Outgoing | ReceivedReport | Newcomer


class FleetServer:
    """It takes messages and the time, and returns messages to send and things to store.

    Args:
        answers: The review queue. Without one, reports are refused and gateways keep them.
    """

    def __init__(self, registry: RegistryPort, answers: ReviewPort | None = None) -> None:
        self._registry, self._answers = registry, answers
        self.sessions, self.refused = SessionTable(registry), Refusals("the coordinator")
        self._round: RunningRound | None = None

    def connected(self, now: float) -> list[Outgoing]:
        """The link has come up, and anything sent before may be lost."""
        return [self._roll_call(EVERYONE), *(self._round.unanswered() if self._round else ())]

    def receive(self, wire: bytes, now: float) -> Sequence[ServerOutput]:
        """Handle untrusted bytes. What is refused is counted in `refused`."""
        try:
            return self._dispatch(Envelope.parse(wire), now)
        except RefusedError as error:
            self.refused.add(error)
            if isinstance(error, OtherVersionError):
                with suppress(RefusedError):
                    return self._dispatch(Envelope.parse(wire, any_version=True), now)
            return []

    def enrolled(self, newcomer: Newcomer, now: float) -> Sequence[ServerOutput]:
        """Answer its introduction. If the registry refused it after all, that is counted."""
        try:
            return self._dispatch(newcomer.introduction, now)
        except RefusedError as error:
            self.refused.add(error)
            return []

    def report_filed(
        self, received: ReceivedReport, receipt: Receipt | None, refusals: Iterable[RefusedError]
    ) -> list[Outgoing]:
        """Count what was refused of a report, and send its receipt if it was stored."""
        for refusal in refusals:
            self.refused.add(refusal)
        if receipt is None or not (session := self.sessions.open.get(received.gateway)):
            return []
        return [session.seal_message(Kind.RECEIPT, 0, received.challenge, receipt, introduce=False)]

    def tick(self, now: float) -> list[Outgoing]:
        # A roll call prompts a heartbeat, so the gateway learns of its answers at once.
        answered = self._answers.take_gateways_to_notify() if self._answers else ()
        outgoing = [self._roll_call(name) for name in answered if name in self.sessions.open]
        if self._round:
            outgoing += self._round.tick(now)
        return outgoing + self.sessions.deliveries.reminders(now)

    def start(self, number: int, request: RoundRequest, now: float) -> list[Outgoing]:
        """Announce a round under an unused number. Call `conclude` once it has `finished`."""
        if self._round:
            raise FleetError("a round is already running")
        self._round = RunningRound(self.sessions, number, request, now)
        return self._round.invite(now)

    @property
    def finished(self) -> bool:
        return self._round is not None and self._round.aggregation.finished

    def conclude(self, now: float) -> RoundResult:
        """The finished round's result. The caller records it in the ledger."""
        finished, self._round = self._round, None
        assert finished is not None
        return finished.result(now)

    def publish(self, bundle: bytes, to: Sequence[str] | None, now: float) -> list[Outgoing]:
        """Record a release and send it to those present. The others get it when they appear."""
        self._registry.publish(bundle, to)
        return self.sessions.deliveries.update_all(self.sessions.open.values(), now)

    def revoke(self, revocations: Revocations, now: float) -> list[Outgoing]:
        """Adopt a later list. Gateways get it with the next thing that they are sent."""
        outgoing = []
        if self._registry.revoke(revocations):
            for name in self.sessions.close_revoked():
                if self._round:
                    outgoing += self._round.drop(name, f"{name} is revoked", now)
        return outgoing

    def _dispatch(self, message: Envelope, now: float) -> Sequence[ServerOutput]:
        sender, header = self.sessions.authenticate(message), message.header
        if isinstance(sender, Certificate):
            return [Newcomer(sender.name, sender, message)]
        if message.version != VERSION:
            return self._on_other_version(message, sender, now)
        if header.kind is Kind.HEARTBEAT:
            return self._on_heartbeat(message, sender, now)
        if header.kind is Kind.REPORT:
            return [self._on_report(message, sender)]
        if header.kind is Kind.NEED:
            if self._round and self._round.offers(header.group, sender.name):
                return self._round.on_need(message, sender)
            return self.sessions.deliveries.on_need(message, sender)
        require(header.kind in _ANSWERS, f"a gateway cannot send {header.kind.name}")
        if not self._round or header.number != self._round.number:
            raise RefusedError("stale", "an answer to a round that is over")
        return self._round.on_answer(message, sender, now)

    def _on_heartbeat(
        self, message: Envelope, session: GatewaySession, now: float
    ) -> list[Outgoing]:
        ticket = message.header.group
        if not message.body or ticket != session.ticket:
            if message.body:
                self.refused["stale"] += 1  # a replay, or from before a restart; both get a reply
            return [self.sessions.issue_ticket(message, session)]
        heartbeat = session.take_heartbeat(message, now)
        outgoing = self.revoke(heartbeat.revocations, now) if heartbeat.revocations else []
        waiting = bool(self._answers and self._answers.answers_for(session.name, count=1))
        return outgoing + self.sessions.welcome(session, ticket, now, answers_waiting=waiting)

    def _on_report(self, message: Envelope, session: GatewaySession) -> ReceivedReport:
        ticket, challenge = message.header.group[:TICKET_BYTES], message.header.group[TICKET_BYTES:]
        require(ticket == session.ticket, "a report on a spent ticket", "stale")
        require(self._answers, "a report, with no review queue to put it in", "unsaved")
        return ReceivedReport(session.name, message.read(session.box, IncidentReport), challenge)

    def _on_other_version(
        self, message: Envelope, session: GatewaySession, now: float
    ) -> list[Outgoing]:
        """Note which end is out of date. The roll call tells the gateway this end's version."""
        require(not session.is_online(now), "a replay from before an upgrade", "stale")
        is_first = message.version == FIRST_PROTOCOL
        if is_first and message.header.kind is Kind.NEED:
            session.sync_state = message.read(session.box, Need).sync_state
            return self._upgrade_notice.send(session)
        require(not message.body, "not an introduction")
        session.upgrade = upgrade_advice(gateway=message.version, coordinator=VERSION)
        notice = self._upgrade_notice.offer(session, now) if is_first else []
        return [self._roll_call(session.name), *notice]

    @cached_property
    def _upgrade_notice(self) -> UpgradeNotice:
        return UpgradeNotice(self._registry)

    def _roll_call(self, name: str) -> Outgoing:
        me = self._registry.identity
        call = Header(Kind.ROLL_CALL, me.epoch, 0, b"", me.name, name, 0, 1, me.certificate)
        return Outgoing(name, seal(me, call))
