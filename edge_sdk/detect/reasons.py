"""An explanation, apart from the detector, so that reading an incident loads no runtime."""

from msgspec import Struct


class Reason(Struct, frozen=True):
    """One feature's contribution to a verdict. `value` and `usual` are in the flow's own units."""

    feature: str
    value: float | str | None
    usual: float | str | None  # None where it is missing, or a text that sums cannot name
    contribution: float  # to the log-odds of an attack


class Explanation(Struct, frozen=True):
    top: list[Reason]
    faithfulness: float  # the insertion AUC, from 0 to 1
