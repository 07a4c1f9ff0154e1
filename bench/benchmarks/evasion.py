"""`fedward bench evasion`."""

from typing import TYPE_CHECKING, Any

import click

from bench.benchmarks._labelled import on_labelled_files, rounds_option

if TYPE_CHECKING:
    from bench.data.dataset import Dataset


@click.command("evasion")
@on_labelled_files
@rounds_option(80)
@click.option(
    "--radius",
    type=click.FloatRange(0, 0.5, min_open=True),
    default=0.01,
    show_default=True,
    help="How far the attacker may move each number's quantile rank.",
)
@click.option(
    "--rows", type=click.IntRange(1), default=5000, show_default=True, help="Test rows to attack."
)
def command(data: "Dataset", rounds: int, radius: float, rows: int) -> dict[str, Any]:
    """Accuracy under FGSM, PGD and shaped traffic, with and without adversarial training."""
    from bench.adversary.evasion import attack_release
    from bench.simulation import federate
    from coordinator.training.federation import Plan

    return {
        name: attack_release(
            data, federate(data, Plan(rounds=rounds, adversarial=trained)), radius=radius, rows=rows
        )
        for name, trained in (("undefended", 0.0), ("adversarial_training", radius))
    }
