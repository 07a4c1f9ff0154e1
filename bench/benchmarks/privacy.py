"""`fedward bench privacy`."""

from typing import TYPE_CHECKING, Any

import click

from bench.benchmarks._labelled import epsilon_option, named, on_labelled_files

if TYPE_CHECKING:
    from bench.data.dataset import Dataset


@click.command("privacy")
@on_labelled_files
@epsilon_option(0, 1)
@click.option("--level", type=click.Choice(["record", "site"]), default="record", show_default=True)
@click.option(
    "--gateways",
    "fleets",
    type=click.IntRange(3),
    multiple=True,
    default=(20, 200, 1000),
    show_default=True,
    help="For the site level. Repeat for several.",
)
@click.option("--rounds", type=click.IntRange(1), help="[default: 80, or 5 at the site level]")
def command(
    data: "Dataset",
    epsilons: tuple[float, ...],
    level: str,
    fleets: tuple[int, ...],
    rounds: int | None,
) -> dict[str, Any]:
    """What differential privacy costs in accuracy, for a row or for a whole site."""
    from bench.adversary.costs import record_level, site_level
    from coordinator.training.federation import Plan

    if level == "record":
        plan = Plan(rounds=rounds) if rounds else Plan()
        return {named(each): record_level(data, plan, each or None) for each in epsilons}
    return {
        f"{count}_gateways": {
            named(each): site_level(
                data, Plan(rounds=rounds or 5, per_round=count, site_epsilon=each or None), count
            )
            for each in epsilons
        }
        for count in fleets
    }
