"""Loads a simulation's settings: a detector's default, a paper's, or a user's file."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from coordinator.training.plan import Plan
from edge_sdk.errors import InputError
from edge_sdk.service.config import load_toml

_FILES = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}
NAMES = tuple(sorted(_FILES))


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a fleet trains, its size, and the Dirichlet `alpha` that partitions its rows."""

    plan: Plan = Plan()
    gateways: Annotated[int, msgspec.Meta(ge=3, le=300)] = 20
    alpha: Annotated[float, msgspec.Meta(ge=1e-3, le=1e6)] = 0.5


def load(name: str, *, gateways: int | None = None, rounds: int | None = None) -> Recipe:
    """The recipe with this name or in this .toml file. The other arguments override it."""
    path = Path(name) if name.lower().endswith(".toml") else _FILES.get(name.lower())
    if not path:
        raise InputError(
            f"no recipe is called {name!r}: choose from {', '.join(NAMES)}, or give a .toml file"
        )
    recipe = load_toml(path, Recipe)
    plan = replace(recipe.plan, rounds=rounds or recipe.plan.rounds)
    return replace(recipe, plan=plan, gateways=gateways or recipe.gateways)
