"""Defines a bundle's contents: all that scoring needs, and no flow data.

`edge_sdk.trust.bundle_file` wraps an encoded `Model` in the signed, versioned `.fwb` file.
"""

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.novelty import NoveltyDistance
from edge_sdk.errors import BundleError, check_format
from edge_sdk.features.schema import Schema

# Format 1 is the bare model. Version 0.1 cannot decode a numbered one, and so refuses today's
# features instead of crashing on them.
_FORMAT = 2
_Numbered = tuple[int, msgspec.Raw]

LOGIT_STEP = 0.15
"""The log-odds of one step of an int8 output, which gives a range of about -19 to 19."""

LOGITS = LOGIT_STEP * np.arange(256).astype(np.int8)
"""The log-odds of each output, indexed by its byte."""


class Calibration(msgspec.Struct, frozen=True):
    """A temperature (1 / slope) and a bias on the graph's log-odds."""

    slope: float = 1.0
    bias: float = 0.0

    def probability(self, logits: NDArray[np.floating]) -> NDArray[np.float64]:
        return 0.5 + 0.5 * np.tanh(0.5 * (self.slope * logits.astype(np.float64) + self.bias))


class Model(msgspec.Struct, frozen=True):
    """A detector, ready to run.

    Attributes:
        classes: Benign, then the attacks. The graph has an output for each: the log-odds of an
            attack in the first place, and then a score for each class of attack.
        graph: A full-int8 .tflite file.
        faithfulness_floor: A low quantile of faithfulness on the fleet's held-out alerts.
        novelty: With it, a row far from all benign traffic is referred, whatever its `p`.
        generated: The classes that it knows from generated attacks alone. A device's baseline
            mutes these, and no others, on the device's usual traffic.
        baseline: The site's devices, in a bundle from `fedward learn`. It names addresses, so a
            fleet's release never has one.
        device_types: In a fleet's release, the keyed sketch of what each type of device does.
    """

    schema: Schema
    classes: tuple[str, ...]
    graph: bytes
    calibration: Calibration = Calibration()
    faithfulness_floor: float = 0.0
    novelty: NoveltyDistance | None = None
    generated: tuple[str, ...] = ()
    baseline: bytes = b""
    device_types: bytes = b""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode((_FORMAT, self))

    @classmethod
    def decode(cls, payload: bytes) -> "Model":
        try:
            found: Model | _Numbered = msgspec.msgpack.decode(payload, type=cls | _Numbered)
            if not isinstance(found, tuple):
                return found
            check_format("the detector", found[0], _FORMAT, BundleError)
            return msgspec.msgpack.decode(found[1], type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BundleError(f"the bundle holds no detector: {error}") from None
