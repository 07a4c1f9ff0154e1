"""Named settings for a simulation: each paper's own, and a default for each detector."""

from importlib.resources import files
from typing import Annotated

import msgspec

from coordinator.federation import Plan
from edge_sdk.errors import InputError

NAMES = tuple(
    sorted(
        file.name.removesuffix(".toml")
        for file in files(__name__).iterdir()
        if file.name.endswith(".toml")
    )
)


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a fleet trains, its size, and the Dirichlet `alpha` by which rows are dealt to it."""

    plan: Plan = Plan()
    gateways: Annotated[int, msgspec.Meta(ge=3)] = 20
    alpha: Annotated[float, msgspec.Meta(gt=0)] = 0.5


def load(name: str) -> Recipe:
    if name not in NAMES:
        raise InputError(f"no recipe is called {name!r}: choose from {', '.join(NAMES)}")
    return msgspec.toml.decode((files(__name__) / f"{name}.toml").read_bytes(), type=Recipe)
