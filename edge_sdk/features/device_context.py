"""The detector's inputs that are relative to a flow's device, from the device's baseline."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.baseline import Assessment, Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.measures import DIRECTIONS, MEASURES
from edge_sdk.devices.one_flow import OneFlow
from edge_sdk.devices.services import SERVICE_KINDS
from edge_sdk.features.grid import Cells, number_cells, text_cell
from edge_sdk.flows.layout import FLOWS, Batch
from edge_sdk.flows.repeats import map_texts

VOCABULARIES: dict[str, tuple[str, ...]] = {
    "standing": ("known", "outside its envelope", "roaming", "new", "not judged", "known"),
    "service": SERVICE_KINDS,
    "direction": DIRECTIONS,
    "naming": ("not needed", "looked up", "no name", "forged name"),
    "novelty": (
        *("nothing", "peer on this service", "peer", "service", "peer and service"),
        *("first Internet contact", "first inbound connection"),
    ),
}
"""Each text feature's words, in the order of the baseline's codes. Bundles depend on them."""

_WORDS = np.array([word for words in VOCABULARIES.values() for word in words], object)
_CELLS = np.array(list(map(text_cell, _WORDS)), np.uint16)
_FIRST_WORDS = np.cumsum([0, *map(len, VOCABULARIES.values())], dtype=np.intp)[:-1, None]
_CODES = ("kind", "direction", "naming", "novelty")  # a behaviour's fields, after the standing
_codes_of = attrgetter(*_CODES)


class DeviceContext:
    """Holds the `baseline` that one stream is measured against. Replace it between batches."""

    columns = ("ts", "src_ip", "dst_ip", "src_port", "dst_port")
    names = ("src_packet_bytes", "dst_packet_bytes", "query_length", *MEASURES)

    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline


def derive_numbers(batch: Batch, assessment: Assessment, numbers: NDArray[np.float64]) -> None:
    """`numbers` has a row for each of the layout's, and is filled for each of the context's."""
    numbers[5:7] = numbers[3:5] / np.maximum(numbers[1:3], 1)
    numbers[7] = map_texts(len, batch["query"], np.intp) if "query" in batch else 0
    numbers[8:] = assessment.measured.values


def texts_of(assessment: Assessment, cells: Cells) -> NDArray[Any]:
    """The text features, a row for each. Their cells go into `cells`."""
    codes = assessment.standing, *(assessment.measured.rows[name] for name in _CODES)
    return _texts(np.array(codes), cells)


def features_of_one(
    batch: Batch, flow: OneFlow
) -> tuple[Cells, NDArray[np.float64], list[NDArray[Any]]]:
    """The cells, numbers and texts of a single flow, in a fifth of the calls to numpy."""
    _, packets, answers, sent, received = flow.numbers
    query = batch["query"].item() if "query" in batch else ""
    derived = sent / max(packets, 1), received / max(answers, 1), len(query)
    numbers = np.array((*flow.numbers, *derived, *flow.measures), np.float64)
    cells, texts = _row_with(batch["proto"].item(), flow.is_known, _codes_of(flow.behaviour))
    cells = cells.copy()
    number_cells(numbers, cells[0, : len(numbers)])
    return cells, numbers[:, None], [batch["proto"], *texts]


@lru_cache(maxsize=256)
def _row_with(proto: str, is_known: bool, codes: tuple[int, ...]) -> tuple[Cells, list[Any]]:
    """A row of cells in which only the texts are filled, and the context's texts."""
    columns = *FLOWS.numbers, *DeviceContext.names, *FLOWS.categories, *VOCABULARIES
    cells = np.zeros((1, len(columns)), np.uint16)
    standing = Standing.KNOWN if is_known else Standing.UNJUDGED
    texts = _texts(np.array((standing, *codes))[:, None], cells.T[-len(VOCABULARIES) :])
    texts.flags.writeable = False
    cells[0, -len(VOCABULARIES) - 1] = text_cell(proto)
    return cells, list(texts)


def _texts(codes: NDArray[Any], cells: Cells) -> NDArray[Any]:
    words = codes + _FIRST_WORDS
    cells[:] = _CELLS.take(words)
    texts: NDArray[Any] = _WORDS.take(words)
    return texts
