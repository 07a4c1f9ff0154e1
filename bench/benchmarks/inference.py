"""Time inference and a training step, against ONNX Runtime and torch.

Trains a detector on the labelled files, or else on the synthetic ward, and times it on one thread.
A pruned peer skips the work that fedward's graph skips.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks._options import on_trained_detector
from bench.harness.stopwatch import has_peer, speed_figures, time_interleaved
from bench.peers.comparison import TimedDetector
from bench.peers.onnx_sessions import onnx_int8, onnx_quantised
from edge_sdk.features.encoder import ONE
from edge_sdk.learn.fedprox import LocalTraining, ProximalAdam
from edge_sdk.learn.rows import label_indexes
from edge_sdk.models.compact import Compact

_ONNX_KERNELS = {"onnxruntime": False, "onnxruntime_7_bit": True}
_BATCH, _PEER_BLOCK = 4096, 512  # a whole graph is fastest while its inputs stay in the cache


@benchmark("inference", __doc__)
@on_trained_detector
def command(trained: TimedDetector) -> Results:
    return compare(trained)


def compare(trained: TimedDetector, *, passes: int = 15) -> Results:
    peers = {name for name in ("onnxruntime", "torch") if has_peer(name)}
    encoder, cells = trained.detector.scorer.encoder, trained.data.test.features.cells
    results: Results = {"parameters": len(trained.weights), "window": encoder.steps}
    runners = _runners(trained, peers)
    with ExitStack() as stack:
        if "torch" in peers:
            import torch

            stack.enter_context(torch.inference_mode())
        for rows in (1, 256, 4096 // encoder.steps):
            if (title := f"graph_{rows}_at_a_time") not in results:
                inputs = encoder.encode(cells[np.arange(rows) % len(cells)])
                calls = {name: prepare(inputs) for name, prepare in runners.items()}
                results[title] = speed_figures(time_interleaved(calls, passes=passes), per=rows)
    if isinstance(trained.network, Compact):
        results["cells_to_outputs"] = _cells_to_outputs(trained, peers, passes)
    results["training_step"] = _training_step(trained, peers, passes)
    return results


def _cells_to_outputs(trained: TimedDetector, peers: set[str], passes: int) -> dict[str, float]:
    """The first layer as a table, against fedward's encoding followed by a whole graph."""
    network, scorer, every = trained.network, trained.detector.scorer, trained.data.test.features
    assert isinstance(network, Compact)
    cells = every.cells[np.arange(_BATCH) % len(every.cells)]
    blocks = np.split(cells, _BATCH // _PEER_BLOCK)

    def on_onnx(session: Any) -> object:
        # Its inputs should be shifted by 128. That would cost nothing in the encoder's table.
        return [session.run(None, {"x0": scorer.encoder.encode(b).view(np.uint8)}) for b in blocks]

    calls: dict[str, Callable[[], object]] = {
        "fedward": partial(scorer.outputs, cells),
        "whole_graph": lambda: [scorer.runtime.run(scorer.encoder.encode(b)) for b in blocks],
    }
    for name, seven_bit in _ONNX_KERNELS.items() if "onnxruntime" in peers else ():
        calls[name] = partial(on_onnx, onnx_int8(network, trained.weights, seven_bit=seven_bit))
    whole = scorer.runtime.run(scorer.encoder.encode(every.cells))
    gaps = abs(scorer.outputs(every.cells).astype(int) - whole)
    return speed_figures(time_interleaved(calls, passes=passes), per=_BATCH) | {
        "largest_gap_in_steps": int(gaps.max()),
        "share_with_another_p": float(gaps[:, 0].astype(bool).mean()),
    }


def _runners(
    trained: TimedDetector, peers: set[str]
) -> dict[str, Callable[[Any], Callable[[], Any]]]:
    """For each runtime, a function that binds int8 inputs to a call. Conversion is not timed."""

    def on_onnx(session: Any, convert: Callable[[Any], Any], inputs: Any) -> Callable[[], Any]:
        return partial(session.run, None, {"x0": convert(inputs)})

    def on_torch(module: Any, inputs: Any) -> Callable[[], Any]:
        return partial(module, torch.tensor(inputs) / ONE)

    network, scorer = trained.network, trained.detector.scorer
    kernels = _ONNX_KERNELS if "onnxruntime" in peers else {}
    runners: dict[str, Any] = {"fedward": partial(partial, scorer.runtime.run)}
    if isinstance(network, Compact):
        for name, seven_bit in kernels.items():
            session = onnx_int8(network, trained.weights, seven_bit=seven_bit)
            runners[name] = partial(on_onnx, session, lambda x: x.view(np.uint8) ^ 128)
        kernels = {}
    if "torch" in peers:
        import torch

        for form, module in trained.in_torch().items():
            for name, seven_bit in kernels.items():
                session = onnx_quantised(module, scorer.encoder.width, seven_bit=seven_bit)
                runners[name + form] = partial(on_onnx, session, lambda x: x / np.float32(ONE))
            runners["torch" + form] = partial(on_torch, module)
    return runners


def _training_step(trained: TimedDetector, peers: set[str], passes: int) -> dict[str, float]:
    """Only `compact` has a peer, because the recurrent detectors already train with torch."""
    settings, network, part = LocalTraining(), trained.network, trained.data.training
    rows = np.random.default_rng(0).choice(len(part.labels), settings.batch_size)
    batch = (
        trained.detector.scorer.encoder.encode(part.features.cells[rows]),
        label_indexes(part.labels[rows], trained.data.classes),
        np.full(len(rows), 1 / len(rows), np.float32),
    )
    ours = ProximalAdam(trained.weights, settings)
    calls: dict[str, Any] = {"fedward": lambda: ours.step(network.gradient(ours.weights, *batch))}
    if "torch" not in peers or not isinstance(network, Compact):
        return speed_figures(time_interleaved(calls, passes=passes))

    from bench.peers.torch_models import TorchCompact

    theirs = TorchCompact(network, ours.weights, settings)
    theirs.step(*batch)
    gap = abs(theirs.flat(lambda p: p.grad) - network.gradient(ours.weights, *batch)).max()
    seconds = time_interleaved({**calls, "torch": lambda: theirs.step(*batch)}, passes=passes)
    return {**speed_figures(seconds), "largest_gradient_difference": float(gap)}
