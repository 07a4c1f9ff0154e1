"""Time explanations and measure their faithfulness, against shap and Captum.

Trains a detector on the labelled files, or else on the synthetic ward, and explains a sample of
the test rows that it flags. The JSON also holds each method's insertion curve.
"""

import click

from bench.benchmarks._command import json_option, show
from bench.benchmarks._options import on_trained_detector
from bench.peers.comparison import TimedDetector, compare


@click.command("explain", help=__doc__)
@on_trained_detector
@json_option
def command(trained: TimedDetector, as_json: bool) -> None:
    results = compare(trained)
    if not as_json:
        del results["insertion_curve"]
    show(results, as_json=as_json)
