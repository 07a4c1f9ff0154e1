"""Measure false incidents per device-day, and attacks caught, on clean devices.

Learns from LEARN and counts every incident in LATER, which must hold no attack. Then lays
attacks over one device at a time. With neither, uses the synthetic ward, which only shows that
this runs.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from sklearn.ensemble import IsolationForest

from bench.benchmarks._command import Results, benchmark
from bench.data.overlays import Victim, generated_attacks, overlay, readdressed
from bench.harness import captures
from bench.harness.captures import Capture, Catch, catch_of, days_in, shares_of, without
from bench.ward import ward_flows
from edge_sdk.detect.detector import Detector, baseline_in
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.measures import DAY, HOUR
from edge_sdk.flows import BENIGN, Batch
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.learn.alone import learn

_MOST_DEVICES = 10  # to lay attacks over
_FOREST_QUIET_S = 600  # its flagged flows are one incident until such a pause


@benchmark("field", __doc__)
@click.argument("folders", nargs=2, required=False, type=Path, metavar="[LEARN LATER]")
@click.option("--days", type=click.FloatRange(0), help="Learn only so long; the rest is later.")
@click.option(
    "--attack",
    "attack_files",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Real attacks: each labelled class of FILE, or all of an unlabelled one.",
)
@click.option("--no-names", is_flag=True, help="Drop names and MACs, as NetFlow lacks them.")
@click.option("--seed", type=click.IntRange(0), default=0)
def command(
    folders: tuple[Path, Path] | None,
    days: float | None,
    attack_files: tuple[Path, ...],
    no_names: bool,
    seed: int,
) -> Results:
    earlier, later = _clean_flows(folders, days)
    hidden = captures.NAMES_AND_MACS if no_names else ()
    earlier, later = (without(each, hidden) for each in (earlier, later))
    model = learn([earlier], seed=seed).model
    baseline = baseline_in(model)
    assert baseline
    devices = captures.victims_in(baseline, earlier, later)
    device_days = len(devices) * days_in(later)

    alone = replace(model, baseline=b"")
    ways: dict[str, Callable[[], Ensemble]] = {
        "fedward": lambda: Ensemble({"model": Detector(model)}),
        "detector_alone": lambda: Ensemble({"model": Detector(alone)}, Baseline(period_s=np.inf)),
        "baseline_alone": lambda: Ensemble({}, baseline_in(model)),
    }
    false = {name: captures.incidents_of(make(), later) for name, make in ways.items()}
    forest = _Forest(earlier, later, list(devices), len(false["fedward"]), seed)
    catches: dict[str, dict[str, list[Catch]]] = {way: {} for way in (*ways, "isolation_forest")}
    for name, device, flows in _overlays(later, devices, attack_files, seed):
        flows = without(flows, hidden)
        for way, make in ways.items():
            catches[way].setdefault(name, []).append(catch_of(make(), flows, device, false[way]))
        catches["isolation_forest"].setdefault(name, []).append(forest.catch(flows, device))

    results: Results = {
        "data": "real devices, with attacks overlaid" if folders else "synthetic",
        "learned_days": days_in(earlier),
        "device_days": device_days,
        "standing_findings": len(baseline.findings),
    }
    for way, by_attack in catches.items():
        count = len(false[way]) if way in false else forest.false_incidents
        every = [catch for each in by_attack.values() for catch in each]
        results[way] = {"false_incidents_per_device_day": count / device_days, **shares_of(every)}
    intrusions = sum(each.action == "intrusion" for each in false["fedward"])
    results["fedward"] |= {
        "false_intrusions_per_device_day": intrusions / device_days,
        "by_device": {
            device: sum(captures.is_about(it, device) for it in false["fedward"]) / days_in(later)
            for device in devices
        },
        "by_attack": {
            name: shares_of(each, timed=True) for name, each in catches["fedward"].items()
        },
    }
    return results


def _clean_flows(folders: tuple[Path, Path] | None, days: float | None) -> tuple[Batch, Batch]:
    if folders:
        earlier, later = (Capture.read(each).flows for each in folders)
    else:
        ward = ward_flows(20_000)
        ward = select(ward, ward.pop("label") == BENIGN)
        earlier, later = select(ward, slice(12_000)), select(ward, slice(12_000, None))
    if days is not None:
        is_learned = earlier["ts"] < earlier["ts"].min() + days * DAY
        later = concatenate([select(earlier, ~is_learned), later], fill_missing=True)
        earlier = select(earlier, is_learned)
    return earlier, later


def _overlays(
    later: Batch, victims: dict[str, Victim], files: Sequence[Path], seed: int
) -> Iterator[tuple[str, str, Batch]]:
    real = {}
    for file in files:
        flows = Capture.read(file).flows
        labels = flows.get("label", np.full(len(flows["ts"]), "all", object))
        for label in sorted(set(labels) - {BENIGN, ""}):
            real[f"{file.name}: {label}"] = select(flows, labels == label)
    rng = np.random.default_rng(seed)
    for device, victim in islice(victims.items(), _MOST_DEVICES):
        moved = {name: readdressed(attack, victim) for name, attack in real.items()}
        for name, attack in (generated_attacks(victim, rng) | moved).items():
            start = later["ts"].min() + rng.uniform(0, min(HOUR, np.ptp(later["ts"])))
            yield name, device, overlay(later, attack, start)


class _Forest:
    """An Isolation Forest for each device, with one threshold that allows so many incidents."""

    def __init__(
        self, earlier: Batch, later: Batch, devices: list[str], allowed: int, seed: int
    ) -> None:
        self._forests, clean = {}, []
        for device in devices:
            learned, own = (_flows_of(device, each) for each in (earlier, later))
            self._forests[device] = IsolationForest(random_state=seed).fit(_inputs(learned))
            clean.append((own["ts"], self._scores(own, device)))

        def incidents(threshold: float) -> int:
            gaps = (np.diff(np.sort(ts[s > threshold]), prepend=-np.inf) for ts, s in clean)
            return sum(int((each > _FOREST_QUIET_S).sum()) for each in gaps)

        highest, *lower = np.unique(np.concatenate([scores for _, scores in clean]))[::-1]
        self._threshold = highest
        for threshold in lower:
            if incidents(threshold) > allowed:
                break
            self._threshold = threshold
        self.false_incidents = incidents(self._threshold)

    def catch(self, flows: Batch, device: str) -> Catch:
        """It has no severities, so whatever it flags counts as an intrusion."""
        attack = select(flows, flows["is_attack"])
        (rows,) = (self._scores(attack, device) > self._threshold).nonzero()
        return Catch(True, int(rows[0]) + 1, is_intrusion=True) if len(rows) else Catch()

    def _scores(self, flows: Batch, device: str) -> NDArray[np.float64]:
        return np.asarray(-self._forests[device].score_samples(_inputs(flows)))


def _flows_of(device: str, flows: Batch) -> Batch:
    return select(flows, (flows["src_ip"] == device) | (flows["dst_ip"] == device))


def _inputs(flows: Batch) -> NDArray[Any]:
    names = "duration", "src_packets", "dst_packets", "src_bytes", "dst_bytes", "dst_port"
    gaps = abs(np.diff(flows["ts"], prepend=flows["ts"][0] - HOUR))
    columns = [*(flows[name] for name in names), gaps, flows["proto"] == "tcp"]
    return np.asarray(np.log1p(np.column_stack(columns)))
