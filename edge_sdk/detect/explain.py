"""KernelSHAP's parts: the sampling design, and the graph's output with features hidden.

A coalition is a set of features that keep the row's values. The others are set to the baseline.
"""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import combinations
from math import comb
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.runtime import Runtime

ValueFunction = Callable[[NDArray[np.bool_]], NDArray[np.int8]]
"""From (coalitions, features), true where a feature is shown, to each coalition's output."""

_LOWEST, _HIGHEST = np.array(-128, np.float32), np.array(127, np.float32)
# Coalitions per matrix product. For more, OpenBLAS uses threads, which are slow on a busy host.
_BLOCK = 64

COALITIONS = 256

# Indexes of fields in the .tflite schema's tables, and one value of a field.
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


class MaskedGraph:
    """Evaluates the graph's first output on one row, for at most `coalitions` per call.

    A wide first layer is linear, so each feature's term in it is computed once, and a coalition
    only adds up its features' terms. float32 holds these integers exactly. They are rounded as
    XNNPACK does on x86; other kernels sometimes differ by one step.
    """

    def __init__(self, runtime: Runtime, coalitions: int) -> None:
        self._runtime = runtime
        self._layer = layer = first_layer(runtime)
        if layer:
            # Written out for every coalition, since numpy takes twice as long to broadcast.
            self._bias, self._scales = np.tile([layer.bias, layer.scales], coalitions)
            # Resizing a runtime is slow, so a design's many rows and a curve's few have one each.
            self._for_many, self._for_few = Runtime(layer.rest), Runtime(layer.rest)

    def value_function(self, words: NDArray[np.uint64], owned: NDArray[np.bool_]) -> ValueFunction:
        """For a row's input words. `owned` is (features, words), true for each word's feature."""
        if not self._layer:
            owners, run = owned.argmax(0), self._runtime.run
            return lambda shown: run((shown.take(owners, 1) * words).view(np.int8))[:, 0]
        (used,) = words.view(np.int8).nonzero()
        inputs = (owned * words).view(np.int8).take(used, 1).astype(np.float32)
        return partial(self._sum_terms, (inputs[:, None] @ self._layer.matrix.take(used, 0))[:, 0])

    def _sum_terms(self, terms: NDArray[np.float32], shown: NDArray[np.bool_]) -> NDArray[np.int8]:
        members = shown.astype(np.float32)
        if len(shown) % _BLOCK:
            rest, sums = self._for_few, members.dot(terms).ravel()
        else:
            rest, sums = self._for_many, (members.reshape(-1, _BLOCK, len(terms)) @ terms).ravel()
        sums += self._bias[: sums.size]
        sums *= self._scales[: sums.size]
        np.rint(sums, sums).clip(_LOWEST, _HIGHEST, sums)
        return rest.run(sums.astype(np.int8).reshape(len(shown), -1))[:, 0]


class Design(NamedTuple):
    """Shapley values are `solver @ values`, given the output for each of `members`."""

    members: NDArray[np.bool_]  # (coalitions, features); the first is empty and the second full
    solver: NDArray[np.float64]  # (features, coalitions)


@lru_cache(maxsize=128)
def design_for(features: int) -> Design:
    """Exact up to eight features. The values always add up to the full output less the empty."""
    halves, weights = _halves(features)
    full = np.ones((1, features), bool)
    members = np.vstack([~full, full, halves, ~halves])

    # With the total shared out evenly, what is left is a least-squares fit that sums to zero.
    # Centring the coalitions keeps the minimum-norm solution on that constraint.
    share = members[2:].mean(1)
    root = np.sqrt(np.tile(weights, 2))
    fit = np.linalg.pinv((members[2:] - share[:, None]) * root[:, None], rcond=1e-9) * root
    on_full = 1 / features - fit @ share
    return Design(members, np.column_stack([-on_full - fit.sum(1), on_full, fit]))


def _halves(features: int) -> tuple[NDArray[np.bool_], list[float]]:
    """One coalition of each complementary pair, and its weight under the Shapley kernel."""
    sizes = list(range(1, features // 2 + 1))
    kernel = {s: (1 if 2 * s == features else 2) / (s * (features - s)) for s in sizes}
    budget = COALITIONS // 2 - 1  # empty and full are a pair too
    chosen: list[tuple[int, ...]] = []
    weights: list[float] = []

    # The smallest coalitions weigh most and are fewest, so take whole sizes while they fit.
    while sizes:
        size = sizes[0]
        pairs = comb(features, size) // (2 if 2 * size == features else 1)
        if pairs > budget - len(chosen):
            break
        chosen += list(combinations(range(features), size))[:pairs]
        weights += [kernel[sizes.pop(0)] / pairs] * pairs

    if sizes and (draws := budget - len(chosen)):
        rng = Random(features)  # numpy's would add 2 MB to a gateway
        mass = np.cumsum([kernel[size] for size in sizes])
        for index in mass.searchsorted((np.arange(draws) + 0.5) / draws * mass[-1]):
            chosen.append(tuple(rng.sample(range(features), sizes[index])))
        weights += [mass[-1] / draws] * draws

    halves = np.zeros((len(chosen), features), bool)
    for half, coalition in zip(halves, chosen, strict=True):
        half[list(coalition)] = True
    return halves, weights


def first_layer(runtime: Runtime) -> FirstLayer | None:
    """Split off the graph's first layer; None unless it is a dense layer over all inputs."""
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

    def items(self, pointer: int) -> range:
        """A list is its length, and then four bytes for each item."""
        start = self.follow(pointer)
        return range(start + 4, start + 4 + 4 * self.read(start), 4)

    def drop_first_item(self, pointer: int) -> None:
        items = self.items(pointer)
        self.write(items[0], len(items) - 1)
        self.write(pointer, items[0] - pointer)
