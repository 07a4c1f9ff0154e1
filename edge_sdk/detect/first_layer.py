"""Runs a graph's first layer as a sum of table rows, and its other layers on LiteRT.

The first layer is most of `compact`'s arithmetic, and a column's share of it depends on the
column's cell alone. The shares are rounded to fit 16 bits, so an output may differ from the whole
graph's by one step. It does not depend on the batch that a row is in.
"""

import struct
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.runtime import Runtime
from edge_sdk.features.encoder import ONE, distinct_inputs
from edge_sdk.features.grid import ABSENT, Cells
from edge_sdk.features.schema import Schema

_Integers = NDArray[np.signedinteger[Any]]

# Units of the table in one step of the layer's output. A layer whose sums are too large for the
# fewest gets a table of 32 bits.
_FEWEST_UNITS, _MOST_UNITS = 10, 256
_MAX_STEPS = 1 << 22
_MAX_WEIGHTS = 1 << 18  # of a layer that gets a table, which takes about 130 bytes for each
_LOOKED_UP_AT_ONCE = 256  # rows. More are summed a column at a time, to stay in the cache.
# Coalitions per matrix product. For more, OpenBLAS uses threads, which are slow on a busy host.
_COALITION_BLOCK = 64

# Indexes of fields in the .tflite schema's tables, and one value of a field.
_MODEL_SUBGRAPHS = 2
_SUBGRAPH_INPUTS, _SUBGRAPH_OPERATORS = 1, 3
_OPERATOR_INPUTS, _OPERATOR_OUTPUTS, _OPERATOR_OPTIONS_TYPE, _OPERATOR_OPTIONS = 1, 2, 3, 4
_FULLY_CONNECTED_OPTIONS, _OPTIONS_ACTIVATION = 8, 0


class SplitGraph(NamedTuple):
    """inputs @ `matrix` + `bias`, rounded to bytes, is what the graph `rest` reads."""

    matrix: NDArray[np.float32]
    bias: NDArray[np.float32]
    rest: bytes


class TabledGraph:
    """A graph whose first layer is looked up by cell. Any thread may call it."""

    def __init__(self, schema: Schema, layer: SplitGraph) -> None:
        self._table, self._places, units = _tabulate(
            schema, layer.matrix.tobytes(), layer.bias.tobytes()
        )
        self._columns = np.array([encoding.column for encoding in schema.encodings], np.intp)
        self._baselines = np.array([[each.baseline] for each in schema.encodings], np.uint16)
        self._offsets = (ABSENT + 1) * np.arange(len(self._columns), dtype=np.intp)[:, None]
        # With half a step, so that dividing rounds to the nearest.
        kind = self._table.dtype
        self._bias = np.floor((layer.bias[None] + 0.5) * units + 0.5).astype(kind)
        self._units, self._least, self._most = (np.array(n, kind) for n in (units, -128, 127))
        self._rest = Runtime(layer.rest)

    def outputs(self, cells: Cells) -> NDArray[np.int8]:
        if len(cells) <= _LOOKED_UP_AT_ONCE:
            sums = np.add.reduce(self._look_up(cells), 0, self._table.dtype)
            sums += self._bias
            return self._finish(sums, self._rest)
        sums = self._bias.repeat(len(cells), 0)
        share, columns = np.empty_like(sums), cells.T[self._columns]
        # A column adds nothing at its baseline, where many stay in every row.
        for n in np.flatnonzero((columns != self._baselines).any(1)).tolist():
            # In its default mode, `take` would write to a copy of `share` first.
            sums += self._table.take(self._places[n].take(columns[n]), 0, share, "clip")
        return self._finish(sums, self._rest)

    def shares(self, row: Cells) -> NDArray[np.float32]:
        """(encodings, channels): what each adds to the first layer. At the baseline it is 0."""
        return self._look_up(row[None])[:, 0].astype(np.float32)

    def first_outputs(
        self, shares: NDArray[np.float32], shown: NDArray[np.bool_]
    ) -> NDArray[np.int8]:
        """The first output for each row of `shown`, which is true for the `shares` that count."""
        members, (for_many, for_few) = shown.astype(np.float32), self._explaining
        if len(shown) % _COALITION_BLOCK:
            rest, products = for_few, members.dot(shares)
        else:
            rest, products = for_many, members.reshape(-1, _COALITION_BLOCK, len(shares)) @ shares
        sums = products.reshape(len(shown), -1).astype(self._table.dtype)
        sums += self._bias
        return self._finish(sums, rest)[:, 0]

    @cached_property
    def _explaining(self) -> tuple[Runtime, Runtime]:
        """Resizing a runtime is slow, so a design's many rows and a curve's few have one each."""
        return Runtime(self._rest.graph), Runtime(self._rest.graph)

    def _look_up(self, cells: Cells) -> _Integers:
        """(encodings, rows, channels)."""
        places = cells.T.take(self._columns, 0).astype(np.intp)
        places += self._offsets
        return self._table.take(self._places.take(places), 0)

    def _finish(self, sums: _Integers, rest: Runtime) -> NDArray[np.int8]:
        sums //= self._units
        return rest.run(sums.clip(self._least, self._most, sums).astype(np.int8))


