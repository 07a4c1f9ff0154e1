"""Measure learning without labels, on captures whose labels are withheld.

Learns from the earlier 60% of each FILE's benign flows, then scores the whole file. With no
FILE or table, times learning and scoring on the synthetic ward.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from bench.benchmarks._command import Results, benchmark
from bench.harness.stopwatch import in_turn, time_interleaved
from bench.ward import ward_flows, write_conn_log
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.detect.novelty import MAX_ROWS, Distance, fit_novelty, moments
from edge_sdk.errors import InputError
from edge_sdk.features.extract import Extractor, Features
from edge_sdk.features.schema import agree_schema, histograms
from edge_sdk.flows import BENIGN, FLOWS, Batch, read_flows, read_labelled
from edge_sdk.flows.batches import chunks, concatenate, select, text_column
from edge_sdk.incidents.triage import DAY_S, SitePolicy, Triage
from edge_sdk.learn.alone import learn
from edge_sdk.learn.screening import screen
from edge_sdk.learn.unlabelled import MIN_FLOWS

_TIMED_FLOWS = 100_000

LEARNING_SHARE = 0.6


@benchmark("unlabelled", __doc__)
@click.argument("files", nargs=-1, type=Path, metavar="[FILE]...")
@click.option(
    "--table",
    "tables",
    type=(Path, Path),
    multiple=True,
    metavar="TRAIN TEST",
    help="Measure novelty on a labelled table.",
)
@click.option("--seed", type=click.IntRange(0), default=0)
def command(files: tuple[Path, ...], tables: tuple[tuple[Path, Path], ...], seed: int) -> Results:
    captures = {str(file): LabelledCapture.read(file) for file in files}
    results: Results = {}
    if captures:
        results["own"] = {name: own(each, seed=seed) for name, each in captures.items()}
        infected = {name: recovery(each, seed=seed) for name, each in captures.items()}
        results["already_infected"] = {name: each for name, each in infected.items() if each}
        results["own"]["false_incidents_a_day"] = incidents_per_day(list(results["own"].values()))
    if tables:
        results["novelty"] = {str(pair[0]): novelty(*pair, seed=seed) for pair in tables}
    return results or _speed(seed)


def _speed(seed: int) -> Results:
    with TemporaryDirectory() as folder:
        log = Path(folder, "conn.log")
        write_conn_log(ward_flows(_TIMED_FLOWS, seed), log)
        start = time.perf_counter()
        flows = concatenate(list(read_flows(log)))
        model = learn([flows], seed=seed).model
        learning = time.perf_counter() - start

    batches = list(chunks(flows))[:-1]
    streams = {"one": [select(flows, slice(n, n + 1)) for n in range(5000)], "many": batches}
    calls = {name: in_turn(Detector(model).score, stream) for name, stream in streams.items()}
    seconds = time_interleaved(calls)
    return {
        "synthetic_flows": _TIMED_FLOWS,
        "learn_seconds": learning,
        "score_one_flow_us": 1e6 * seconds["one"],
        "score_flows_a_second": len(batches[0]["ts"]) / seconds["many"],
    }


class LabelledCapture(NamedTuple):
    """A file's flows, with their labels kept apart. An unlabelled file counts as all benign."""

    flows: Batch
    benign: NDArray[np.bool_]
    malicious: NDArray[np.bool_]

    @classmethod
    def read(cls, path: Path) -> "LabelledCapture":
        batches = list(read_flows(path, FLOWS))
        if not batches:
            raise InputError(f"{path}: has no flows")
        flows = concatenate(batches)
        labels = flows.pop("label", text_column(BENIGN, len(flows["ts"])))
        capture = cls(flows, labels == BENIGN, (labels != BENIGN) & (labels != ""))
        if len(capture.learning["ts"]) < MIN_FLOWS:
            raise InputError(f"{path}: has too few benign flows to learn from")
        return capture

    @property
    def learning(self) -> Batch:
        return select(self.flows, self._benign_parts[0])

    @property
    def later(self) -> Batch:
        return select(self.flows, self._benign_parts[1])

    @property
    def _benign_parts(self) -> list[NDArray[np.intp]]:
        (rows,) = self.benign.nonzero()
        return np.split(rows, [int(LEARNING_SHARE * len(rows))])


