"""Runs an int8 graph on LiteRT."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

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

CAN_BUILD = NAME == "ai-edge-litert"
"""tflite-runtime runs graphs, but lacks the schema with which they are written."""

_BANNER = b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n"
_banner_seen = threading.Lock()  # acquired once and never released


@contextmanager
def _without_banner() -> Iterator[None]:
    """LiteRT prints a banner to standard error once per process, from C, with no opt-out.

    Whatever else the host writes there in that millisecond is passed on.
    """
    if sys.__stderr__ is None or not _banner_seen.acquire(blocking=False):
        yield
        return
    (reader, writer), original = os.pipe(), os.dup(2)
    os.set_blocking(reader, False)
    os.dup2(writer, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        with os.fdopen(reader, "rb") as pipe:
            if rest := (pipe.read() or b"").replace(_BANNER, b""):
                os.write(2, rest)
        os.close(writer)
        os.close(original)


class Runtime:
    """One graph on one thread. Any thread may call it; calls are serialised."""

    def __init__(self, graph: bytes) -> None:
        try:
            with _without_banner():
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
        self.graph, self._lock = graph, threading.Lock()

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

    def constant(self, tensor: int) -> NDArray[np.integer[Any]]:
        with self._lock:
            return np.asarray(self._interpreter.get_tensor(tensor))

    def symmetric_scales(self) -> dict[int, NDArray[np.float32]]:
        """The scale of each quantised tensor whose zero is 0, or of each of its channels."""
        with self._lock:
            tensors = self._interpreter.get_tensor_details()
        every = {each["index"]: each["quantization_parameters"] for each in tensors}
        return {
            index: each["scales"]
            for index, each in every.items()
            if len(each["scales"]) and not each["zero_points"].any()
        }
