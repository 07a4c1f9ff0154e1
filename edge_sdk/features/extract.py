"""Extracts a batch's features: the layout's columns and their context, as grid cells."""

from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.baseline import Assessment, Baseline
from edge_sdk.devices.one_flow import OneFlow
from edge_sdk.errors import InputError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.context import FlowContext, TableContext, Windows
from edge_sdk.features.device_context import (
    VOCABULARIES,
    DeviceContext,
    derive_numbers,
    features_of_one,
    texts_of,
)
from edge_sdk.features.grid import MISSING, Cells, number_cells, port_cells, text_cells
from edge_sdk.flows.flow import SPELLINGS, Flow
from edge_sdk.flows.layout import FLOWS, FLOWS_1, Batch, Layout


class Column(NamedTuple):
    """One column of cells. A port has two under one name: a `number` and a `port`."""

    name: str
    kind: Literal["number", "port", "text"]


class Features(NamedTuple):
    cells: Cells  # (rows, columns), and in a window the same columns again for each earlier row
    numbers: NDArray[np.float64]  # (number columns, rows), in their own units
    texts: list[NDArray[Any]]  # the columns after those, which hold names: ports, then texts
    assessment: Assessment | None = None  # for canonical flows

    def value(self, row: int, column: int) -> float | str | None:
        """What a person would read in a `number` or `text` column."""
        if column >= len(self.numbers):
            return str(self.texts[column - len(self.numbers)][row])
        return readable(float(self.numbers[column, row]))


def readable(number: float) -> float | None:
    """A number as JSON can hold it: an int if it is whole, else to seven digits."""
    if number.is_integer():
        return int(number)
    return float(f"{number:.7g}") if np.isfinite(number) else None


def columns_of(layout: Layout) -> list[Column]:
    derived, texts = TableContext.names(layout), layout.categories
    if layout == FLOWS:
        derived, texts = DeviceContext.names, (*texts, *VOCABULARIES)
    elif layout == FLOWS_1:
        derived = FlowContext.names
    return [
        *(Column(name, "number") for name in (*layout.numbers, *layout.ports, *derived)),
        *(Column(name, "port") for name in layout.ports),
        *(Column(name, "text") for name in texts),
    ]


def convert_cells(cells: Cells, source: Layout, target: Layout) -> Cells:
    """One row's cells for another layout. The columns that `source` lacks are missing."""
    had = {column: index for index, column in enumerate(columns_of(source))}
    converted = np.full((len(cells), len(columns_of(target))), MISSING, np.uint16)
    for index, column in enumerate(columns_of(target)):
        if column in had:
            converted[:, index] = cells[:, had[column]]
    return converted


class Extractor:
    """Turns one stream's batches into features. It remembers context, so order matters.

    Args:
        baseline: What canonical flows are measured against. By default it starts empty.
    """

    def __init__(
        self,
        layout: Layout,
        architecture: Architecture = Architecture(),
        baseline: Baseline | None = None,
    ) -> None:
        self._layout, self._architecture = layout, architecture
        self._given = (*layout.numbers, *layout.ports)
        self._columns = columns_of(layout)
        self._number_count = sum(column.kind == "number" for column in self._columns)
        self._needed = {*self._given, *layout.categories}
        self.context: DeviceContext | FlowContext | TableContext | None = None
        if layout in (FLOWS, FLOWS_1):
            self.context = (
                DeviceContext(baseline or Baseline()) if layout == FLOWS else FlowContext()
            )
        elif layout.context:
            self.context = TableContext(layout)
        if self.context:
            self._needed.update(self.context.columns)
        self._windows: Windows | None = None
        if architecture.steps(layout) > 1:
            self._windows = Windows(layout, architecture, len(self._columns))
            self._needed.update(self._windows.columns)
        # One name is repeated, since for a single name `itemgetter` returns no tuple.
        self._needed_in = itemgetter(*self._needed, min(self._needed))

    def extract(self, batch: Batch) -> Features:
        self._check(batch)
        try:
            return self._extract(batch)
        except (AttributeError, IndexError, TypeError, ValueError):
            # Only now, since looking at every value would take longer than scoring.
            if isinstance(self.context, DeviceContext):
                _check_flow_columns(batch)
            raise

    def _extract(self, batch: Batch) -> Features:
        assessment = None
        if isinstance(self.context, DeviceContext):
            assessment = self.context.baseline.assess(batch)
        if assessment and isinstance(assessment.measured, OneFlow):
            cells, numbers, texts = features_of_one(batch, assessment.measured)
        else:
            numbers = self._numbers(batch, assessment)
            cells, texts = self._cells(batch, numbers, assessment)
        if self._windows:
            cells = self._windows.extend(batch, np.ascontiguousarray(cells))
        return Features(cells, numbers, texts, assessment)

    def _check(self, batch: Batch) -> None:
        """Before any context has changed."""
        try:
            lengths = set(map(len, self._needed_in(batch)))
        except KeyError:
            missing = ", ".join(sorted(self._needed - batch.keys())[:5])
            raise InputError(
                f"the detector reads {self._layout.name}; the batch lacks {missing}"
            ) from None
        if len(lengths) > 1:
            raise InputError(f"the batch's columns differ in length: {sorted(lengths)}")
        for name in self._given:
            if not isinstance(column := batch[name], np.ndarray) or column.dtype.kind not in "fi":
                try:
                    np.asarray(column, np.float64)
                except (TypeError, ValueError) as error:
                    raise InputError(f"column {name} must hold numbers: {error}") from None

    def _numbers(self, batch: Batch, assessment: Assessment | None) -> NDArray[np.float64]:
        given = len(self._given)
        numbers = np.empty((self._number_count, len(batch[next(iter(self._needed))])))
        for index, name in enumerate(self._given):
            numbers[index] = batch[name]
        if assessment:
            derive_numbers(batch, assessment, numbers)
        elif isinstance(self.context, FlowContext | TableContext):
            self.context.derive(batch, numbers[:given], numbers[given:])
        return numbers

    def _cells(
        self, batch: Batch, numbers: NDArray[np.float64], assessment: Assessment | None
    ) -> tuple[Cells, list[NDArray[Any]]]:
        # Each column's cells lie together, as the first layer reads them.
        columns = np.empty((len(self._columns), numbers.shape[1]), np.uint16)
        number_cells(numbers, columns[: len(numbers)])
        of_texts = columns[len(numbers) :]
        texts: list[NDArray[Any]] = []
        for ports in numbers[len(self._layout.numbers) : len(self._given)]:
            of_texts[len(texts)] = port_cells(ports)
            texts.append(ports)
        for name in self._layout.categories:
            of_texts[len(texts)] = text_cells(batch[name])
            texts.append(batch[name])
        if assessment:
            texts.extend(texts_of(assessment, of_texts[len(texts) :]))
        return columns.T, texts


def _check_flow_columns(batch: Batch) -> None:
    """Raise `InputError` for the first column that does not hold what a flow's field holds."""
    for name in filter(batch.__contains__, Flow.__struct_fields__):
        column = batch[name]
        if not isinstance(column, np.ndarray) or column.shape != (len(batch["ts"]),):
            fault = "must be a numpy array with one value for each flow"
        elif name not in SPELLINGS and column.dtype.kind not in "fiu":
            fault = f"must hold numbers, with NaN for a missing one, but its type is {column.dtype}"
        elif name in SPELLINGS and not all(isinstance(each, str) for each in column.tolist()):
            fault = "must hold strings, with an empty one for a missing value"
        else:
            continue
        raise InputError(f"column {name} {fault}") from None
