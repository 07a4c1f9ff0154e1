"""What each of a site's devices normally does, and how a flow stands against that."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.absence import Absences
from edge_sdk.devices.addresses import PRIVATE_NETWORKS, HomeNetworks, Scope
from edge_sdk.devices.behaviours import (
    UPKEEP,
    Behaviour,
    Naming,
    Novelty,
    Standing,
    is_known,
    is_new,
    is_roaming,
)
from edge_sdk.devices.catalogue import Catalogue
from edge_sdk.devices.filing import FlowFiler
from edge_sdk.devices.findings import Suspect
from edge_sdk.devices.fleet_knowledge import UNCOMMON
from edge_sdk.devices.identity import DeviceEvent, KnownDevice, Stated
from edge_sdk.devices.measures import DAY, HOUR, MINUTE, FanCounters, Measurement
from edge_sdk.devices.observer import Observer
from edge_sdk.devices.one_flow import FLAGS, OneFlow
from edge_sdk.devices.running import Floats, Slots
from edge_sdk.errors import InputError
from edge_sdk.flows.announcements import Announcement
from edge_sdk.flows.flow import stack_flows
from edge_sdk.flows.layout import Batch

LEARNING_S = DAY
"""How long a device is learned, unless the settings say otherwise."""

NEW_FOR_S = 30 * DAY
"""An unanswered change stays new to the detector this long, or a beacon's first call would
excuse the rest."""

_LONGEST_STEP_S = 15 * MINUTE  # a longer gap in the feed is the sensor's, and is not counted
_CALLS_OF_A_PATTERN = 3


class Assessment(NamedTuple):
    """One batch against the baseline. Each array has an entry for each flow.

    Attributes:
        slots: The flow's behaviour, for `Baseline.describe`, `convict` and `accept`. A slot holds
            only until the next batch.
        familiar: It is known and inside its envelope, or a passing contact of a roaming service.
        changed: It is the first flow of a new behaviour, which has not been reported before.
        events: What happened to devices up to the batch's end.
    """

    slots: Slots
    standing: NDArray[np.uint8]
    familiar: NDArray[np.bool_]
    changed: NDArray[np.bool_]
    measured: Measurement
    events: list[DeviceEvent]


class BehaviourReport(NamedTuple):
    """A behaviour, for people. `peer` is a local device's current address, a name or a network."""

    device: KnownDevice | None
    behaviour: Behaviour
    peer: str
    standing: Standing
    novelty: Novelty
    naming: Naming
    first_seen: float
    last_seen: float


