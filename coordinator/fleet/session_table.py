"""Keeps a session for each gateway: it authenticates its messages and answers its heartbeats."""

from coordinator.fleet.deliveries import Deliveries
from coordinator.fleet.ports import RegistryPort
from coordinator.fleet.sessions import GatewaySession, Presence
from edge_sdk.protocol.envelope import Envelope, Kind, Outgoing
from edge_sdk.protocol.messages import Heartbeat, SyncState, Welcome
from edge_sdk.trust.identity import COORDINATOR, Certificate
from edge_sdk.trust.refusal import RefusedError, require


class SessionTable:
    """A method that is given a name or a message raises `RefusedError` if it does not pass.

    Attributes:
        open: By name, the sessions of the gateways heard or invited since the start.
    """

    def __init__(self, registry: RegistryPort) -> None:
        self.registry, self._trust = registry, registry.trust
        self.open: dict[str, GatewaySession] = {}
        self.deliveries = Deliveries(registry)

    def of(self, name: str) -> GatewaySession:
        certificate = self.registry.gateways.get(name)
        if certificate is None:
            raise RefusedError("stranger", f"{name} is not enrolled")
        self._trust.check_not_revoked(certificate)
        if name not in self.open or self.open[name].certificate is not certificate:
            self.deliveries.stop(name)  # its offers were for another key
            self.open[name] = GatewaySession(self.registry, certificate)
        return self.open[name]

    def authenticate(self, message: Envelope) -> GatewaySession | Certificate:
        """The sender's session, or its certificate if that must be enrolled first."""
        header = message.header
        require(header.recipient == COORDINATOR, "not for the coordinator", "misaddressed")
        introduces = header.kind is Kind.HEARTBEAT and not message.body
        if introduces and header.certificate:
            self._trust.check(header.certificate, "gateway")
            message.verify(header.certificate)
            if self.registry.is_new(header.certificate):
                return header.certificate
            session = self.of(header.sender)
            require(session.certificate == header.certificate, "a key since replaced", "stale")
            return session
        session = self.of(header.sender)
        message.verify(session.certificate)
        is_current = header.epoch == self.registry.identity.epoch
        require(is_current, "a message from another epoch", "stale")
        # Peers check a relayed header field by field, and refuse a roster that has extra ones.
        plain = not header.certificate and (header.kind is Kind.MASKED or header.parts == 1)
        require(plain and header.part < header.parts, "a header with stray fields", "malformed")
        return session

    def issue_ticket(self, message: Envelope, session: GatewaySession) -> Outgoing:
        """Answer an introduction, or a heartbeat whose ticket is not the current one."""
        catch_up = session.catch_up(session.sync_state.ledger_size)
        welcome = Welcome(session.ticket, False, self._trust.revocations.number, catch_up)
        ticket = message.header.group
        return session.seal_message(Kind.WELCOME, 0, ticket, welcome, introduce=not message.body)

    def welcome(
        self, session: GatewaySession, spent: bytes, now: float, *, answers_waiting: bool
    ) -> list[Outgoing]:
        """Answer the heartbeat that has just `spent` its ticket, with all that it lacks."""
        registry, heartbeat, head = self.registry, session.heartbeat, self.registry.ledger.head
        assert heartbeat is not None
        self._trust.check_not_revoked(session.certificate)
        terms = registry.terms_after(heartbeat.terms_at, head.size)
        settings = registry.settings_after(heartbeat.settings_at, head.size)
        part = registry.settings_part(heartbeat.settings_at, heartbeat.settings_from)
        note = head.note if terms or settings or heartbeat.ledger_root != head.root else ""
        size = head.size if note else session.sync_state.ledger_size
        catch_up, revocations = session.catch_up(size), self._trust.revocations.number
        confirmation = registry.confirmations.get(session.name) if heartbeat.unconfirmed else None
        welcome = Welcome(
            *(session.ticket, True, revocations, catch_up, note, answers_waiting),
            terms=terms,
            confirmation=confirmation,
            settings=settings,
            settings_part=None if catch_up.revocations else part,  # both might not fit a message
        )
        session.sync_state = SyncState(revocations, size)
        reply = session.seal_message(Kind.WELCOME, 0, spent, welcome, introduce=False)
        return [reply, *self.deliveries.update(session, now)]

    def close_revoked(self) -> list[str]:
        """Returns the names of the sessions that it closed."""
        names = [name for name, it in self.open.items() if self._trust.is_revoked(it.certificate)]
        for name in names:
            del self.open[name]
            self.deliveries.stop(name)
        return names

    def heartbeats(self) -> dict[str, Heartbeat]:
        return {name: it.heartbeat for name, it in self.open.items() if it.heartbeat}

    def revoked(self) -> set[str]:
        return {name for name, it in self.registry.gateways.items() if self._trust.is_revoked(it)}

    def presence(self, name: str, now: float) -> Presence:
        revoked = self._trust.is_revoked(self.registry.gateways[name])
        meant, session = self.registry.meant_for(name), self.open.get(name)
        upgrade = session.upgrade if session and not revoked else ""
        if not session or not (last := session.heartbeat):
            return Presence(meant, revoked, upgrade=upgrade)
        return Presence(
            meant,
            revoked,
            online=session.is_online(now),
            silent_s=now - session.heard_at,
            release=last.release,
            rejected=last.rejected,
            status=last.status,
            version=last.version,
            unconfirmed=last.unconfirmed,
            min_cohort=last.min_cohort,
            upgrade=upgrade,
        )
