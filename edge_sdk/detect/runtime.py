"""Runs an int8 graph on LiteRT."""

import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.errors import BundleError

# One runtime under two names: ARMv7 has only the older.
NAME = "ai-edge-litert"
if find_spec("tflite_runtime") and not find_spec("ai_edge_litert"):
    NAME = "tflite-runtime"
    from tflite_runtime.interpreter import Interpreter
else:
    from ai_edge_litert.interpreter import Interpreter


_SUBGRAPHS, _INPUTS, _OPERATORS = 2, 1, 3  # fields of a model and of its subgraph, in the schema
_GREETING = b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n"
_greeted = threading.Lock()  # taken once, and never given back


@contextmanager
def _without_greeting() -> Iterator[None]:
    """LiteRT greets standard error once a process, from C, and has no setting to stop it.

    Whatever else the host writes there in that millisecond is passed on.
    """
    if sys.__stderr__ is None or not _greeted.acquire(blocking=False):
        yield
        return
    (caught, catcher), original = os.pipe(), os.dup(2)
    os.set_blocking(caught, False)
    os.dup2(catcher, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        with os.fdopen(caught, "rb") as pipe:
            if rest := (pipe.read() or b"").replace(_GREETING, b""):
                os.write(2, rest)
        os.close(catcher)
        os.close(original)


class FirstLayer(NamedTuple):
    """(inputs @ `matrix` + `bias`) * `scales`, rounded to bytes, is what the graph `rest` reads."""

    matrix: NDArray[np.float32]
    bias: NDArray[np.float32]
    scales: NDArray[np.float32]
    rest: bytes


class Runtime:
    """One graph on one thread. Any thread may call it; calls take turns."""

    def __init__(self, graph: bytes) -> None:
        try:
            with _without_greeting():
                self._interpreter = Interpreter(model_content=graph, num_threads=1)
                self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise BundleError(f"the bundle's graph does not load: {error}") from None
        (source,), (result,) = (
            self._interpreter.get_input_details(),
            self._interpreter.get_output_details(),
        )
        self._source, self._result = source["index"], result["index"]
        self._rows, self.inputs = source["shape"].tolist()
        self.outputs = int(result["shape"][1])
        self._graph, self._lock = graph, threading.Lock()

    def run(self, inputs: NDArray[np.int8]) -> NDArray[np.int8]:
        """(rows, inputs) to (rows, outputs), for one row or more."""
        interpreter = self._interpreter
        with self._lock:
            if len(inputs) != self._rows:
                interpreter.resize_tensor_input(self._source, inputs.shape)
                interpreter.allocate_tensors()
                self._rows = len(inputs)
            interpreter.set_tensor(self._source, inputs)
            interpreter.invoke()
            outputs: NDArray[np.int8] = interpreter.get_tensor(self._result)
            return outputs

    def first_layer(self) -> FirstLayer | None:
        """None unless the graph begins with one dense layer over all its inputs."""
        interpreter = self._interpreter
        with self._lock:
            # Neither runtime has a public way to read an operator.
            operator = interpreter._get_op_details(0)
            (source, *constants), (result, *_) = (
                operator[side].tolist() for side in ("inputs", "outputs")
            )
            if operator["op_name"] != "FULLY_CONNECTED":
                return None
            matrix, bias = (interpreter.get_tensor(each).astype(np.float32) for each in constants)
            before, weights, after = (
                interpreter._get_tensor_details(each, 0)["quantization_parameters"]["scales"]
                for each in (source, constants[0], result)
            )
        rest = _after_first_operator(self._graph, result)
        return FirstLayer(matrix.T.copy(), bias, before * weights / after, rest)


def _after_first_operator(graph: bytes, result: int) -> bytes:
    """The graph without that operator, whose `result` becomes the input.

    Three numbers change in a flatbuffer that the runtime has verified. LiteRT's own reader of
    the format would add megabytes to a gateway, and tflite-runtime has none.
    """
    data = bytearray(graph)

    def read(place: int, kind: str = "<i") -> int:
        return int(struct.unpack_from(kind, data, place)[0])

    def follow(place: int) -> int:
        return place + read(place)

    def field(table: int, number: int) -> int:
        return table + read(table - read(table) + 4 + 2 * number, "<H")

    body = follow(follow(field(follow(0), _SUBGRAPHS)) + 4)
    inputs, operators = field(body, _INPUTS), field(body, _OPERATORS)
    # A list is its length and then its items, so the shorter one begins an item later.
    for place, value in (
        (follow(inputs) + 4, result),
        (follow(operators) + 4, read(follow(operators)) - 1),
        (operators, read(operators) + 4),
    ):
        struct.pack_into("<i", data, place, value)
    return bytes(data)
