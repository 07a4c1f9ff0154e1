"""`fedward bench inference`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from bench.timings._measure import beside, has_peer, json_option, race, show
from bench.timings._subject import Subject, federated, subject_options


@click.command("inference")
@subject_options
@json_option
def command(files: tuple[Path, ...], test: Path | None, as_json: bool) -> None:
    """The graph and a training step, beside ONNX Runtime and torch.

    Federates a detector on the labelled files (none: the synthetic ward), then times it on
    one thread.
    """
    subject = federated(files, test)
    peers = {name for name in ("onnxruntime", "torch") if has_peer(name)}
    results: dict[str, Any] = {"parameters": len(subject.weights)}
    for rows in (1, 256, 4096):
        results[f"graph_{rows}_at_a_time"] = _graph(subject, rows, peers)
    results["training_step"] = _training_step(subject, peers)
    show(results, as_json=as_json)


def _graph(subject: Subject, rows: int, peers: set[str]) -> dict[str, float]:
    import numpy as np

    from bench.peers import TorchCompact, onnx_int8
    from edge_sdk.features.schema import ONE
    from edge_sdk.learn.fedprox import LocalTraining

    scorer, network, weights = (
        subject.detector.scorer,
        subject.network,
        subject.weights,
    )
    cells = subject.data.test.features.cells
    inputs = scorer.encoder.encode(cells[np.arange(rows) % len(cells)])
    entrants: dict[str, Any] = {"fedward": lambda: scorer.runtime.run(inputs)}
    if "onnxruntime" in peers:
        feed = {"x0": inputs.view(np.uint8) ^ 128}
        for name, seven_bit in (("onnxruntime", False), ("onnxruntime_7_bit", True)):
            entrants[name] = partial(
                onnx_int8(network, weights, seven_bit=seven_bit).run, None, feed
            )
    if "torch" not in peers:
        return beside(race(entrants), per=rows)

    import torch

    module, floats = (
        TorchCompact(network, weights, LocalTraining()).module,
        torch.tensor(inputs) / ONE,
    )
    with torch.inference_mode():
        return beside(race({**entrants, "torch": lambda: module(floats)}), per=rows)


def _training_step(subject: Subject, peers: set[str]) -> dict[str, float]:
    import numpy as np

    from bench.peers import TorchCompact
    from edge_sdk.learn.fedprox import LocalTraining, ProximalAdam
    from edge_sdk.learn.rows import label_indexes

    settings, network, part = LocalTraining(), subject.network, subject.data.training
    rows = np.random.default_rng(0).choice(len(part.labels), settings.batch_size)
    batch = (
        subject.detector.scorer.encoder.encode(part.features.cells[rows]),
        label_indexes(part.labels[rows], subject.data.classes),
        np.full(len(rows), 1 / len(rows), np.float32),
    )
    ours = ProximalAdam(subject.weights, settings)
    entrants: dict[str, Any] = {
        "fedward": lambda: ours.step(network.gradient(ours.weights, *batch))
    }
    if "torch" not in peers:
        return beside(race(entrants))

    theirs = TorchCompact(network, ours.weights, settings)
    theirs.step(*batch)
    gap = abs(theirs.flat(lambda p: p.grad) - network.gradient(ours.weights, *batch)).max()
    seconds = race({**entrants, "torch": lambda: theirs.step(*batch)})
    return {**beside(seconds), "largest_gradient_difference": float(gap)}
