import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite

from edge_sdk.detect.bundle import LOGIT_STEP
from edge_sdk.detect.runtime import Runtime
from edge_sdk.features.architecture import NAMES, Architecture
from edge_sdk.models.export import export_graph
from tests.recurrent_samples import STREAM, stream, untrained
from tests.samples import TABLE, table


@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.parametrize(
    ("layout", "batch", "settings"),
    [
        (TABLE, table(300), {}),
        (TABLE, table(300), {"features": 1}),
        (STREAM, stream(300), {}),
        (STREAM, stream(300), {"window": 2}),
        (STREAM, stream(300), {"window": 5, "pool": 3}),
    ],
)
def test_the_int8_graph_follows_torch_on_random_weights(name, layout, batch, settings):
    network, weights, inputs = untrained(layout, batch, Architecture(name, **settings))
    inputs = np.random.default_rng(1).integers(-127, 128, inputs.shape, np.int8)
    # Stretched until activations and outputs span many steps, as a trained network's do.
    weights *= 2
    *_, matrix, bias = network.arrays(weights)
    matrix *= 2 / network.logits(weights, inputs).std(0)[:, None]
    bias -= network.logits(weights, inputs).mean(0)
    expected = network.logits(weights, inputs)
    expected[:, 1:] -= expected[:, 1:].mean(1, keepdims=True)
    outputs = LOGIT_STEP * Runtime(export_graph(network, weights)).run(inputs)
    assert np.sqrt(np.square(outputs - expected).mean()) < 0.12 * expected.std()


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_graph_is_integer_throughout_and_in_old_operators(name):
    network, weights, _ = untrained(STREAM, stream(50), Architecture(name))
    model = tflite.ModelT.InitFromPackedBuf(export_graph(network, weights))
    kinds = {tensor.type for tensor in model.subgraphs[0].tensors}
    assert kinds == {tflite.TensorType.INT8, tflite.TensorType.INT32}
    assert max(code.version for code in model.operatorCodes) <= 4