@lru_cache(1)  # a personalised detector has the first layer of its release
def _tabulate(
    schema: Schema, matrix: bytes, bias: bytes
) -> tuple[_Integers, NDArray[np.intp], int]:
    """The table of shares, each encoding's place in it for each cell, and the units in a step."""
    biases = np.frombuffer(bias, np.float32)
    places = np.empty((len(schema.encodings), ABSENT + 1), np.intp)
    weights = np.frombuffer(matrix, np.float32).reshape(-1, len(biases))
    parts, rows, extremes = [], 0, np.array([biases, biases])
    for encoding, own_places in zip(schema.encodings, places, strict=True):
        inputs, own_places[:] = distinct_inputs(encoding)
        # A share is linear between two edges, so its extremes lie at an edge, or at or by a flag.
        flagged = [flag + way for flag in encoding.flags for way in (-1, 0, 1)]
        corners = own_places[[*encoding.edges, *flagged]] if encoding.edges else slice(None)
        own_places += rows
        own, weights = weights[: inputs.shape[1]], weights[inputs.shape[1] :]
        shares = inputs[corners].astype(np.float32).dot(own)
        extremes += shares.min(0), shares.max(0)
        parts.append((slice(rows, rows := rows + len(inputs)), inputs, own))

    # The rounding of each share may add half a unit.
    room = np.iinfo(np.int16).max - len(parts)
    units = int(min(room / (abs(extremes).max() + 1), _MOST_UNITS))
    kind, units = (np.int16, units) if units >= _FEWEST_UNITS else (np.int32, _MOST_UNITS)
    table: _Integers = np.empty((rows, len(biases)), kind)
    for part, inputs, own in parts:
        shares = inputs.astype(np.float32).dot(own * units)
        table[part] = np.rint(shares, shares)
    return table, places, units


def split_first_layer(runtime: Runtime) -> SplitGraph | None:
    """None unless the graph begins as fedward writes it: a plain dense layer over all inputs."""
    file = _Flatbuffer(runtime.graph)
    body = file.follow(file.items(file.field(file.follow(0), _MODEL_SUBGRAPHS))[0])
    (graph_input,) = file.items(file.field(body, _SUBGRAPH_INPUTS))
    operators = file.field(body, _SUBGRAPH_OPERATORS)
    if operators == body or len(file.items(operators)) < 2:
        return None
    first, *others = map(file.follow, file.items(operators))
    if file.byte(first, _OPERATOR_OPTIONS_TYPE) != _FULLY_CONNECTED_OPTIONS:
        return None
    operands, (result,) = (file.numbers(first, n) for n in (_OPERATOR_INPUTS, _OPERATOR_OUTPUTS))
    read_later = {n for each in others for n in file.numbers(each, _OPERATOR_INPUTS)}
    source, scales = file.read(graph_input), runtime.symmetric_scales()
    if (
        operands[0] != source
        or source in read_later
        or len(operands) != 3
        or not scales.keys() >= {*operands, result}
        or file.byte(file.follow(file.field(first, _OPERATOR_OPTIONS)), _OPTIONS_ACTIVATION)
    ):
        return None
    weights, bias = map(runtime.constant, operands[1:])
    if weights.size > _MAX_WEIGHTS or weights.shape != (len(bias), runtime.inputs):
        return None
    file.write(graph_input, result)
    file.drop_first_item(operators)
    scale = scales[source] * scales[operands[1]] / scales[result]
    matrix = weights.T.astype(np.float32, order="C") * scale
    layer = SplitGraph(matrix, bias.astype(np.float32) * scale, bytes(file.data))
    # A larger layer could overflow even 32 bits.
    return layer if (ONE * abs(matrix).sum(0) + abs(layer.bias)).max() < _MAX_STEPS else None


class _Flatbuffer:
    """Reads and edits offsets in a file that the runtime has verified.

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
        """A field's offset, or the table's own if it lacks that field."""
        index, entry = table - self.read(table), 4 + 2 * number
        return table + (self.read(index + entry, "<H") if entry < self.read(index, "<H") else 0)

    def byte(self, table: int, number: int) -> int:
        """A field that is 0 by default."""
        place = self.field(table, number)
        return 0 if place == table else self.data[place]

    def numbers(self, table: int, number: int) -> list[int]:
        return [self.read(place) for place in self.items(self.field(table, number))]

    def items(self, pointer: int) -> range:
        """A list is its length, and then four bytes for each item."""
        start = self.follow(pointer)
        return range(start + 4, start + 4 + 4 * self.read(start), 4)

    def drop_first_item(self, pointer: int) -> None:
        items = self.items(pointer)
        self.write(items[0], len(items) - 1)
        self.write(pointer, items[0] - pointer)
