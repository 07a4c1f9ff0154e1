"""A network's float weights to a full-int8 .tflite graph."""

from edge_sdk.detect import runtime
from edge_sdk.errors import FedwardError
from edge_sdk.features.encoder import ONE
from edge_sdk.models.compact import Compact, Floats
from edge_sdk.models.layers import Dense, Layered, Stack
from edge_sdk.models.networks import Network


def export_graph(network: Network, weights: Floats) -> bytes:
    """Raises FedwardError on tflite-runtime, which runs graphs but cannot write them."""
    if not runtime.CAN_BUILD:
        raise FedwardError(f"{runtime.NAME} cannot build a detector: learn on a 64-bit machine")
    from edge_sdk.models.lowering import Lowering
    from edge_sdk.models.tflite_writer import GraphWriter

    if isinstance(network, Compact):
        pairs = network.layers(weights)
        *hidden, (width, classes) = (matrix.shape for matrix, _ in pairs)
        stack: Stack = (*(Dense(*shape) for shape in hidden), Dense(width, classes, "logits"))
        inputs, arrays = hidden[0][0], iter([array.T for pair in pairs for array in pair])
    else:
        assert isinstance(network, Layered)
        inputs, stack, arrays = network.inputs, network.stack, network.arrays(weights)
    writer = GraphWriter()
    source = writer.source(inputs, 1 / ONE)
    (result,) = Lowering(writer, arrays).stack(stack, [source])
    return writer.finish(source, result)
