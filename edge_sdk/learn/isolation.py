"""Runs an untrusted model so that no row can affect another row's output.

Privacy noise is sized for what one row adds to a count. A crafted graph could multiply that by
mixing a batch's rows or keeping state between them, or could reveal a row by failing on it.
"""

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.scorer import Scorer
from edge_sdk.errors import ProtocolError
from edge_sdk.features.extract import columns_of
from edge_sdk.features.grid import Cells
from edge_sdk.features.schema import Schema
from edge_sdk.flows.layout import Layout

# Each of these is stateless and fails on no int8 value. The exporter's own list would not prove
# either, so this one is kept separately.
_STATELESS = (
    *("ADD", "SUB", "MUL", "MAXIMUM", "LOGISTIC", "TANH"),
    *("CONCATENATION", "SPLIT_V", "FULLY_CONNECTED", "L2_NORMALIZATION"),
)


def check_schema(schema: Schema, layout: Layout) -> None:
    """Raise ProtocolError unless every row of the layout can be encoded."""
    columns = range(len(columns_of(layout)))
    if schema.layout != layout or any(each.column not in columns for each in schema.encodings):
        raise ProtocolError("the task's schema does not fit its layout")


def outputs_one_by_one(scorer: Scorer, cells: Cells) -> NDArray[np.int8]:
    """As `Scorer.outputs`. Raises ProtocolError if the graph could carry anything between rows."""
    _check_graph(scorer.model.graph)
    # A graph that cannot run must fail whether or not there are rows.
    scorer.outputs(np.zeros((1, cells.shape[1]), np.uint16))
    outputs = np.empty((len(cells), scorer.runtime.outputs), np.int8)
    for row in range(len(cells)):
        outputs[row] = scorer.outputs(cells[row : row + 1])
    return outputs


def _check_graph(graph: bytes) -> None:
    try:
        from ai_edge_litert import schema_py_generated as tflite
    except ModuleNotFoundError:
        raise ProtocolError("with epsilon, scoring for a fleet needs ai-edge-litert") from None
    model = tflite.ModelT.InitFromPackedBuf(graph)
    known = {getattr(tflite.BuiltinOperator, name) for name in _STATELESS}
    codes = {max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes}
    if not codes <= known or len(model.subgraphs) != 1:
        raise ProtocolError("the task's graph has operators that fedward does not write")
    (body,) = model.subgraphs
    constants = {
        index
        for index, tensor in enumerate(body.tensors)
        if model.buffers[tensor.buffer].data is not None and len(model.buffers[tensor.buffer].data)
    }
    # Anything read before it is written would still hold the row before. Constants may have any
    # type, but a computed size or axis could fail on one row alone.
    written, sound = {*body.inputs, *constants}, True
    for operator in body.operators:
        sound &= written.issuperset(operator.inputs) and written.isdisjoint(operator.outputs)
        written.update(operator.outputs)
    types = {body.tensors[index].type for index in written - constants}
    if not (sound and written.issuperset(body.outputs) and types == {tflite.TensorType.INT8}):
        raise ProtocolError("the task's graph could carry state from one row to the next")
