"""Runs a fleet of real processes through fault scenarios, and checks each outcome."""

import random
import resource
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from edge_sdk.errors import FleetError
from edge_sdk.mqtt.connection import down_topic, up_topic
from edge_sdk.protocol.envelope import Header, Kind
from edge_sdk.protocol.member import Member
from edge_sdk.protocol.member_state import VolatileStore
from edge_sdk.protocol.messages import STAGES
from edge_sdk.trust.identity import Authority
from tests.faults.processes import FLEET, ProcessFleet
from tests.faults.relay import Relay, RelayedMessage
from tests.faults.scenarios import NO_FAULT, FaultScenario

_TRIES_TO_RECOVER = 3


class FaultRunner:
    """Trains a release without faults, then a second one round at a time under the scenarios.

    Args:
        deadlines: Settings that shorten the wait for silent gateways.
    """

    def __init__(self, fleet: ProcessFleet, *, deadlines: str = "") -> None:
        self._fleet, self._deadlines, self._rng = fleet, deadlines, random.Random(0)
        self._scenario, self._stepping, self._number = NO_FAULT, False, 0
        self._silent: dict[str, Kind] = {}
        self._last_silent: set[str] = set()
        self._captured: dict[str, list[RelayedMessage]] = {"round": [], "bundle": []}
        self._begun, self._injected = threading.Event(), threading.Event()
        self._pending_fault: Callable[[], object] | None = None

    def run(
        self, scenarios: Sequence[FaultScenario], report: Callable[[str], object] = bool
    ) -> dict[str, Any]:
        """Raises `FleetError` if a scenario's outcome, a sum or the ledger is wrong."""
        fleet, outcomes = self._fleet, {}
        with Relay(fleet.port, self._delays) as self._relay:
            self._configure(rounds=3)
            newcomers = [
                name for it in scenarios if it.fault == "join" for name in self._targets(it)
            ]
            self._members = [name for name in fleet.gateways if name not in newcomers]
            fleet.start(*self._members)
            fleet.until("the gateways to start", lambda: all(map(fleet.status, self._members)))
            fleet.start("coordinator", "broker")
            fleet.wait_for_release(1)
            self._old_bundle, self._stepping = list(self._captured["bundle"]), True
            self._restart(rounds=1000)
            fleet.api("train", "POST")
            self._round(NO_FAULT)  # the survey
            for scenario in scenarios:
                outcomes[scenario.name] = self._run_scenario(scenario)
                report(f"{scenario.name}: {outcomes[scenario.name]}")
            steps = [each["step"] for each in self._rounds() if each["run"] == 2 and each["step"]]
            if steps != list(range(1, len(steps) + 1)):
                raise FleetError(f"training skipped or repeated a step: {steps}")
            self._stepping = False
            # The learning rate has not decayed yet, and at the full rate the L1 penalty can clear
            # the first layer. The run therefore continues for as many rounds again.
            self._restart(rounds=2 * len(steps))
            fleet.api("resume", "POST")
            fleet.wait_for_release(2)
            outcomes["an old bundle"] = self._replay_old_bundle()
            fleet.check_detection(fleet.gateways)
            second = fleet.api("releases/2")["state"]
            return outcomes | {
                "second_release": second,
                "sums_found_true": fleet.check_ledger_and_sums(),
            }

    def _configure(self, rounds: int) -> None:
        schedule = f"retry_s = 0.5\n{self._deadlines}"
        # With 30 steps, 3 rounds pass the gate, and a longer run halves their expected cost.
        training = f"rounds = {rounds}\nper_round = 100\nlocal.steps = 30"
        minimum = f"min_gateways = {max(len(self._fleet.gateways) - 3, 3)}"
        settings = f"[schedule]\n{schedule}\n{minimum}\n[training]\n{training}"
        self._fleet.configure(settings, port=self._relay.port)

    def _restart(self, rounds: int) -> None:
        self._fleet.api("pause", "POST")
        self._fleet.kill("coordinator")
        self._configure(rounds)
        self._fleet.start("coordinator")
        self._wait_for_all()

    def _run_scenario(self, scenario: FaultScenario) -> str:
        fleet, before = self._fleet, self._refused(scenario.refused_as)
        connections = self._relay.connections
        ids = [self._round(scenario) for _ in range(scenario.rounds)]
        if scenario.behaviour == "slow" and self._relay.connections > connections + bool(
            scenario.fault
        ):
            raise FleetError(f"{scenario.name}: a connection was dropped")
        recovery = (fleet.api(f"rounds/{self._round(NO_FAULT)}") for _ in range(_TRIES_TO_RECOVER))
        members = set(self._members)  # the partners of a revoked gateway wait for a newcomer
        whole = sum({it["name"], *it["partners"]} <= members for it in fleet.api("gateways"))
        if not any(each["participants"] == whole for each in recovery):
            raise FleetError(f"{scenario.name}: the fleet did not recover")

        rounds = [fleet.api(f"rounds/{id_}") for id_ in ids]
        finished = [each["participants"] for each in rounds if each["state"] == "finished"]
        parts = [part for each in rounds for part in (each["gateways"] or {}).values()]
        reasons = {part["left_out"] for part in parts} or {each["problem"] for each in rounds}
        outcome = f"{len(finished)} of {len(rounds)} finished"
        if finished:
            outcome += f", with {sum(finished) / len(finished):.3g} gateways"
        counted = self._refused(scenario.refused_as) - before
        if scenario.refused_as:
            outcome += f"; {counted} counted as {scenario.refused_as}"
        outcome = "; ".join([outcome, *sorted(reasons - {""})])
        if (
            len(finished) < scenario.min_finished * len(rounds)
            or not all(each["state"] == "finished" or each["problem"] for each in rounds)
            or scenario.expected_reason not in outcome
            or (scenario.refused_as and not counted)
        ):
            raise FleetError(f"{scenario.name}: {outcome}")
        return outcome

    def _round(self, scenario: FaultScenario) -> int:
        """Let the paused fleet run one round under a scenario. Returns the round's id."""
        fleet, targets = self._fleet, self._targets(scenario)
        with self._misbehaving(scenario.behaviour, targets):
            self._wait_for_all()
            # A gateway that misses two rounds in a row is excluded from the rest of the run.
            eligible = sorted(set(self._members) - self._last_silent)
            chosen = self._rng.sample(eligible, round(scenario.silent * len(self._members)))
            stages = [scenario.stage] if scenario.stage else list(STAGES)[1:]
            self._silent = {name: STAGES[self._rng.choice(stages)][1] for name in chosen}
            self._last_silent = set(chosen)
            replay, self._captured["round"] = self._captured["round"], []
            self._pending_fault = (
                (lambda: self._inject(scenario, targets, replay)) if scenario.fault else None
            )
            self._begun.clear()
            self._injected.clear()
            id_: int = fleet.api("rounds?limit=1")[0]["id"] + 1
            self._scenario, self._relay.bytes_per_s = scenario, scenario.bytes_per_s
            fleet.api("resume", "POST")
            fleet.until("a round", (self._injected if scenario.fault else self._begun).is_set)
            if scenario.fault in ("kill", "fill"):
                fleet.check_detection([it for it in self._members if it in fleet.processes])
            fleet.start(*{"broker", "coordinator", *self._members} - fleet.processes.keys())
            fleet.until("the round to end", lambda: fleet.api("status")["activity"] == "paused")
            if scenario.fault == "fill":
                self._limit_files(targets, resource.RLIM_INFINITY)
            self._scenario, self._relay.bytes_per_s, self._silent = (
                NO_FAULT,
                NO_FAULT.bytes_per_s,
                {},
            )
        return id_

    def _delays(self, message: RelayedMessage, header: Header) -> list[float]:
        scenario, kind, rng = self._scenario, header.kind, self._rng
        is_delivery = kind in (Kind.RELEASE, Kind.BLOB) and not self._stepping
        self._captured["bundle" if is_delivery else "round"].append(message)
        if kind is Kind.INVITATION and header.number > self._number:
            self._number, self._captured["bundle"] = header.number, []
            if self._stepping:
                self._fleet.api("pause", "POST")
                self._begun.set()
        due = scenario.stage and kind is STAGES[scenario.stage][0] and self._begun.is_set()
        if due and (fault := self._pending_fault):
            self._pending_fault = None
            fault()
            self._injected.set()
        silenced = self._silent.get(header.sender, Kind.WELCOME) <= kind <= Kind.DECLINE
        copies = (
            0
            if silenced or rng.random() < scenario.lost
            else 1 + (rng.random() < scenario.duplicated)
        )
        return [rng.random() if n or rng.random() < scenario.delayed else 0 for n in range(copies)]

    def _inject(
        self, scenario: FaultScenario, targets: list[str], replay: list[RelayedMessage]
    ) -> None:
        fleet, first = self._fleet, self._members[0]
        match scenario.fault:
            case "kill":
                fleet.kill(*targets)
            case "cut":
                fleet.kill(*targets)
                self._tear_commits()
            case "fill":
                self._limit_files(targets, 0)
            case "join":
                self._members += targets
            case "revoke":
                fleet.fedward("fleet", "revoke", *targets)
                self._members = [name for name in self._members if name not in targets]
            case "stranger":
                unknown = Member(Authority.create(FLEET).enrol(first), VolatileStore())
                (hello,) = unknown.connected(0)
                assert isinstance(hello, bytes)
                self._relay.inject(RelayedMessage(up_topic(FLEET, first), hello))
            case "replay":
                self._relay.inject(*replay)
            case "oversize":
                topics = up_topic(FLEET, first), down_topic(FLEET, first)
                sizes = 200_000, 5_000_000  # the larger size makes the receiver disconnect
                self._relay.inject(*(RelayedMessage(it, bytes(n)) for n in sizes for it in topics))

    def _targets(self, scenario: FaultScenario) -> list[str]:
        names = self._fleet.gateways
        groups = {
            "a third": names[: -(-len(names) // 3)],
            "half": names[len(names) // 2 :],
            "one": names[-1:],
            "all": ["broker", "coordinator", *names],
        }
        return groups.get(scenario.target, [scenario.target])

    @contextmanager
    def _misbehaving(self, behaviour: str, targets: list[str]) -> Iterator[None]:
        folder = self._fleet.folder
        # A slow member keeps the round open until the new gateway has joined.
        names = self._members[:1] if behaviour == "slow" else targets
        labelled = [folder / "labelled" / name for name in names if behaviour == "no rows"]
        files = [folder / f"{name}.behaviour" for name in names if behaviour]
        for path in files:
            path.write_text(behaviour)
        for path in labelled:
            path.rename(path.with_suffix(".away"))
        yield
        for path in labelled:
            path.with_suffix(".away").rename(path)
        for path in files if behaviour != "1970" else ():
            path.write_text("")

    def _limit_files(self, names: list[str], size: int) -> None:
        """At 0, every write to a file fails, as on a full disk."""
        for name in names:
            limit = size, resource.RLIM_INFINITY
            resource.prlimit(self._fleet.processes[name].pid, resource.RLIMIT_FSIZE, limit)

    def _tear_commits(self) -> None:
        """Leave each database as if the power had failed inside a commit that empties a table."""
        fleet, database = self._fleet, self._fleet.settings.database
        with _copy_of(database) as (copy, scratch):
            copy.execute("PRAGMA wal_autocheckpoint = 0")
            copy.execute("DELETE FROM ledger")
            log, written = Path(f"{database}-wal"), Path(f"{scratch}-wal").read_bytes()
            synced = log.read_bytes()
            # The log is reused from its start, so the commit need not be at its end.
            last = max(n for n in range(len(written)) if written[n : n + 1] != synced[n : n + 1])
            rest = self._rng.choice([synced[last:], bytes([written[last] ^ 0xFF]) * 1000])
            log.write_bytes(written[:last] + rest)
            Path(f"{database}-shm").write_bytes(self._rng.randbytes(32_768))
        for name in self._members:
            database = fleet.folder / "state" / name / "gateway.db"
            with _copy_of(database) as (copy, scratch):
                # A cache this small spills pages into the file before they are committed.
                copy.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM record")
                copy.execute("INSERT INTO state (key, value) VALUES ('', zeroblob(100000))")
                shutil.copy(f"{scratch}-journal", f"{database}-journal")
                database.write_bytes(scratch.read_bytes()[:-1000])

    def _replay_old_bundle(self) -> str:
        fleet, name = self._fleet, self._members[0]
        before = fleet.status(name)
        theirs = [it for it in self._old_bundle if it.topic == down_topic(FLEET, name)]
        self._relay.inject(*theirs)
        stale = before["refused"].get("stale", 0) + len(theirs)
        fleet.until("its refusal", lambda: fleet.status(name)["refused"].get("stale", 0) >= stale)
        if not theirs or fleet.status(name)["detectors"] != before["detectors"]:
            raise FleetError("an old bundle was not refused")
        return f"{len(theirs)} counted as stale; release {before['detectors']['fleet']} still runs"

    def _wait_for_all(self) -> None:
        """Wait for a new heartbeat from each gateway: one that missed a round needs it."""
        fleet, began = self._fleet, time.monotonic()

        def all_sent_heartbeats() -> bool:
            ago = time.monotonic() - began
            fresh = {
                it["name"] for it in fleet.api("gateways") if 0 < (it["silent_s"] or 0) < ago - 0.2
            }
            return fresh >= set(self._members)

        fleet.until("every gateway's heartbeat", all_sent_heartbeats)

    def _refused(self, reason: str) -> int:
        """How many messages the coordinator and the gateways have refused for `reason`."""
        if not reason:
            return 0
        parties = [self._fleet.api("status"), *map(self._fleet.status, self._fleet.gateways)]
        return sum(each["refused"].get(reason, 0) for each in parties)

    def _rounds(self) -> list[Any]:
        return list(reversed(self._fleet.api("rounds?limit=1000")))


@contextmanager
def _copy_of(database: Path) -> Iterator[tuple[sqlite3.Connection, Path]]:
    with TemporaryDirectory() as folder:
        for path in database.parent.glob(f"{database.name}*"):
            shutil.copy(path, folder)
        scratch = Path(folder, database.name)
        with closing(sqlite3.connect(scratch, isolation_level=None)) as copy:
            yield copy, scratch
