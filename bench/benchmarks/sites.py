"""Measure what a site gains from a fleet, with one network's devices dealt to sites.

Learns from LEARN and tests on LATER, which must hold no attack. The detector's fleet has a gateway
for each device, and the sketch's has a batch for each third of LEARN. Sums are not masked, and
attacks are overlaid.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from bench.benchmarks._command import Results, benchmark
from bench.data.overlays import generated_attacks, overlay, quiet_beacon, shell_sessions
from bench.harness import captures
from bench.harness.captures import Capture, Catch, catch_of, days_in, incidents_of, shares_of
from bench.harness.unmasked_fleet import UnmaskedFleet
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices import sketch
from edge_sdk.devices.addresses import network_of
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.fleet_knowledge import FleetKnowledge
from edge_sdk.devices.measures import DAY, HOUR
from edge_sdk.devices.stored import decode_baseline, encode_baseline
from edge_sdk.devices.type_facts import site_facts
from edge_sdk.errors import InputError
from edge_sdk.features.extract import Extractor
from edge_sdk.features.grid import Cells
from edge_sdk.flows import FLOWS, Batch
from edge_sdk.flows.batches import concatenate, select, text_column
from edge_sdk.incidents.events import Incident
from edge_sdk.learn.alone import learn
from edge_sdk.learn.rows import OTHER
from edge_sdk.learn.site import Site
from edge_sdk.learn.unlabelled import CLASSES, TrainingRows, training_rows

_SECRET = b"the gateways' common secret"
_PERIODS = 3
_ANSWERS, _TRIALS = 3, 10  # episodes that analysts label, and those tried at each other site

_STUDIES: dict[str, Callable[["FleetStudy"], Results]] = {
    "other_devices": lambda study: study.carried_over(),
    "labelled_by_device": lambda study: study.taught(1),
    "labelled_by_period": lambda study: study.taught(_PERIODS),
    "labelled_elsewhere_only": lambda study: study.untaught(),
    "new_device": lambda study: study.new_devices(with_sketch=True),
    "new_device_without_sketch": lambda study: study.new_devices(with_sketch=False),
    "infected": lambda study: study.infected(),
}


@benchmark("sites", __doc__)
@click.argument("folders", nargs=2, type=Path, metavar="LEARN LATER")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--only", multiple=True, type=click.Choice(list(_STUDIES)), help="[default: all]")
def command(folders: tuple[Path, Path], seed: int, only: tuple[str, ...]) -> Results:
    study = FleetStudy(*map(Capture.read, folders), seed=seed)
    results: Results = {"data": "one network's devices dealt to sites, with attacks overlaid"}
    return results | {name: study.run(name) for name in only or _STUDIES}


class FleetStudy:
    def __init__(self, earlier: Capture, later: Capture, *, seed: int) -> None:
        self._earlier, self._later, self._seed = earlier, later, seed
        self._rng, baseline = np.random.default_rng(seed), earlier.learned()
        self._baseline = encode_baseline(baseline)
        self._victims = captures.victims_in(baseline, earlier.flows, later.flows)
        self.devices = list(self._victims)
        if len(self.devices) < 2:
            raise InputError("a fleet needs several devices that are in both LEARN and LATER")
        self._marks = [_marks(each.learned()) for each in earlier.periods(_PERIODS)]
        self._rows, self._release_without = cache(self._site_rows), cache(self._others_release)

    def run(self, name: str) -> Results:
        self._rng = np.random.default_rng(self._seed)  # so that no study depends on another
        return _STUDIES[name](self)

    def carried_over(self) -> Results:
        """Each device in turn, with its site's baseline and a release that never saw it."""
        by_device, every, false_total = {}, [], Counter[str]()
        for device, victim in self._victims.items():
            make = partial(self._ensemble, self._release_without(device), self._baseline)
            false = _incidents_on(device, make(), self._later.flows)
            attacks = generated_attacks(victim, self._rng).values()
            catches = [catch_of(make(), self._laid(self._later, a), device, false) for a in attacks]
            by_device[device] = {"false_incidents": len(false), **shares_of(catches)}
            every += catches
            false_total.update(each.action for each in false)
        days = len(self.devices) * days_in(self._later.flows)
        return {
            "device_days": days,
            "false_incidents_per_device_day": false_total.total() / days,
            "false_intrusions_per_device_day": false_total["intrusion"] / days,
            **shares_of(every),
            "by_device": by_device,
        }

    def taught(self, periods: int) -> Results:
        """The first site labels shell sessions with its usual server. The others meet them."""
        teacher, *others = self.devices
        answers = np.vstack([self._shell_cells(teacher) for _ in range(_ANSWERS)])
        rows = [self._rows(each, periods, n) for each in self.devices for n in range(periods)]
        cells, labels = np.vstack([answers, rows[0].cells]), rows[0].labels
        labels = np.append(text_column(OTHER, len(answers)), labels)
        first = Site(FLOWS, cells, labels, generated=True, answered=len(answers))
        release = self._train([first, *(Site(FLOWS, *each, generated=True) for each in rows[1:])])
        false = incidents_of(self._ensemble(release, self._baseline), self._later.flows)
        catches = {each: self._shell_catches(each, release, false) for each in others}
        return {
            "gateways": len(rows),
            "labelled_flows": len(answers),
            "false_incidents": len(false),
            **shares_of([catch for each in catches.values() for catch in each]),
            "by_device": {device: shares_of(each) for device, each in catches.items()},
        }

    def untaught(self) -> Results:
        """The same sessions at the other sites, each with the detector that it learns alone."""
        catches = []
        for device in self.devices[1:]:
            own = learn([self._earlier.of(device).flows], seed=self._seed).model
            false = incidents_of(self._ensemble(own, self._baseline), self._later.of(device).flows)
            catches += self._shell_catches(device, own, false)
        return shares_of(catches)

    def _shell_catches(self, device: str, model: Model, false: list[Incident]) -> list[Catch]:
        rng = np.random.default_rng([self._seed, self.devices.index(device)])
        catches = []
        for _ in range(_TRIALS):
            attack, start = shell_sessions(self._victims[device], rng), rng.uniform(0, 6 * HOUR)
            flows = overlay(self._later.flows, attack, self._later.start + start)
            catches.append(catch_of(self._ensemble(model, self._baseline), flows, device, false))
        return catches

    def new_devices(self, *, with_sketch: bool) -> Results:
        """Each device joins a site that has learned the others, on each later day in turn."""
        bits = sketch.agreed(self._marks) if with_sketch else b""
        rng, days, false_count, later = self._rng, 0, 0, 0
        catches: dict[str, list[Catch]] = {}
        for device, victim in self._victims.items():
            site = encode_baseline(self._earlier.of(device, present=False).learned())
            for day in _whole_days(self._later, device):
                make = partial(self._ensemble, self._release_without(""), site, bits, day)
                raised = _incidents_on(device, make(), day.flows)
                # That a device has appeared is true, unless it comes as more than a low notice.
                false_count += sum((it.kind, it.severity) != ("new device", "low") for it in raised)
                days, arrival = days + 1, day.of(device).start
                attacks = generated_attacks(victim, rng)
                attacks["quiet web beacon"] = quiet_beacon(victim, rng, DAY)
                for name, attack in attacks.items():
                    flows = overlay(day.flows, attack, arrival + rng.uniform(60, HOUR))
                    flows = select(flows, flows["ts"] < day.start + DAY)
                    catch = catch_of(ensemble := make(), flows, device, raised)
                    if catch.flows is None and _is_found_later(ensemble, flows, day.flows):
                        catch, later = Catch(True, len(attack["ts"])), later + 1
                    catches.setdefault(name, []).append(catch)
        if not days:
            raise InputError("LATER must hold a whole day, to be a new device's first")
        return {
            "first_days": days,
            "false_incidents_per_first_day": false_count / days,
            **shares_of([catch for each in catches.values() for catch in each]),
            "attacks_reported_only_after_they_ended": later,
            "medium_or_above_by_attack": {
                name: shares_of(each)["attacks_medium_or_above"] for name, each in catches.items()
            },
        }

    def infected(self) -> Results:
        """A site has several devices of a type, each a period of LATER. One has always beaconed."""
        found, false = 0, 0
        for device, victim in self._victims.items():
            periods = self._later.of(device).periods(_PERIODS)
            copies = [
                _as_copy(each, device, n, self._later.start) for n, each in enumerate(periods)
            ]
            victim = victim._replace(address=copies[0][0])
            flows = concatenate([each for _, each in copies])
            beacon = quiet_beacon(victim, self._rng, np.ptp(flows["ts"]))
            site = Capture(overlay(flows, beacon, self._later.start), [])
            learning, watched = site.periods(2)
            baseline = learning.learned()
            bits = sketch.agreed([*self._marks, _marks(baseline)])
            ensemble = self._ensemble(self._release_without(""), encode_baseline(baseline), bits)
            findings = [it for it in incidents_of(ensemble, watched.flows) if it.kind == "finding"]
            is_true = [beacon["dst_ip"][0] in each.peers for each in findings]
            found += any(is_true)
            false += len(ensemble.baseline.findings) - any(is_true)
        clean = (_PERIODS - 1) * len(self.devices)
        return {
            "infected_devices": len(self.devices),
            "with_a_finding": found,
            "clean_devices": clean,
            "clean_with_a_finding": false,
        }

    def _ensemble(
        self, model: Model, stored: bytes, bits: bytes = b"", coming: Capture | None = None
    ) -> Ensemble:
        baseline = decode_baseline(stored)
        baseline.catalogue.fleet = FleetKnowledge(bits, _SECRET) if bits else None
        for announcement in coming.announcements if coming else ():
            baseline.observe(announcement)
        return Ensemble({"model": Detector(replace(model, baseline=b""))}, baseline)

    def _laid(self, clean: Capture, attack: Batch) -> Batch:
        return overlay(clean.flows, attack, clean.start + self._rng.uniform(0, 6 * HOUR))

    def _shell_cells(self, device: str) -> Cells:
        """As an answer holds them. The site's last traffic from LEARN goes around them."""
        *_, last = self._earlier.of(device).periods(_PERIODS)
        flows = self._laid(last, shell_sessions(self._victims[device], self._rng))
        baseline = self._earlier.between(0, last.start).learned()
        cells: Cells = Extractor(FLOWS, baseline=baseline).extract(flows).cells[flows["is_attack"]]
        return cells

    def _site_rows(self, device: str, periods: int, period: int) -> TrainingRows:
        flows = self._earlier.of(device).periods(periods)[period].flows
        sampled = captures.without(flows, captures.NAMES_AND_MACS)  # as in a gateway's sample
        return training_rows([sampled], seed=self._seed)

    def _others_release(self, device: str) -> Model:
        others = (self._rows(each, 1, 0) for each in self.devices if each != device)
        return self._train([Site(FLOWS, *rows, generated=True) for rows in others])

    def _train(self, sites: Sequence[Site]) -> Model:
        fleet = UnmaskedFleet([site.work for site in sites], seed=self._seed)
        federation = Federation(fleet.run, Plan(seed=self._seed))
        return federation.train_model(fleet.names, FLOWS, CLASSES).model