def detection_figures(model: Model, capture: LabelledCapture) -> Results:
    """Detection over the whole capture, and false incidents on its later benign flows alone."""
    figures: Results = {}
    if capture.malicious.any():
        caught = _flagged(model, capture.flows)[capture.malicious]
        figures["malicious_flows"] = len(caught)
        figures["malicious_flagged"] = float(caught.mean())
        figures["first_flagged"] = int(caught.argmax()) + 1 if caught.any() else None

    ensemble, later = Ensemble({"model": Detector(model)}), capture.later
    for chunk in chunks(capture.learning):
        ensemble.score(chunk)
    triage = Triage(SitePolicy())
    for chunk in chunks(later):
        triage.take(chunk, ensemble.score(chunk))
    return figures | {
        "later_benign_flagged": triage.counts.flagged / len(later["ts"]),
        "false_incidents": triage.counts.incidents,
        "later_days": float(max(later["ts"].max() - capture.learning["ts"].max(), 0) / DAY_S),
    }


def incidents_per_day(figures: Sequence[Results]) -> float | None:
    days = sum(each["later_days"] for each in figures)
    return sum(each["false_incidents"] for each in figures) / days if days else None


def recovery(capture: LabelledCapture, *, seed: int) -> Results:
    """Learn from the capture's earlier flows, including attacks, with and without screening."""
    earlier = np.arange(len(capture.benign)) < LEARNING_SHARE * len(capture.benign)
    if not ((capture.malicious & earlier).any() and (capture.malicious & ~earlier).any()):
        return {}
    infected = select(capture.flows | {"row": np.arange(len(earlier))}, earlier)
    (ordinary,) = screen([infected]).runs
    excluded = earlier.copy()
    excluded[ordinary["row"]] = False
    figures = {
        "malicious_set_aside": float(excluded[capture.malicious & earlier].mean()),
        "benign_set_aside": float(excluded[capture.benign & earlier].mean()),
    }
    for name, trusted in ("unscreened", set(infected["src_ip"])), ("screened", set()):
        later = select(capture.flows, ~earlier)
        flagged = _flagged(learn([infected], trusted=trusted, seed=seed).model, later)
        figures[f"later_flagged_{name}"] = float(flagged[capture.malicious[~earlier]].mean())
    return figures


def own(capture: LabelledCapture, *, seed: int) -> Results:
    model, flows, set_aside = learn([capture.learning], seed=seed)
    excluded = sum(suspect.flows for suspect in set_aside)
    return {"learned_from": flows, "set_aside": excluded, **detection_figures(model, capture)}


def novelty(training: Path, test: Path, *, seed: int) -> Results:
    """Novelty's AUC from a table's benign training rows, and Isolation Forest's from the same."""
    layout, batch = read_labelled([training])
    tested = read_labelled([test], layout=layout)[1]
    known, unseen = (Extractor(layout).extract(rows) for rows in (batch, tested))
    rng = np.random.default_rng(seed)
    benign = rng.permutation(np.flatnonzero(batch["label"] == BENIGN))[:MAX_ROWS]
    attack = tested["label"] != BENIGN

    counts = histograms(known.cells[benign])
    schema = agree_schema(layout, counts, np.zeros_like(counts))
    fitted = fit_novelty(schema, moments(schema, known.cells[benign]))
    distances = Distance(schema, fitted)(unseen.cells)

    def raw_features(features: Features) -> NDArray[np.float32]:
        numbers = np.nan_to_num(features.numbers).clip(-1e30, 1e30)
        flags = [features.cells[:, e.column] == flag for e in schema.encodings for flag in e.flags]
        return np.vstack([numbers, *flags], dtype=np.float32).T

    def forest_auc(fit_on: NDArray[np.float32], score: NDArray[np.float32]) -> float:
        forest = IsolationForest(random_state=seed).fit(fit_on)
        return float(roc_auc_score(attack, -forest.score_samples(score)))

    rows = raw_features(known)[benign], raw_features(unseen)
    return {
        "auc": float(roc_auc_score(attack, distances)),
        "isolation_forest_auc": forest_auc(*rows),
        "isolation_forest_on_logs_auc": forest_auc(*map(np.arcsinh, rows)),
        "benign_novel": float((distances[~attack] > fitted.threshold).mean()),
        "attacks_novel": float((distances[attack] > fitted.threshold).mean()),
    }


def _flagged(model: Model, flows: Batch) -> NDArray[np.bool_]:
    verdicts = map(Detector(model).score, chunks(flows))
    return np.concatenate([each.actions != BENIGN for each in verdicts])
