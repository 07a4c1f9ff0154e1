"""The coordinator's side of the optimiser: a run's state, and how a round's sums advance it."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from coordinator.training import aggregation
from coordinator.training.plan import Plan
from coordinator.training.round_result import RoundResult
from edge_sdk.features.schema import Schema
from edge_sdk.learn.adversarial import Sketch
from edge_sdk.learn.queries import FIXED_POINT, Counts
from edge_sdk.models.compact import Compact, Floats
from edge_sdk.models.networks import Network, network_for
from edge_sdk.protocol.tasks import GroupSum

_CLIPPED_SHARE = 0.01  # of an update's coordinates, which `scale` adapts to
_LEAST_WEIGHT = 0.1  # of a group's mean member
# The penalty takes from the weights a share of what a round's steps can add. As a prior, it is
# worth a fixed number of rows. The cap lets a small fleet still learn.
_PENALTY_ROWS, _MOST_PENALTY = 3000, 0.4
_DECAY = 5  # times the lasso's step
_SAFE_MOMENTUM = 0.7  # more accumulates privacy noise, or the variance of a few gateways


class RoundSums(NamedTuple):
    """The groups of a round whose sums are possible, each with its counts."""

    result: RoundResult
    groups: list[GroupSum]
    counts: list[Counts]

    @property
    def gateways(self) -> int:
        return sum(len(group.members) for group in self.groups)


@dataclass
class Training:
    """A run in progress: all that the next round needs."""

    schema: Schema
    classes: tuple[str, ...]
    class_weights: tuple[float, ...]
    reference_rows: float
    weights: Floats
    velocity: Floats
    scale: float  # gateways clip their updates to this
    rounds: int = 0
    private: bool = False  # whether the first counts carried privacy noise
    ranks: tuple[Sketch, ...] = ()
    momentum: float = _SAFE_MOMENTUM  # of the next round
    usual_norm: float = 0.0  # of a group's mean update, over the learning rate; 0 if unknown
    generated: tuple[str, ...] = ()  # as in `Model`

    @property
    def model(self) -> bytes:
        """The weights as the next round's gateways receive them: one step of momentum ahead."""
        return (self.weights + self.momentum * self.velocity).astype("<f2").tobytes()

    @property
    def network(self) -> Network:
        return network_for(self.schema, len(self.classes))

    def advance(self, answer: RoundSums, plan: Plan, gateways: int) -> None:
        """Apply a round's sums, in a fleet of so many gateways."""
        local = plan.local_training(self.rounds, private=self.private)
        how = "mean" if plan.site_epsilon else plan.combine
        self.velocity = self.momentum * self.velocity + self._combined(answer, how, local.rate)
        self.weights = self.weights + self.velocity
        # Under privacy noise the weights grow so slowly that a penalty only holds them back.
        is_noisy = self.private or plan.site_epsilon
        if isinstance(network := self.network, Compact) and not is_noisy:
            share = min(_PENALTY_ROWS / (self.reference_rows * gateways), _MOST_PENALTY)
            step = share * local.rate * local.steps
            self.weights = network.penalised(self.weights, lasso=step, decay=_DECAY * step)

        most = 0 if is_noisy else 1 - plan.turns(gateways) / gateways
        self.momentum = min(plan.momentum, max(most, _SAFE_MOMENTUM))
        clipped = np.median([group.clipped / len(group.members) for group in answer.groups])
        excess = max(float(clipped), 0) / len(self.weights) / _CLIPPED_SHARE
        self.scale = float(np.clip(self.scale * np.clip(excess**0.15, 0.7, 1.5), 1e-9, 1))
        self.rounds += 1

    def _combined(self, answer: RoundSums, how: aggregation.Aggregation, rate: float) -> Floats:
        updates = [group.update for group in answer.groups]
        # A group that claimed to weigh nothing would otherwise have its sum magnified.
        weights = [
            max(int(counts["weight"]) / FIXED_POINT, _LEAST_WEIGHT * len(group.members))
            for group, counts in zip(answer.groups, answer.counts, strict=True)
        ]
        update = aggregation.combine(updates, weights, how, self.usual_norm * rate or inf)
        if len(updates) >= aggregation.MAJORITY:
            self.usual_norm = aggregation.median_norm(updates, weights) / rate
        return update
