"""The coordinator daemon: it builds the parts, and drives them from two threads."""

import logging
import secrets
import signal
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from coordinator.fleet.embedded_broker import embedded_broker
from coordinator.fleet.mqtt import Rounds
from coordinator.fleet.presence import PresenceTable
from coordinator.releases.monitor import FleetMonitor
from coordinator.releases.policy import FleetPolicy
from coordinator.releases.rollout import Rollout
from coordinator.review.cases import Cases
from coordinator.review.forwarding import CaseForwarder
from coordinator.scheduling.round_log import RoundLog
from coordinator.scheduling.scheduler import Scheduler
from coordinator.settings import CoordinatorSettings, read_token
from coordinator.store.accounts import Accounts
from coordinator.store.database import CoordinatorDatabase
from coordinator.store.inventories import Inventories
from coordinator.store.ledger import Ledger
from coordinator.store.records import Roll
from coordinator.store.run_time import RunTime
from coordinator.store.schema import open_database
from edge_sdk.errors import FedwardError
from edge_sdk.mqtt import reconnection
from edge_sdk.mqtt.broker import Broker, broker_of
from edge_sdk.protocol.backoff import retry_wait_s
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import load_confirmations, load_identity, load_revocations
from edge_sdk.service.workers import Worker
from edge_sdk.storage import lock_folder, write_atomically
from edge_sdk.text import printable

log = logging.getLogger(__name__)

_LONGEST_WAIT_S = 3600
_BROKER_GRACE_S = 3  # without the embedded broker, before it is started again
_STALLED_S = 60

_Part = Literal[
    "keys",
    "presence",
    "releases",
    "review queue",
    "embedded broker",
    "rounds",
    "upkeep",
    "scheduler",
]


class _Problem(NamedTuple):
    text: str
    in_storage: bool


