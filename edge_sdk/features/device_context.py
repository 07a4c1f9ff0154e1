"""The detector's inputs that are relative to a flow's device, from the device's baseline."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.baseline import Assessment, Baseline
from edge_sdk.devices.measures import DIRECTIONS, MEASURES
from edge_sdk.devices.services import SERVICE_KINDS
from edge_sdk.features.grid import text_cell
from edge_sdk.flows.layout import Batch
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
_FIRST_WORDS = np.cumsum([0, *map(len, VOCABULARIES.values())])[:-1, None].astype(np.intp)


class DeviceContext:
    """Measures one stream against `baseline`, which may be replaced between batches."""

    columns = ("ts", "src_ip", "dst_ip", "src_port", "dst_port")
    names = ("src_packet_bytes", "dst_packet_bytes", "query_length", *MEASURES)

    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline

    def derive(
        self, batch: Batch, numbers: NDArray[np.float64], out: NDArray[np.float64]
    ) -> Assessment:
        """Fill `out`, a row for each name. `numbers` has a row for each of the layout's."""
        assessment = self.baseline.assess(batch)
        out[:2] = numbers[3:5] / np.maximum(numbers[1:3], 1)
        out[2] = map_texts(len, batch["query"], np.intp) if "query" in batch else 0
        out[3:] = assessment.measured.values
        return assessment


def texts_of(assessment: Assessment, cells: NDArray[np.uint16]) -> NDArray[Any]:
    """The text features, a row for each. Their cells go into `cells`."""
    rows = assessment.measured.rows
    codes = assessment.standing, rows["kind"], rows["direction"], rows["naming"], rows["novelty"]
    words = np.array(codes) + _FIRST_WORDS
    cells[:] = _CELLS.take(words)
    return _WORDS.take(words)
