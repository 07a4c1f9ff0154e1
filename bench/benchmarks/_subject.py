"""The detector that a benchmark times: federated on the spot, by the shipped code."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from bench.peers.comparison import TimedDetector
from edge_sdk.cli import needs_extra
from edge_sdk.features.architecture import NAMES


def subject_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for add in (
        click.option("--model", type=click.Choice(NAMES), default="compact", help="The detector."),
        click.option("--test", type=Path, metavar="FILE", help="Time on this file's rows."),
        click.argument("files", nargs=-1, type=Path, metavar="[FILE]..."),
    ):
        command = add(command)
    return command


def federated(files: tuple[Path, ...], test: Path | None, model: str = "compact") -> TimedDetector:
    """With the model's default settings, on the labelled files or else on the synthetic ward."""
    with needs_extra("bench"):
        from bench import recipes
        from bench.data.dataset import Dataset
        from bench.simulation import Setup, federate
        from bench.ward import ward_flows, write_conn_log
        from edge_sdk import Detector

    recipe = recipes.load(model)
    with TemporaryDirectory() as folder:
        if not files:
            files = (Path(folder, "conn.log"),)
            write_conn_log(ward_flows(), files[0])
        data = Dataset.read(files, test, architecture=recipe.plan.architecture)
    outcome = federate(data, recipe.plan, Setup(recipe.gateways, recipe.alpha))
    training = outcome.training
    return TimedDetector(
        data, training.network, training.weights, Detector.from_bytes(outcome.bundle)
    )
