"""Fine-tunes a release for one site, from its int8 graph and the site's own labelled rows."""

from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.detect.runtime import Runtime
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.grid import Cells
from edge_sdk.learn.counting import output_counts
from edge_sdk.learn.fedprox import LocalTraining, ProximalAdam
from edge_sdk.learn.rows import Rows, fingerprints, held_out, in_blocks, label_indexes
from edge_sdk.learn.thresholds import fit_calibration
from edge_sdk.models.compact import Floats, logit_gradient
from edge_sdk.models.tflite_writer import UNIT, serialise, weight_scales

__all__ = ["Personalised", "personalise", "recalibrate"]

_HELD_OUT_SHARE = 0.3
# The fewest held-out rows, of benign and of attack. With no attacks to miss, the cheapest detector
# would be one that never alerts.
_LEAST_HELD_OUT = 10
_MAX_ROWS = 20_000
# `mu` keeps the layer near the fleet's, which detects attacks that this site has never seen.
_TRAINING = LocalTraining(steps=300, batch_size=512, rate=5e-3, mu=0.01)


class Personalised(NamedTuple):
    """A site's own copy of a release, and the cost per held-out row before and after."""

    model: Model
    cost_before: float
    cost_after: float


def personalise(
    model: Model, cells: Cells, labels: NDArray[Any], *, costs: Costs | None = None
) -> Personalised | None:
    """Refit the last layer and the calibration. It works for every architecture, without torch.

    Returns None unless the result costs clearly less than `model` on rows that took no part in the
    refit. Too few benign or attack rows to tell also give None.

    Args:
        cells: The site's rows, oldest first, as a `Site` takes them.
        labels: A class name for each.
    """
    costs, rng = costs or Costs(), np.random.default_rng(0)
    rows = Rows(cells, label_indexes(labels, model.classes))
    firsts = np.unique(fingerprints(cells) + rows.labels.astype(np.uint64), return_index=True)[1]
    rows = rows.take(np.sort(firsts))
    held = held_out(rows, _HELD_OUT_SHARE, ordered=model.schema.layout.ordered)
    fitting, validation = (rows.take(side).sample(_MAX_ROWS, rng) for side in (~held, held))
    if np.bincount(validation.labels > 0, minlength=2).min() < _LEAST_HELD_OUT or held.all():
        return None
    # One layer is too small to memorise its rows, so the same rows can calibrate it.
    candidate = recalibrate(replace(model, graph=_refit(model, fitting, rng)), fitting)
    before, after = (_cost(each, validation, costs) for each in (model, candidate))
    # A saving that one or two rows could account for is chance, and would cost more later.
    saved = (before - after) * len(validation.labels)
    return Personalised(candidate, before, after) if saved > 2 * costs.miss else None


def recalibrate(model: Model, rows: Rows) -> Model:
    """The same graph, with its temperature and bias fitted to these rows."""
    counts = output_counts(rows, Scorer(model).outputs(rows.cells))
    return replace(model, calibration=fit_calibration(*counts))


def _cost(model: Model, rows: Rows, costs: Costs) -> float:
    scorer = Scorer(model)
    return costs.mean(scorer.probabilities, *output_counts(rows, scorer.outputs(rows.cells)))


def _refit(model: Model, rows: Rows, rng: np.random.Generator) -> bytes:
    head, encoder = _OutputLayer(model.graph), encoder_for(model.schema)
    below = Runtime(head.graph_below())
    hidden = np.vstack([below.run(encoder.encode(block)) for block in in_blocks(rows.cells)])
    # Centred, or every step would move the bias too, through the units that are mostly off.
    centre = hidden.mean(0, np.float32) * np.float32(UNIT)
    matrix, bias = head.read()
    start = np.vstack([matrix, bias + centre @ matrix])

    optimiser = ProximalAdam(start.ravel(), _TRAINING)
    layer = optimiser.weights.reshape(start.shape)
    inputs = np.ones((_TRAINING.batch_size, len(start)), np.float32)
    for batch in rng.integers(len(hidden), size=(_TRAINING.steps, _TRAINING.batch_size)):
        inputs[:, :-1] = hidden[batch] * np.float32(UNIT) - centre
        errors = logit_gradient(inputs @ layer, rows.labels[batch]) / len(batch)
        optimiser.step((inputs.T @ errors).astype(np.float32, copy=False).ravel())
    return head.graph_with(layer[:-1], layer[-1] - centre @ layer[:-1])


class _OutputLayer:
    """Edits a graph's last operator: a dense layer from steps of `UNIT` to log-odds."""

    def __init__(self, graph: bytes) -> None:
        self._graph = graph

    def graph_below(self) -> bytes:
        """The graph without its last operator."""
        file, graph, _ = self._open()
        graph.outputs = graph.operators.pop().inputs[:1]
        return serialise(file)

    def read(self) -> tuple[Floats, Floats]:
        """Its (inputs, outputs) matrix and its bias."""
        file, _, (weights, biases) = self._open()
        steps = weights.quantization.scale
        matrix = file.buffers[weights.buffer].data.view(np.int8).reshape(weights.shape).T
        bias = file.buffers[biases.buffer].data.view(np.int32).astype(np.float32)
        return matrix * steps, bias * steps * UNIT

    def graph_with(self, matrix: Floats, bias: Floats) -> bytes:
        file, _, (weights, biases) = self._open()
        steps = weight_scales(matrix)
        for tensor, values, unit in (
            (weights, np.rint(matrix / steps).T.astype(np.int8), 1),
            (biases, np.rint(bias / steps / UNIT).astype(np.int32), UNIT),
        ):
            tensor.quantization.scale = steps * unit
            # A buffer of its own, since equal constants share theirs.
            tensor.buffer = len(file.buffers)
            file.buffers.append(tflite.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return serialise(file)

    def _open(self) -> tuple[Any, Any, list[Any]]:
        file = tflite.ModelT.InitFromPackedBuf(self._graph)
        (graph,) = file.subgraphs
        return file, graph, [graph.tensors[index] for index in graph.operators[-1].inputs[1:]]
