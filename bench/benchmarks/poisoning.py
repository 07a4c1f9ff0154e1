"""`fedward bench poisoning`."""

from typing import TYPE_CHECKING, Any

import click

from bench.benchmarks._labelled import on_labelled_files, rounds_option

if TYPE_CHECKING:
    from bench.data.dataset import Dataset


@click.command("poisoning")
@on_labelled_files
@rounds_option(20)
@click.option("--gateways", type=click.IntRange(3, 300), default=100, show_default=True)
@click.option("--poisoners", type=click.IntRange(1), default=5, show_default=True)
@click.option("--attack", "attacks", multiple=True, metavar="NAME", help="[default: all]")
@click.option(
    "--combine", type=click.Choice(["trimmed mean", "median", "mean"]), default="trimmed mean"
)
@click.option(
    "--later-runs",
    type=click.IntRange(1),
    help="Start from a clean release, and poison so many runs after it.",
)
def command(
    data: "Dataset",
    rounds: int,
    gateways: int,
    poisoners: int,
    attacks: tuple[str, ...],
    combine: Any,
    later_runs: int | None,
) -> dict[str, Any]:
    """What a fleet releases when some of its gateways lie. All are invited to every round."""
    from bench.adversary.poisoners import ATTACKS
    from bench.adversary.poisoning import after_a_release, from_the_start
    from coordinator.training.federation import Plan

    possible = [name for name in ATTACKS if name != "backdoor" or data.layout.ports]
    if not set(attacks) <= set(possible):
        raise click.BadParameter(f"these files allow {', '.join(possible)}", param_hint="--attack")
    if poisoners >= gateways:
        raise click.BadParameter("must be fewer than --gateways", param_hint="--poisoners")
    plan, chosen = Plan(rounds=rounds, per_round=gateways, combine=combine), attacks or possible
    if later_runs:
        return after_a_release(
            data, plan, chosen, gateways=gateways, poisoners=poisoners, runs=later_runs
        )
    return from_the_start(data, plan, chosen, gateways=gateways, poisoners=poisoners)