class Baseline:
    """Use it from one thread, and give it a stream's batches in order.

    Attributes:
        clock: The seconds for which it has watched. It runs only while flows come.
        findings: By device key, what the device's flows looked like while it was learned.
        unreported_findings: The keys of those that no batch has carried as an event yet.
        dismissed: By device key, the findings that `accept` has ended, with their behaviours.
    """

    def __init__(
        self,
        *,
        home_networks: Iterable[str] = PRIVATE_NETWORKS,
        period_s: float = LEARNING_S,
    ) -> None:
        self.catalogue = Catalogue(HomeNetworks(home_networks), period_s)
        self._filer = FlowFiler(self.catalogue)
        self.observer = Observer(self.catalogue, self._filer)
        self.clock = 0.0
        self.findings: dict[str, str] = {}
        self.unreported_findings: set[str] = set()
        self.dismissed: dict[str, tuple[str, list[Behaviour]]] = {}
        self._fans, self._absences = FanCounters(), Absences(self.catalogue)
        self._latest = self._last_end = np.nan
        self._aged_at = 0.0

    def observe(self, announcement: Announcement) -> None:
        """Take what a device says of itself. It applies when the flows of its time are assessed."""
        self.observer.add(announcement, self.clock)

    def assess(self, batch: Batch) -> Assessment:
        """Judge the flows, and learn from those of devices in their learning period."""
        catalogue = self.catalogue
        end = _ends(batch["ts"], batch["duration"])
        if catalogue.fleet and catalogue.fleet.is_fresh:
            self._compare_with_fleet()
        clock = self._advance(end)
        try:
            slots = self.observer.file(batch, clock)
        except OSError:
            raise InputError("src_ip and dst_ip must hold IP addresses") from None
        table, times = catalogue.table.rows, catalogue.devices.times.rows
        self._fans.make_room(len(times))
        one = OneFlow(batch, slots, catalogue) if len(slots) == 1 else None
        if one and one.count(self.clock, self._fans):
            measured: Measurement = one
            familiar, changed = FLAGS[one.is_known], FLAGS[False]
        else:
            changed = np.zeros(len(slots), bool)
            devices = table["device"][slots]
            measured = Measurement(batch, end, slots, table, clock < times["learned_at"][devices])
            measured.judge(self._fans, times["confirmed"][devices])
            (new,) = (is_new(measured.standing) & ~measured.rows["reported"]).nonzero()
            if len(new):
                changed[new[np.unique(slots[new], return_index=True)[1]]] = True
                table["reported"][slots[new]] = True
            passing = is_roaming(measured.standing) & (measured["calls"] < _CALLS_OF_A_PATTERN)
            familiar = passing | is_known(measured.standing)

        if len(slots):
            self._absences.note(measured, clock, end)
            self._absences.find_silences(self.clock, self._latest)
        if catalogue.fleet:
            catalogue.fleet.report_overlooked(catalogue, self._latest)
        if self.unreported_findings:
            self._report_findings(batch, measured, slots)
        if self.clock - self._aged_at >= HOUR:
            self._age()
        events, catalogue.devices.events = catalogue.devices.events, []
        return Assessment(slots, measured.standing, familiar, changed, measured, events)

    def learn_without_end(self) -> float:
        """Learn from every flow until `end_learning`. Returns the period that it had."""
        period_s, self.catalogue.period_s = self.catalogue.period_s, np.inf
        self.catalogue.devices.times.rows["learned_at"] = np.inf
        return period_s

    def end_learning(self, period_s: float = LEARNING_S) -> None:
        """Judge from now on. A device that came late still gets the rest of `period_s`."""
        self.catalogue.period_s, times = period_s, self.catalogue.devices.times.rows
        enough = self.clock - times["watched_from"] >= min(period_s, self.clock / 2)
        times["learned_at"] = np.where(enough, self.clock, times["watched_from"] + period_s)

    def expect(self, first_seen: Mapping[str, float]) -> None:
        """These addresses are no new devices, though what they do has yet to be learned."""
        catalogue, table = self.catalogue, self.catalogue.devices
        for address, ts in first_seen.items():
            with suppress(OSError):  # it is no address
                if catalogue.home.scope(address) is Scope.LOCAL and address not in table.by_address:
                    device = table.add(address, ts, clock=self.clock, period=catalogue.period_s)
                    table.times.rows["confirmed"][device.slot] = True

    def report_again(self, slots: Slots) -> None:
        """These changes went unreported, so the next flow of each is a change again."""
        self.catalogue.table.rows["reported"][slots] = False

    def postpone(self, event: DeviceEvent) -> None:
        """This silence or outage went unreported, so it is found again if it lasts."""
        self._absences.postpone(event)

    def convict(self, slots: Slots) -> None:
        """These behaviours are intrusions, so time alone will not make them known."""
        self.catalogue.table.rows["convicted"][slots] = True

    def accept(self, slots: Slots) -> None:
        """An analyst has found these behaviours harmless, so they are known from now on."""
        table = self.catalogue.table.rows
        slots = slots[table["standing"][slots] != Standing.UNJUDGED]
        for slot in slots[table["standing"][slots] == Standing.FINDING].tolist():
            key = self.catalogue.devices.by_slot[table["device"][slot]].key
            if key in self.findings:
                _, behaviours = self.dismissed.setdefault(key, (self.findings[key], []))
                behaviours.append(self.catalogue.behaviours[slot])
        table["standing"][slots], table["convicted"][slots] = Standing.KNOWN, False
        for slot in set(table["device"][slots].tolist()):
            device = self.catalogue.devices.by_slot[slot]
            self.catalogue.profiles[device].repertoire = None
            if not any(each.standing is Standing.FINDING for each in self.behaviours_of(device)):
                self.findings.pop(device.key, None)

    def accepted(self) -> Slots:
        """The behaviours that became known after their device had been learned."""
        catalogue, table = self.catalogue, self.catalogue.table.rows
        was_unknown = table["novelty"] > 0
        for key, (_, behaviours) in self.dismissed.items():
            if device := catalogue.devices.by_key.get(key):
                slots = catalogue.profiles[device].slots
                was_unknown[[slots[each] for each in behaviours if each in slots]] = True
        return np.flatnonzero((table["standing"] == Standing.KNOWN) & was_unknown)

    def retract(self, slot: int) -> None:
        """Undo `accept`: the behaviour's next flow is reported again, as a finding or a change."""
        catalogue = self.catalogue
        row, behaviour = catalogue.table.rows[slot], catalogue.behaviours[slot]
        device = catalogue.devices.by_slot[row["device"]]
        catalogue.profiles[device].repertoire = None
        looks_like, behaviours = self.dismissed.get(device.key, ("", []))
        if behaviour in behaviours:
            behaviours.remove(behaviour)
            row["standing"], self.findings[device.key] = Standing.FINDING, looks_like
            self.unreported_findings.add(device.key)
        else:
            row["standing"], row["reported"], row["created"] = Standing.NEW, False, self.clock

    def add_finding(self, suspect: Suspect) -> None:
        """These flows were learned, but look like an attack. Their devices each get a finding."""
        catalogue, clock = self.catalogue, np.full(len(suspect.examples), self.clock)
        slots = np.unique(self._filer.file(stack_flows(suspect.examples), clock))
        table = catalogue.table.rows
        slots = slots[table["standing"][slots] == Standing.KNOWN]
        table["standing"][slots] = Standing.FINDING
        for slot in set(table["device"][slots].tolist()) - {catalogue.nobody.slot}:
            device = catalogue.devices.by_slot[slot]
            catalogue.profiles[device].repertoire = None
            self.findings[device.key] = suspect.looks_like
            self.unreported_findings.add(device.key)

    def devices(self) -> Iterator[KnownDevice]:
        """Those that have been confirmed, in the order that they were first seen."""
        table = self.catalogue.devices
        return (each for n, each in table.by_slot.items() if table.times.rows["confirmed"][n])

    def count_active(self) -> int:
        """How many of `devices` have started a flow in the day up to the latest one."""
        times = self.catalogue.devices.times.rows
        seen = times["last_seen"][times["confirmed"]]
        return int(np.count_nonzero(seen > seen.max(initial=0) - 86_400))

    def forget(self, device: KnownDevice) -> None:
        """If it is seen again, it is a new device with a new learning period."""
        self._drop_findings(device)
        self.catalogue.remove(device)

    def relearn(self, device: KnownDevice) -> None:
        """Begin its learning period again, as after an update. It keeps its identity."""
        self._drop_findings(device)
        self.catalogue.clear(device)
        self.catalogue.devices.restart(device, self.clock, self.catalogue.period_s)

    def configure(
        self, home_networks: Iterable[str] | None, statements: Callable[[KnownDevice], Stated]
    ) -> None:
        """Take what the operator states. With no `home_networks`, those that it has stay."""
        catalogue, table = self.catalogue, self.catalogue.devices
        catalogue.home = HomeNetworks(
            home_networks or (*catalogue.home.networks, *PRIVATE_NETWORKS)
        )
        table.moves += 1
        self.observer.adds_networks, table.statements = home_networks is None, statements
        for device in list(table.by_slot.values())[1:]:  # the first is `nobody`
            was_general_purpose = device.general_purpose
            table.refresh(device)
            if device.general_purpose and not was_general_purpose:
                catalogue.make_general_purpose(device)
            elif was_general_purpose and device.stated.general_purpose is False:
                self.relearn(device)  # its Internet traffic was never learned

    def describe(self, slot: int) -> BehaviourReport:
        catalogue = self.catalogue
        row, behaviour = catalogue.table.rows[slot], catalogue.behaviours[slot]
        device, peer = catalogue.devices.by_slot[row["device"]], behaviour.peer
        local = catalogue.devices.by_key.get(peer)
        return BehaviourReport(
            None if device is catalogue.nobody else device,
            behaviour,
            local.address if local else peer,
            Standing(row["standing"]),
            Novelty(row["novelty"]),
            Naming(row["naming"]),
            float(row["first_seen"]),
            float(row["last_end"]),
        )

    def behaviours_of(self, device: KnownDevice) -> list[BehaviourReport]:
        """All but its network upkeep, and a general-purpose host's Internet traffic."""
        slots = self.catalogue.profiles[device].slots
        every = (self.describe(n) for each, n in slots.items() if each.peer not in ("", UPKEEP))
        return [each for each in every if each.standing is not Standing.UNJUDGED]

    def watched_s(self, device: KnownDevice) -> float:
        return self.clock - float(self.catalogue.devices.times.rows["watched_from"][device.slot])

    def _drop_findings(self, device: KnownDevice) -> None:
        self.findings.pop(device.key, None)
        self.dismissed.pop(device.key, None)
        self.unreported_findings.discard(device.key)

    def _advance(self, end: Floats) -> Floats:
        """The clock at each flow. One flow with a wrong time does not move it."""
        if not len(end):
            return end
        if len(end) == 1 and (time := min(self._last_end, end.item())) > self._latest - HOUR:
            self.clock += min(max(time - self._latest, 0.0), _LONGEST_STEP_S)
            self._latest, self._last_end = max(time, self._latest), end.item()
            return np.array([self.clock])
        ends = np.empty(len(end) + 2)
        ends[0], ends[1], ends[2:] = self._latest, self._last_end, end
        agreed = np.fmin(ends[1:], ends[:-1])  # by two flows in a row
        if not agreed.item(-1) > self._latest - HOUR:  # the first batch, or time has been set back
            agreed[0] = agreed[1:].min()
        else:
            agreed[0] = self._latest
        latest = np.maximum.accumulate(agreed)
        steps = np.minimum(latest[1:] - latest[:-1], _LONGEST_STEP_S)
        clock: Floats = self.clock + np.add.accumulate(steps)
        self.clock, self._latest, self._last_end = clock.item(-1), latest.item(-1), end.item(-1)
        return clock

    def _report_findings(self, batch: Batch, measured: Measurement, slots: Slots) -> None:
        """A finding is reported with the first flow that shows it again."""
        devices = self.catalogue.devices
        (rows,) = (measured.rows["standing"] == Standing.FINDING).nonzero()
        for row in rows[np.unique(measured.rows["device"][rows], return_index=True)[1]].tolist():
            device = devices.by_slot[measured.rows["device"].item(row)]
            if device.key in self.unreported_findings:
                self.unreported_findings.remove(device.key)
                ts, looks_like = batch["ts"].item(row), self.findings[device.key]
                event = DeviceEvent("finding", ts, device, looks_like, behaviour=slots.item(row))
                devices.events.append(event)

    def _age(self) -> None:
        self._aged_at, table = self.clock, self.catalogue.table.rows
        unlearned: NDArray[Any] = np.isin(table["standing"], (Standing.NEW, Standing.ROAMING))
        old = unlearned & ~table["convicted"] & (self.clock - table["created"] > NEW_FOR_S)
        self.accept(old.nonzero()[0])
        self._compare_with_fleet()

    def _compare_with_fleet(self) -> None:
        fleet = self.catalogue.fleet
        for device in fleet.review(self.catalogue, self.clock) if fleet else ():
            self.findings.setdefault(device.key, UNCOMMON)
            self.unreported_findings.add(device.key)


def _ends(starts: Floats, durations: Floats) -> Floats:
    """A time or a duration that is missing or negative counts as 0."""
    if len(starts) == 1 and (start := starts.item()) >= 0 and (lasts := durations.item()) >= 0:
        return np.array((start + lasts,), np.float64)
    ends: Floats = np.fmax(starts + np.fmax(durations, 0), 0)
    return ends
