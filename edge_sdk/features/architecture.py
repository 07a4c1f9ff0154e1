"""Names the kind of detector that a fleet trains, with its settings."""

from typing import TYPE_CHECKING, Annotated, Literal, get_args

from msgspec import Meta, Struct

if TYPE_CHECKING:  # commands list the names in their help, which must not wait for numpy
    from edge_sdk.flows.layout import Layout

Name = Literal["compact", "bilstm", "cnn-lstm", "cnn-rnn"]
NAMES: tuple[Name, ...] = get_args(Name)


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    """A detector and its settings. The bounds are a gateway's limits.

    Attributes:
        features: Keep only this many, by mutual information with the label. None keeps all.
        window: The most rows that `bilstm` and `cnn-rnn` read: one, and its host's before it.
        seconds: Leave out of a window the flows that began further than this from its newest.
        pool: How many steps the max-pooling of `cnn-lstm` and `cnn-rnn` merges.
        dropout: The share of activations that a recurrent detector drops in training.
    """

    name: Name = "compact"
    features: Annotated[int, Meta(ge=1)] | None = None
    window: Annotated[int, Meta(ge=1, le=64)] = 16
    seconds: Annotated[float, Meta(gt=0)] | None = None
    pool: Annotated[int, Meta(ge=1, le=16)] = 2
    dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.0

    def steps(self, layout: "Layout") -> int:
        """Rows in a window. It is 1 for unordered files, whose sorting could leak labels."""
        return self.window if layout.ordered and self.name in ("bilstm", "cnn-rnn") else 1
