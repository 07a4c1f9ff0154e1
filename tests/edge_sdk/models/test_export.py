import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from bench.peers.onnx_sessions import centred
from edge_sdk.detect.bundle import LOGIT_STEP, LOGITS, Calibration
from edge_sdk.detect.runtime import Runtime
from edge_sdk.learn.thresholds import fit_calibration
from edge_sdk.models.compact import Compact
from edge_sdk.models.export import export_graph

NETWORK = Compact(96, 4)
WEIGHTS = NETWORK.initial(np.random.default_rng(0)) * 3 + 0.02


def test_the_int8_graph_follows_the_float_network():
    inputs = np.random.default_rng(1).integers(-127, 128, (500, 96), np.int8)
    outputs = Runtime(export_graph(NETWORK, WEIGHTS)).run(inputs)
    expected = NETWORK.logits(centred(NETWORK, WEIGHTS), inputs)
    assert expected.std() > 5 * LOGIT_STEP
    np.testing.assert_allclose(LOGIT_STEP * outputs, expected, atol=2 * LOGIT_STEP)


def test_the_graph_is_integer_throughout_and_runs_on_xnnpack():
    interpreter = Interpreter(model_content=export_graph(NETWORK, WEIGHTS))
    interpreter.allocate_tensors()
    tensors = interpreter.get_tensor_details()
    assert {tensor["dtype"] for tensor in tensors} == {np.int8, np.int32}
    (delegated,) = (op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE")
    assert delegated["outputs"].tolist() == [interpreter.get_output_details()[0]["index"]]


def test_calibration_recovers_a_temperature_and_a_bias():
    attack = np.rint(5000 * Calibration(0.4, -1.5).probability(LOGITS)).astype(int)
    fitted = fit_calibration(5000 - attack, attack)
    assert (fitted.slope, fitted.bias) == pytest.approx((0.4, -1.5), abs=0.01)


@pytest.mark.parametrize("rows", [0, 30])
def test_few_separable_rows_leave_calibration_near_the_identity(rows):
    benign, attack = np.zeros((2, 256), int)
    benign[-40] = attack[40] = rows
    fitted = fit_calibration(benign, attack)
    assert (fitted.slope, fitted.bias) == pytest.approx((1, 0), abs=0.1)


def test_a_detector_that_ranks_backwards_is_calibrated_to_the_share_of_attacks():
    benign, attack = np.zeros((2, 256), int)
    benign[30], attack[-30] = 600, 9400
    p = fit_calibration(benign, attack).probability(LOGITS)
    assert np.average(p, weights=benign + attack) == pytest.approx(0.94, abs=0.01)
