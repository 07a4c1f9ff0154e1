"""Puts a fleet of real processes through mishaps, and watches the coordinator's memory."""

import random
import re
import resource
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.ward import ward_flows
from edge_sdk.errors import FleetError
from edge_sdk.features.extract import Extractor
from edge_sdk.flows import FLOWS
from edge_sdk.learn.site import Site
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.connection import down_topic, up_topic
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.envelope import Header, Kind
from edge_sdk.protocol.member import Member
from edge_sdk.protocol.member_state import VolatileStore
from edge_sdk.protocol.messages import STAGES
from edge_sdk.service.key_files import load_identity
from edge_sdk.trust.identity import Authority
from tests.faults.processes import FLEET, ProcessFleet
from tests.faults.relay import Relay, RelayedMessage
from tests.faults.scenarios import CALM, Mishap

_TRIES_TO_RECOVER = 3


class Ordeal:
    """Trains a first release in peace, lets one round run at a time, and then trains a second.

    Args:
        deadlines: Settings to replace the defaults, for which every silent gateway is waited.
    """

    def __init__(self, fleet: ProcessFleet, *, deadlines: str = "") -> None:
        self._fleet, self._deadlines, self._rng = fleet, deadlines, random.Random(0)
        self._mishap, self._stepping, self._number = CALM, False, 0
        self._silent: dict[str, Kind] = {}
        self._last_silent: set[str] = set()
        self._heard: dict[str, list[RelayedMessage]] = {"round": [], "bundle": []}
        self._begun, self._struck = threading.Event(), threading.Event()
        self._blow: Callable[[], object] | None = None

    def run(self, mishaps: Sequence[Mishap], say: Callable[[str], object] = bool) -> dict[str, Any]:
        """Raises `FleetError` if a mishap ends otherwise than it should, or the record is wrong."""
        fleet, outcomes = self._fleet, {}
        with Relay(fleet.port, self._fate) as self._relay:
            self._configure(rounds=4)
            newcomers = [name for it in mishaps if it.blow == "join" for name in self._victims(it)]
            self._members = [name for name in fleet.gateways if name not in newcomers]
            fleet.start(*self._members)
            fleet.until("the gateways to start", lambda: all(map(fleet.status, self._members)))
            fleet.start("coordinator", "broker")
            fleet.wait_for_release(1)
            self._old_bundle, self._stepping = list(self._heard["bundle"]), True
            self._restart(rounds=1000)
            fleet.api("train", "POST")
            self._round(CALM)  # the survey
            for mishap in mishaps:
                outcomes[mishap.name] = self._suffer(mishap)
                say(f"{mishap.name}: {outcomes[mishap.name]}")
            steps = [each["step"] for each in self._rounds() if each["run"] == 2 and each["step"]]
            if steps != list(range(1, len(steps) + 1)):
                raise FleetError(f"training skipped or repeated a step: {steps}")
            self._stepping = False
            self._restart(rounds=len(steps))
            fleet.api("resume", "POST")
            fleet.wait_for_release(2)
            outcomes["an old bundle"] = self._replay_old_bundle()
            fleet.check_detection(fleet.gateways)
            second = fleet.api("releases/2")["state"]
            return outcomes | {"second_release": second, "sums_found_true": fleet.check_record()}

    def _configure(self, rounds: int) -> None:
        schedule = f"retry_s = 0.5\n{self._deadlines}"
        training = f"rounds = {rounds}\nper_round = 100\nlocal.steps = 100"
        least = f"min_gateways = {max(len(self._fleet.gateways) - 1, 3)}"
        settings = f"[schedule]\n{schedule}\n{least}\n[training]\n{training}"
        self._fleet.configure(settings, port=self._relay.port)

    def _restart(self, rounds: int) -> None:
        self._fleet.api("pause", "POST")
        self._fleet.kill("coordinator")
        self._configure(rounds)
        self._fleet.start("coordinator")
        self._wait_for_all()

    def _suffer(self, mishap: Mishap) -> str:
        fleet, before = self._fleet, self._refused(mishap.counted)
        connections = self._relay.connections
        ids = [self._round(mishap) for _ in range(mishap.rounds)]
        if mishap.quirk == "slow" and self._relay.connections > connections + bool(mishap.blow):
            raise FleetError(f"{mishap.name}: a connection was dropped")
        calm = (fleet.api(f"rounds/{self._round(CALM)}") for _ in range(_TRIES_TO_RECOVER))
        if not any(each["participants"] == len(self._members) for each in calm):
            raise FleetError(f"{mishap.name}: the fleet did not recover")

        rounds = [fleet.api(f"rounds/{id_}") for id_ in ids]
        finished = [each["participants"] for each in rounds if each["state"] == "finished"]
        parts = [part for each in rounds for part in (each["gateways"] or {}).values()]
        reasons = {part["left_out"] for part in parts} or {each["problem"] for each in rounds}
        outcome = f"{len(finished)} of {len(rounds)} finished"
        if finished:
            outcome += f", with {sum(finished) / len(finished):.3g} gateways"
        counted = self._refused(mishap.counted) - before
        if mishap.counted:
            outcome += f"; {counted} counted as {mishap.counted}"
        outcome = "; ".join([outcome, *sorted(reasons - {""})])
        if (
            len(finished) < mishap.finishes * len(rounds)
            or not all(each["state"] == "finished" or each["problem"] for each in rounds)
            or mishap.says not in outcome
            or (mishap.counted and not counted)
        ):
            raise FleetError(f"{mishap.name}: {outcome}")
        return outcome

    def _round(self, mishap: Mishap) -> int:
        """Let the paused fleet run one round under a mishap. Returns the round's id."""
        fleet, victims = self._fleet, self._victims(mishap)
        with self._quirk(mishap.quirk, victims):
            self._wait_for_all()
            # Nobody is silent twice running, which would make it sit out the rest of the run.
            able = sorted(set(self._members) - self._last_silent)
            chosen = self._rng.sample(able, round(mishap.silent * len(self._members)))
            stages = [mishap.stage] if mishap.stage else list(STAGES)[1:]
            self._silent = {name: STAGES[self._rng.choice(stages)][1] for name in chosen}
            self._last_silent = set(chosen)
            replay, self._heard["round"] = self._heard["round"], []
            self._blow = (lambda: self._strike(mishap, victims, replay)) if mishap.blow else None
            self._begun.clear()
            self._struck.clear()
            id_: int = fleet.api("rounds?limit=1")[0]["id"] + 1
            self._mishap, self._relay.bytes_a_s = mishap, mishap.bytes_a_s
            fleet.api("resume", "POST")
            fleet.until("a round", (self._struck if mishap.blow else self._begun).is_set)
            if mishap.blow in ("kill", "fill"):
                fleet.check_detection([it for it in self._members if it in fleet.processes])
            fleet.start(*{"broker", "coordinator", *self._members} - fleet.processes.keys())
            fleet.until("the round to end", lambda: fleet.api("status")["activity"] == "paused")
            if mishap.blow == "fill":
                self._limit_files(victims, resource.RLIM_INFINITY)
            self._mishap, self._relay.bytes_a_s, self._silent = CALM, CALM.bytes_a_s, {}
        return id_

    def _fate(self, message: RelayedMessage, header: Header) -> list[float]:
        mishap, kind, rng = self._mishap, header.kind, self._rng
        is_delivery = kind in (Kind.RELEASE, Kind.BLOB) and not self._stepping
        self._heard["bundle" if is_delivery else "round"].append(message)
        if kind is Kind.INVITATION and header.number > self._number:
            self._number, self._heard["bundle"] = header.number, []
            if self._stepping:
                self._fleet.api("pause", "POST")
                self._begun.set()
        due = mishap.stage and kind is STAGES[mishap.stage][0] and self._begun.is_set()
        if due and (blow := self._blow):
            self._blow = None
            blow()
            self._struck.set()
        silenced = self._silent.get(header.sender, Kind.WELCOME) <= kind <= Kind.DECLINE
        copies = 0 if silenced or rng.random() < mishap.lost else 1 + (rng.random() < mishap.twice)
        return [rng.random() if n or rng.random() < mishap.late else 0 for n in range(copies)]

    def _strike(self, mishap: Mishap, victims: list[str], replay: list[RelayedMessage]) -> None:
        fleet, first = self._fleet, self._members[0]
        match mishap.blow:
            case "kill":
                fleet.kill(*victims)
            case "cut":
                fleet.kill(*victims)
                self._tear()
            case "fill":
                self._limit_files(victims, 0)
            case "join":
                self._members += victims
            case "revoke":
                fleet.fedward("fleet", "revoke", *victims)
                self._members = [name for name in self._members if name not in victims]
            case "stranger":
                (hello,) = Member(Authority.create(FLEET).enrol(first), VolatileStore()).connected(
                    0
                )
                assert isinstance(hello, bytes)
                self._relay.inject(RelayedMessage(up_topic(FLEET, first), hello))
            case "replay":
                self._relay.inject(*replay)
            case "oversize":
                topics = up_topic(FLEET, first), down_topic(FLEET, first)
                sizes = 200_000, 5_000_000  # at the second, a party hangs up
                self._relay.inject(*(RelayedMessage(it, bytes(n)) for n in sizes for it in topics))

    def _victims(self, mishap: Mishap) -> list[str]:
        names = self._fleet.gateways
        groups = {
            "a third": names[: -(-len(names) // 3)],
            "one": names[-1:],
            "all": ["broker", "coordinator", *names],
        }
        return groups.get(mishap.who, [mishap.who])

    @contextmanager
    def _quirk(self, quirk: str, victims: list[str]) -> Iterator[None]:
        folder = self._fleet.folder
        # A newcomer finds the round still running because the others are slow.
        names = self._members[:1] if quirk == "slow" else victims
        labelled = [folder / "labelled" / name for name in names if quirk == "no rows"]
        files = [folder / f"{name}.quirk" for name in names if quirk]
        for path in files:
            path.write_text(quirk)
        for path in labelled:
            path.rename(path.with_suffix(".away"))
        yield
        for path in labelled:
            path.with_suffix(".away").rename(path)
        for path in files if quirk != "1970" else ():
            path.write_text("")

    def _limit_files(self, names: list[str], size: int) -> None:
        """At 0, every write to a file fails, as on a full disk."""
        for name in names:
            limit = size, resource.RLIM_INFINITY
            resource.prlimit(self._fleet.processes[name].pid, resource.RLIMIT_FSIZE, limit)

    def _tear(self) -> None:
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
            with _copy_of(database := fleet.folder / "state" / name / "gateway.db") as (
                copy,
                scratch,
            ):
                # A cache this small spills pages into the file before they are committed.
                copy.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM record")
                copy.execute("INSERT INTO state VALUES ('', zeroblob(100000))")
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
        """Until each has been heard anew, as one that missed a round must be."""
        fleet, began = self._fleet, time.monotonic()

        def all_heard() -> bool:
            ago = time.monotonic() - began
            fresh = {
                it["name"] for it in fleet.api("gateways") if 0 < (it["silent_s"] or 0) < ago - 0.2
            }
            return fresh >= set(self._members)

        fleet.until("every gateway's heartbeat", all_heard)

    def _refused(self, reason: str) -> int:
        """By the coordinator and the gateways, all told."""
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


def memory_over(fleet: ProcessFleet, rounds: int) -> dict[str, float]:
    """The coordinator's resident megabytes after each fifth of a run. Gateways are threads here."""
    fleet.configure(
        f"[schedule]\nretry_s = 0.5\n[training]\nrounds = {2 * rounds}\nlocal.steps = 1"
    )
    fleet.start("broker", "coordinator")
    broker, resident = Broker.parse(f"mqtt://127.0.0.1:{fleet.port}"), {}
    with ExitStack() as stack:
        for seed, name in enumerate(fleet.gateways):
            ward = ward_flows(2000, seed)
            site = Site(FLOWS, Extractor(FLOWS).extract(ward).cells, ward["label"])
            identity = load_identity(fleet.folder / "keys" / name, "gateway")
            stack.enter_context(
                Participant(identity, broker, work=site.work, on_release=lambda _: None)
            )
        for fifth in range(1, 6):
            _wait_for_round(fleet, done := rounds * fifth // 5)
            status = Path(f"/proc/{fleet.processes['coordinator'].pid}/status").read_text()
            if not (found := re.search(r"VmRSS:\s*(\d+)", status)):
                raise FleetError("the coordinator has ended")
            resident[f"after_{done}_rounds"] = int(found[1]) * 1024 / 1e6
    return resident


def _wait_for_round(fleet: ProcessFleet, number: int) -> None:
    fleet.until(f"round {number}", lambda: fleet.api(f"rounds/{number + 1}"), 60 + number)
