"""`fedward bench explain`."""

from pathlib import Path

import click

from bench.benchmarks._measure import json_option, show
from bench.benchmarks._subject import federated, subject_options
from bench.peers.comparison import compare


@click.command("explain")
@subject_options
@json_option
def command(files: tuple[Path, ...], test: Path | None, model: str, as_json: bool) -> None:
    """An explanation and its faithfulness, beside shap and Captum.

    Federates a detector on the labelled files (none: the synthetic ward), then explains a
    sample of the test rows that it flags. The JSON also holds each method's insertion curve.
    """
    results = compare(federated(files, test, model))
    if not as_json:
        del results["insertion_curve"]
    show(results, as_json=as_json)
