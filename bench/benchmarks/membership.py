"""`fedward bench membership`."""

from typing import TYPE_CHECKING, Any

import click

from bench.benchmarks._labelled import epsilon_option, named, on_labelled_files, rounds_option
from edge_sdk.errors import FleetError

if TYPE_CHECKING:
    from bench.data.dataset import Dataset


@click.command("membership")
@on_labelled_files
@epsilon_option(0, 0.5, 1, 2)
@rounds_option(80)
@click.option(
    "--shadows",
    type=click.IntRange(2),
    default=16,
    show_default=True,
    help="Models that LiRA trains for each epsilon. More make it stronger.",
)
@click.option("--control/--no-control", default=True, help="Attack an overfitted model too.")
def command(
    data: "Dataset", epsilons: tuple[float, ...], rounds: int, shadows: int, control: bool
) -> dict[str, Any]:
    """Whether a release shows which rows it was trained on."""
    from bench.adversary.membership import attack_control, attack_release, pool_of
    from bench.simulation import Setup
    from coordinator.training.federation import Plan

    pool = pool_of(data)
    results: dict[str, Any] = {"distinct_rows": len(pool.labels)}
    for epsilon in epsilons:
        try:
            results[named(epsilon)] = attack_release(
                data, pool, Plan(rounds=rounds), Setup(epsilon=epsilon or None), shadows=shadows
            )
        except FleetError as error:
            results[named(epsilon)] = f"no model: {error}"
    if control:
        results["overfitted_control"] = attack_control(data, shadows=shadows)
    return results
