"""Parts a graph into its first dense layer and the rest."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.runtime import Runtime

# Places of fields in the .tflite schema's tables, and one value of a field.
_MODEL_SUBGRAPHS = 2
_SUBGRAPH_INPUTS, _SUBGRAPH_OPERATORS = 1, 3
_OPERATOR_INPUTS, _OPERATOR_OUTPUTS, _OPERATOR_OPTIONS_TYPE = 1, 2, 3
_FULLY_CONNECTED_OPTIONS = 8


class FirstLayer(NamedTuple):
    """(inputs @ `matrix` + `bias`) * `scales`, rounded to bytes, is what the graph `rest` reads."""

    matrix: NDArray[np.float32]
    bias: NDArray[np.float32]
    scales: NDArray[np.float32]
    rest: bytes


def first_layer(runtime: Runtime) -> FirstLayer | None:
    """None unless the graph begins with one dense layer over all its inputs."""
    file = _Flatbuffer(runtime.graph)
    body = file.follow(file.items(file.field(file.follow(0), _MODEL_SUBGRAPHS))[0])
    operators = file.field(body, _SUBGRAPH_OPERATORS)
    first = file.follow(file.items(operators)[0])
    kind = file.field(first, _OPERATOR_OPTIONS_TYPE)
    if kind == first or file.data[kind] != _FULLY_CONNECTED_OPTIONS:
        return None
    (source, weights, bias), (result,) = (
        map(file.read, file.items(file.field(first, side)))
        for side in (_OPERATOR_INPUTS, _OPERATOR_OUTPUTS)
    )
    file.write(file.items(file.field(body, _SUBGRAPH_INPUTS))[0], result)
    file.drop_first_item(operators)
    scales = runtime.scales()
    return FirstLayer(
        runtime.constant(weights).T.astype(np.float32, order="C"),
        runtime.constant(bias).astype(np.float32),
        scales[source] * scales[weights] / scales[result],
        bytes(file.data),
    )


class _Flatbuffer:
    """Places in a file that the runtime has verified.

    LiteRT's own reader would add megabytes to a gateway, and tflite-runtime has none.
    """

    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)

    def read(self, place: int, kind: str = "<i") -> int:
        return int(struct.unpack_from(kind, self.data, place)[0])

    def write(self, place: int, value: int) -> None:
        struct.pack_into("<i", self.data, place, value)

    def follow(self, pointer: int) -> int:
        return pointer + self.read(pointer)

    def field(self, table: int, number: int) -> int:
        """The table's own place, if it lacks that field."""
        index, entry = table - self.read(table), 4 + 2 * number
        return table + (self.read(index + entry, "<H") if entry < self.read(index, "<H") else 0)

    def items(self, pointer: int) -> range:
        """A list is its length, and then four bytes for each item."""
        start = self.follow(pointer)
        return range(start + 4, start + 4 + 4 * self.read(start), 4)

    def drop_first_item(self, pointer: int) -> None:
        items = self.items(pointer)
        self.write(items[0], len(items) - 1)
        self.write(pointer, items[0] - pointer)
