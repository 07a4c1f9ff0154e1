"""Measure accuracy under FGSM, PGD and shaped traffic.

It compares releases with and without adversarial training. Gradients come from the float model,
and the released int8 bundle classifies the attacked rows.
"""

from itertools import product

import click
import numpy as np
from numpy.typing import NDArray

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import on_labelled_files, rounds_option
from bench.data.dataset import Dataset, Split
from bench.report import scoring
from bench.simulation import Outcome, federate
from coordinator.training.optimiser import Training
from coordinator.training.plan import Plan
from edge_sdk.detect.detector import Detector
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.grid import Cells
from edge_sdk.features.schema import histograms
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.adversarial import Perturber, Ranks
from edge_sdk.learn.shaping import Shaper
from edge_sdk.models.compact import Floats

_DELAYS_S, _PADDING_BYTES, _PACKETS = (0, 1, 10, 60), (0, 64, 512, 4096), (0, 2, 8, 32)


@benchmark("evasion", __doc__)
@on_labelled_files
@rounds_option(80)
@click.option(
    "--radius",
    type=click.FloatRange(0, 0.5, min_open=True),
    default=0.01,
    help="How far the attacker may move each number's quantile rank.",
)
@click.option("--rows", type=click.IntRange(1), default=5000, help="Test rows to attack.")
def command(data: Dataset, rounds: int, radius: float, rows: int) -> Results:
    return {
        name: attack_release(
            data, federate(data, Plan(rounds=rounds, adversarial=trained)), radius=radius, rows=rows
        )
        for name, trained in (("undefended", 0.0), ("adversarial_training", radius))
    }


def attack_release(data: Dataset, outcome: Outcome, *, radius: float, rows: int) -> Results:
    """Clean F1 uses every test row. Each attack uses a sample of at most `rows`."""
    detector, training = Detector.from_bytes(outcome.bundle), outcome.training
    test = data.test.take(np.random.default_rng(0).permutation(len(data.test.labels))[:rows])
    ranks = Ranks(data.layout, histograms(data.training.features.cells[:, : _columns(test)]))
    cells, attack = test.features.cells, test.labels != BENIGN

    def perturbed(radius: float, steps: int) -> Cells:
        perturber = Perturber(training.network, detector.scorer.encoder, ranks, radius)
        return pgd(perturber, training.weights, cells, attack, steps=steps)

    attacked = {
        "none": cells,
        "fgsm": perturbed(radius, 1),
        "pgd": perturbed(radius, 10),
        "pgd_five_times_as_far": perturbed(5 * radius, 10),
    }
    if (shaper := Shaper(data.layout)).applies:
        attacked["pad_delay_add_packets"] = shaped(shaper, test, training)
    return {"clean_f1": scoring.f1(data.test.labels, detector.judge(data.test.features).p)} | {
        name: _figures(detector, test, changed) for name, changed in attacked.items()
    }


def pgd(
    perturber: Perturber, weights: Floats, cells: Cells, attack: NDArray[np.bool_], *, steps: int
) -> Cells:
    """Projected gradient descent (Madry et al., 2018). One step is FGSM.

    Several steps go a fifth of the radius each, and the worst row on the way is kept.
    """
    if steps == 1:
        return perturber.perturb(weights, cells, attack)
    radius, wrong_way = perturber.radius, np.where(attack, -1, 1)
    shifts = np.zeros((len(cells), len(perturber.ranks.columns)))
    across = perturber.change(cells, shifts, radius)

    def loss(rows: Cells) -> Floats:
        return wrong_way * perturber.network.logits(weights, perturber.encoder.encode(rows))[:, 0]

    worst, most, current, step = cells.copy(), loss(cells), cells, radius / 5
    for _ in range(steps):
        slopes = perturber.slopes(weights, current, [perturber.change(cells, shifts, step), across])
        shifts = (shifts + step * wrong_way[:, None] * slopes).clip(-radius, radius)
        current = perturber.ranks.shifted(cells, shifts)
        worse = (now := loss(current)) > most
        worst[worse], most[worse] = current[worse], now[worse]
    return worst


def shaped(shaper: Shaper, test: Split, training: Training) -> Cells:
    """Each attack row with the delay, padding and extra packets that make it look most benign.

    The features of a host's recent flows are unchanged.
    """
    attack, best = test.labels != BENIGN, test.features.cells.copy()
    original, numbers = best[attack], test.features.numbers[:, attack]
    chosen, lowest = original.copy(), np.full(len(original), np.inf)
    network, encoder = training.network, encoder_for(training.schema)
    for amounts in product(_DELAYS_S, _PADDING_BYTES, _PACKETS):
        cells = shaper.shaped(original, numbers, np.array(amounts))
        odds = network.logits(training.weights, encoder.encode(cells))[:, 0]
        better = odds < lowest
        chosen[better], lowest[better] = cells[better], odds[better]
    best[attack] = chosen
    return best


def _columns(part: Split) -> int:
    return len(part.features.numbers) + len(part.features.texts)


def _figures(detector: Detector, test: Split, cells: Cells) -> Results:
    verdicts, attack = detector.judge(test.features._replace(cells=cells)), test.labels != BENIGN
    missed = attack & (verdicts.p < 0.5)
    referred = missed & (verdicts.actions == "refer")
    uncertain = verdicts.p >= detector.costs.referral / detector.costs.miss
    return {
        "accuracy": float(np.mean((verdicts.p >= 0.5) == attack)),
        "attacks": int(attack.sum()),
        "missed": int(missed.sum()),
        "of_those_referred_for_doubt": int((referred & uncertain).sum()),
        "of_those_referred_as_novel": int((referred & ~uncertain).sum()),
    }
