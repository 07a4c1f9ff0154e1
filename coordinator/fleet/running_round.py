"""One round, from its invitations to its result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.fleet.planning import RoundPlanner
from coordinator.fleet.session_table import SessionTable
from coordinator.fleet.sessions import GatewaySession
from coordinator.fleet.transfers import ChunkedTransfer
from coordinator.training.round_result import Choose, GatewayCost, RoundResult
from edge_sdk.errors import FleetError
from edge_sdk.protocol.backoff import Backoff
from edge_sdk.protocol.envelope import Envelope, Kind, Outgoing
from edge_sdk.protocol.messages import (
    LABELS,
    MAX_COHORT,
    STAGES,
    Invitation,
    Need,
    RoundDescription,
    SyncState,
)
from edge_sdk.protocol.secagg_server import SecAggServer
from edge_sdk.protocol.tasks import Task
from edge_sdk.trust.encoding import encode
from edge_sdk.trust.refusal import RefusedError, require


@dataclass(frozen=True)
class RoundRequest:
    """The arguments of `Rounds.run`. Raises `FleetError` if one is out of range."""

    task: Task
    invited: Sequence[str]
    group_size: int
    deadline_s: float
    stage_deadline_s: float
    choose: Choose | None = None

    def __post_init__(self) -> None:
        if not 2 <= self.group_size <= MAX_COHORT:
            raise FleetError(f"a group has 2 to {MAX_COHORT} gateways, not {self.group_size}")
        if not (0 < self.deadline_s <= 1e6 and 0 < self.stage_deadline_s <= 1e6):
            raise FleetError("a deadline must be above 0 and at most 1,000,000 seconds")


class RunningRound:
    """Sends the task, passes the answers to secure aggregation, and counts each gateway's bytes."""

    def __init__(
        self, sessions: SessionTable, number: int, request: RoundRequest, now: float
    ) -> None:
        registry, task, head = sessions.registry, request.task, sessions.registry.ledger.head
        self.number, self._sessions, self._kind = number, sessions, task.kind
        self._began, self._ledger_size = now, head.size
        self._up, self._down = Counter[str](), Counter[str]()
        self._transfer = ChunkedTransfer(registry.identity, number, encode(task), self._invitation)
        self._announcement = RoundDescription(
            registry.identity.epoch,
            number,
            self._transfer.blob,
            float(request.deadline_s + len(STAGES) * request.stage_deadline_s),
            head.note,
            registry.trust.revocations.number,
        )
        # Sums of labels are compared from one poll to the next, so their groups must not vary.
        turn = 0 if task.kind == LABELS else number
        self._planner = RoundPlanner(
            turn, request.group_size, sessions.heartbeats(), registry.partners, sessions.revoked()
        )
        self._invited = list(dict.fromkeys(request.invited))
        if request.choose:
            self._invited = self._planner.invite(self._invited, task.kind, request.choose)
        self._remind = Backoff.within(now, request.deadline_s, recipients=len(self._invited))
        self.aggregation = SecAggServer(
            registry.identity,
            self._announcement,
            task,
            self._invited,
            now,
            arrange=self._planner.arrange,
            deadline_s=request.deadline_s,
            stage_deadline_s=request.stage_deadline_s,
        )

    def invite(self, now: float) -> list[Outgoing]:
        outgoing = []
        for name in self._invited:
            try:
                session, takes = self._sessions.of(name), self._planner.takes(name, self._kind)
                require(takes, f"declined: it takes no {self._kind} task for now")
                outgoing += self._sent(self._transfer.send(session))
            except RefusedError as error:
                outgoing += self.drop(name, str(error), now)
        return outgoing

    def on_answer(self, message: Envelope, session: GatewaySession, now: float) -> list[Outgoing]:
        self._up[session.name] += len(message.wire)
        if session.name in self.aggregation.awaited:
            size = max(self._ledger_size, session.sync_state.ledger_size)
            session.sync_state = SyncState(self._announcement.revocations, size)
        return self._sent(self.aggregation.receive(message, session.certificate, session.box, now))

    def offers(self, blob: bytes, name: str) -> bool:
        """Whether this is the hash of the task, and the gateway has yet to answer it."""
        return name in self.aggregation.awaited and blob == self._transfer.blob.sha256

    def on_need(self, message: Envelope, session: GatewaySession) -> list[Outgoing]:
        outgoing = self._transfer.resend(session, message.read(session.box, Need))
        self._up[session.name] += len(message.wire)
        return self._sent(outgoing)

    def drop(self, name: str, reason: str, now: float) -> list[Outgoing]:
        return self._sent(self.aggregation.drop(name, reason, now))

    def tick(self, now: float) -> list[Outgoing]:
        outgoing = self.aggregation.tick(now)
        return self._sent(outgoing + (self._reminders() if self._remind.due(now) else []))

    def unanswered(self) -> list[Outgoing]:
        """Every invitation and request that is still unanswered, to send again."""
        return self._sent(self._reminders() + self.aggregation.requests())

    def result(self, now: float) -> RoundResult:
        it, seconds = self.aggregation, now - self._began
        costs = {
            name: GatewayCost(self._up[name], self._down[name], it.stage_seconds(name))
            for name in self._invited
        }
        return RoundResult(
            self.number, it.sums, seconds, costs, it.left_out, it.timed_out, it.partners
        )

    def _invitation(self, session: GatewaySession, chunks_follow: bool) -> Outgoing:
        body = Invitation(self._announcement, session.catch_up(self._ledger_size), chunks_follow)
        return session.seal_message(Kind.INVITATION, self.number, b"", body)

    def _reminders(self) -> list[Outgoing]:
        sessions = (self._sessions.open[name] for name in self.aggregation.awaited)
        return [self._transfer.remind(session) for session in sessions]

    def _sent(self, outgoing: list[Outgoing]) -> list[Outgoing]:
        for name, wire in outgoing:
            self._down[name] += len(wire)
        return outgoing