class Service:
    """Runs the fleet for as long as its `with` block lasts. Any thread may use its parts.

    Entering raises `FedwardError` if the keys, the state or the broker's settings are unusable.
    It waits for neither the broker nor the gateways.

    Attributes:
        token: The web server's shared token, which is an operator's.
        broker: Where gateways on this machine can connect.
    """

    def __init__(self, settings: CoordinatorSettings) -> None:
        self.settings = settings
        self.identity = load_identity(settings.keys, "coordinator")
        self._problems: dict[_Part, _Problem] = {}
        self._stopping = threading.Event()
        self._embedded = ExitStack()
        self._tick_s = min(settings.schedule.retry_s / 5, 1)
        self._ticked_at = time.monotonic()
        self._restart_broker_at = self._ticked_at + _BROKER_GRACE_S
        self._failures, self._retry_at = 0, 0.0
        self._retry_conditions: object = None

    def __enter__(self) -> "Service":
        settings, identity = self.settings, self.identity
        with ExitStack() as stack:
            stack.enter_context(lock_folder(settings.state, "coordinator"))
            stack.enter_context(self._embedded)
            self.token = _token(settings.token_file)
            proxy = settings.web.proxy
            self.proxy_secret = read_token(proxy.secret_file) if proxy else ""
            path = settings.database
            ledger = Ledger(stack.enter_context(closing(open_database(path))), identity)
            self.broker = self._open_broker()
            self.database = stack.enter_context(closing(CoordinatorDatabase(ledger, path)))
            self.accounts = stack.enter_context(closing(Accounts(ledger, path)))
            self.policy = policy = FleetPolicy(settings, self.database)
            self.cases = stack.enter_context(closing(Cases(ledger, path, lambda: policy.budget)))
            self.inventories = stack.enter_context(closing(Inventories(ledger, path)))
            self.run_time = RunTime(ledger)
            self.rounds = Rounds(identity, self.broker, ledger, self.cases, self.inventories)
            self._forwarders = [
                stack.enter_context(CaseForwarder(self.cases, s)) for s in settings.sinks
            ]
            self.presence = PresenceTable(time.monotonic(), self.database.get(Roll) or Roll())
            self.monitor = FleetMonitor(self.presence, self.database, time.monotonic())
            self.rollout = Rollout(
                settings, identity, self.rounds, self.database, self.presence, self.policy
            )
            self.round_log = RoundLog(
                self.rounds, identity.epoch, settings.schedule, self.database, self.presence
            )
            self.scheduler = Scheduler(
                settings, self.database, self.presence, self.round_log, self.rollout, self.policy
            )
            stack.callback(self._save_presence)
            # Only leaving `rounds` ends a round in progress, so the threads are joined after that.
            threads = stack.enter_context(ExitStack())
            stack.enter_context(self.rounds)
            stack.callback(self._stopping.set)
            self._maintain()
            threads.enter_context(self._repeating("upkeep", self._maintain))
            threads.enter_context(self._repeating("scheduler", self._run_scheduler))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def problems(self) -> dict[str, str]:
        """What is failing now, by the part that fails. Each part retries by itself."""
        problems: dict[str, str] = {part: it.text for part, it in self._problems.copy().items()}
        if sinks := "; ".join(problem for each in self._forwarders for problem in each.problems):
            problems["sinks"] = printable(sinks)
        if broker := self.rounds.problem:
            problems["broker"] = printable(broker)
        if (stalled_s := self.stalled_s) >= _STALLED_S:
            problems["upkeep"] = f"stalled: gateways' states are {stalled_s:,.0f} s out of date"
        return problems

    @property
    def healthy(self) -> bool:
        """Failed rounds do not count against the coordinator, unless its database is the cause."""
        rounds = self._problems.get("rounds")
        failing = self.problems.keys() - {"rounds"} or (rounds and rounds.in_storage)
        return not failing

    @property
    def resting(self) -> bool:
        """Whether the fleet could work, and no work is due."""
        return self.scheduler.resting and not self.rounds.problem

    @property
    def activity(self) -> str:
        """What the fleet is doing, or why it is not, in one line."""
        if self.rounds.problem:
            return "waiting for the broker"
        if (wait_s := self._retry_at - time.monotonic()) > 0:
            return f"{self.scheduler.activity}: failed, and is tried again in {wait_s:,.0f} s"
        return self.scheduler.activity

    @property
    def stalled_s(self) -> float:
        return time.monotonic() - self._ticked_at

    def _open_broker(self) -> Broker:
        it = self.settings.broker
        if it.url:
            files = {"ca_file": it.ca_file, "cert_file": it.cert_file, "key_file": it.key_file}
            return broker_of(it.url, self.settings.keys, self.identity, **files)
        # A daemon blocks SIGTERM, and a child that inherited that would ignore being stopped.
        blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        try:
            return self._embedded.enter_context(embedded_broker(it.listen, it.port))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _maintain(self) -> bool:
        now = time.monotonic()
        elapsed, self._ticked_at = now - self._ticked_at, now
        with self._attempt("keys"):
            self.rounds.revoke(load_revocations(self.settings.keys))
            self.rounds.registry.confirm(load_confirmations(self.settings.keys))
        with self._attempt("releases"):
            self.presence.update(self.rounds.gateways(), now)
            self.monitor.count()
            self.rollout.tick(elapsed)
        with self._attempt("presence"):
            self.monitor.save_if_due(now)
        with self._attempt("review queue"):
            if self.run_time.advance(elapsed):
                self.cases.expire(self.run_time)
                self.inventories.expire(self.run_time)
        with self._attempt("embedded broker"):
            if self.settings.broker.url or not self.rounds.problem:
                self._restart_broker_at = now + _BROKER_GRACE_S
            elif now > self._restart_broker_at:
                log.warning("the embedded broker does not answer, and is started again")
                self._restart_broker_at = now + _BROKER_GRACE_S
                self._embedded.close()
                self._open_broker()
                # The connection has been backing off, and may not try the new broker for this long.
                self._restart_broker_at += reconnection.LONGEST_WAIT_S
        return False

    def _save_presence(self) -> None:
        with self._attempt("presence"):
            self.monitor.save()

    def _run_scheduler(self) -> bool:
        # A new gateway or a change of policy may fix a failure, so it ends the wait.
        conditions = self.presence.arrived_at, self.policy.controls
        if conditions != self._retry_conditions:
            self._retry_conditions, self._retry_at = conditions, 0
        if self.rounds.problem or time.monotonic() < self._retry_at:
            return False
        with self._attempt("rounds"):
            worked = self.scheduler.step()
            if worked:
                self._failures = 0
            return worked
        first_s = self.settings.schedule.retry_s
        wait_s = retry_wait_s(self._failures, first_s=first_s, longest_s=_LONGEST_WAIT_S)
        self._failures, self._retry_at = self._failures + 1, time.monotonic() + wait_s
        return False

    @contextmanager
    def _attempt(self, part: _Part) -> Iterator[None]:
        """An error in the block becomes the part's problem, until a block ends without one."""
        try:
            yield
        except Exception as error:
            expected = isinstance(error, FedwardError | sqlite3.Error | OSError)
            in_storage = isinstance(error, sqlite3.Error)
            place = f"{self.settings.database}: " if in_storage else ""
            text = printable(f"{place}{error}" if expected else repr(error))
            if (text, in_storage) != self._problems.get(part) and not self._stopping.is_set():
                log.warning("%s", text, exc_info=not expected)
            self._problems[part] = _Problem(text, in_storage)
        else:
            self._problems.pop(part, None)

    def _repeating(self, name: _Part, step: Callable[[], bool]) -> Worker:
        """A thread that calls `step`, and pauses whenever that had nothing to do."""

        def attempt() -> float:
            with self._attempt(name):
                if not self._stopping.is_set() and step():
                    return 0
            return self._tick_s

        return Worker(name, attempt, Health())


def _token(path: Path) -> str:
    if not path.exists():
        write_atomically(path, f"{secrets.token_urlsafe()}\n".encode())
    return read_token(path)