def _incidents_on(device: str, ensemble: Ensemble, flows: Batch) -> list[Incident]:
    every = incidents_of(ensemble, flows)
    return [it for it in every if device in (*it.addresses, *it.sources, *it.peers)]


def _is_found_later(ensemble: Ensemble, attacked: Batch, day: Batch) -> bool:
    """Whether a finding names the attack's peer by the end of the day. `ensemble` has seen it."""
    attack, rest = select(attacked, attacked["is_attack"]), day["ts"] > attacked["ts"].max()
    names = {*attack["dst_name"], *map(network_of, set(attack["dst_ip"]))} - {""}
    findings = (it for it in incidents_of(ensemble, select(day, rest)) if it.kind == "finding")
    return any(name in each.reason for each in findings for name in names)


def _marks(baseline: Baseline) -> NDArray[np.int64]:
    facts = site_facts(baseline.catalogue, baseline.clock, ())
    return sketch.marks_of(facts, _SECRET).astype(np.int64)


def _whole_days(capture: Capture, device: str) -> Iterator[Capture]:
    for start in np.arange(capture.start, capture.flows["ts"].max() - 0.9 * DAY, DAY):
        if device in (day := capture.between(start, start + DAY)).flows["src_ip"]:
            yield day


def _as_copy(period: Capture, device: str, number: int, start: float) -> tuple[str, Batch]:
    """The period's flows from `start`, as those of another device from the same maker."""
    address = f"{device.rpartition('.')[0]}.{240 + number}"
    flows = period.flows | {"ts": period.flows["ts"] - period.start + start}
    for end in "src", "dst":
        is_own = flows[f"{end}_ip"] == device
        flows[f"{end}_ip"] = np.where(is_own, address, flows[f"{end}_ip"])
        if (macs := flows.get(f"{end}_mac")) is not None:
            copied = np.array([mac and f"{mac[:-2]}{number:02x}" for mac in macs], object)
            flows[f"{end}_mac"] = np.where(is_own, copied, macs)
    return address, flows
