"""A fleet's training plan, and what follows from it for each round."""

from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from coordinator.training import aggregation
from edge_sdk.features.architecture import Architecture
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.privacy.accountant import MAX_EPSILON, MIN_EPSILON


class Plan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a fleet trains.

    Attributes:
        final_rate: The last round's learning rate, as a share of the first's.
        momentum: Of the coordinator's step, in Nesterov's form. It is held down towards 0.7 in
            rounds of fewer than ten gateways, and to that under privacy noise.
        combine: How the groups' updates become one. See `aggregation.combine`.
        adversarial: Train on rows attacked within this much of each number's quantile rank. By
            default 0.01 for `compact`, and 0 for the published detectors.
        site_epsilon: Add noise that hides each site's updates over one run. Every gateway is then
            invited to every round, and few rounds work best.
    """

    architecture: Architecture = Architecture()
    rounds: Annotated[int, Meta(ge=1)] = 80
    per_round: Annotated[int, Meta(ge=3)] = 20
    local: LocalTraining = LocalTraining()
    final_rate: Annotated[float, Meta(gt=0, le=1)] = 0.02
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    combine: aggregation.Aggregation = "bounded mean"
    seed: Annotated[int, Meta(ge=0)] = 0
    adversarial: Annotated[float, Meta(ge=0, le=0.5)] | None = None
    site_epsilon: Annotated[float, Meta(ge=MIN_EPSILON, le=MAX_EPSILON)] | None = None

    @property
    def radius(self) -> float:
        usual = 0.01 if self.architecture.name == "compact" else 0.0
        return usual if self.adversarial is None else self.adversarial

    def local_training(self, done: int, *, private: bool) -> LocalTraining:
        """A gateway's settings after `done` rounds, with or without record-level privacy."""
        local = _for_privacy(self.local) if private else self.local
        return replace(local, rate=local.rate * self.rate_share(done))

    def rate_share(self, done: int) -> float:
        """The learning rate after `done` rounds, as a share of the first round's."""
        return 1 - (1 - self.final_rate) * min(done / max(self.rounds - 1, 1), 1)

    def turns(self, gateways: int) -> int:
        """The rounds that it takes to invite every gateway once."""
        return 1 if self.site_epsilon else max(gateways // self.per_round, 1)

    def invited(self, done: int, turns: int, batches: list[list[str]]) -> list[list[str]]:
        """Batches take turns, shuffled anew each cycle, so all rows weigh and spend the same."""
        cycle, turn = divmod(done, turns)
        order = np.random.default_rng([self.seed, cycle]).permutation(len(batches))
        return [batches[index] for index in order[turn % len(batches) :: turns]]


def _for_privacy(local: LocalTraining) -> LocalTraining:
    """Noise shortens Adam's steps and grows with their number, so this takes few long ones."""
    return replace(
        local,
        steps=min(local.steps, 5),
        batch_size=min(2 * local.batch_size, 4096),
        rate=min(4 * local.rate, 1),
        mu=0,
        clip=max(local.clip / 2, 1e-3),
    )
