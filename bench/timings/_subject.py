"""The detector that a benchmark times: federated on the spot, by the shipped code."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from edge_sdk.cli import needs_extra

if TYPE_CHECKING:
    from bench.dataset import Dataset
    from edge_sdk import Detector
    from edge_sdk.learn.compact import Compact, Floats


class Subject(NamedTuple):
    data: "Dataset"
    network: "Compact"
    weights: "Floats"
    detector: "Detector"


def subject_options(command: Callable[..., Any]) -> Callable[..., Any]:
    test = click.option("--test", type=Path, metavar="FILE", help="Time on this file's rows.")
    return click.argument("files", nargs=-1, type=Path, metavar="[FILE]...")(test(command))


def federated(files: tuple[Path, ...], test: Path | None) -> Subject:
    """With default settings, on the labelled files or else on the synthetic ward."""
    with needs_extra("bench"):
        from bench.dataset import Dataset
        from bench.simulation import federate
        from bench.ward import ward_flows, write_conn_log
        from coordinator.federation import Plan
        from edge_sdk import Detector
        from edge_sdk.learn.compact import Compact

    with TemporaryDirectory() as folder:
        if not files:
            files = (Path(folder, "conn.log"),)
            write_conn_log(ward_flows(), files[0])
        data = Dataset.read(files, test)
    outcome = federate(data, Plan())
    detector = Detector.from_bytes(outcome.bundle)
    network = Compact(detector.scorer.encoder.width, len(data.classes))
    return Subject(data, network, outcome.training.weights, detector)
