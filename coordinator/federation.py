"""From masked sums to a detector: survey, FedProx rounds, export, calibration, evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from coordinator.rounds import RoundResult, Rounds
from edge_sdk.detect.bundle import Model
from edge_sdk.errors import FleetError
from edge_sdk.export.calibration import fit_calibration
from edge_sdk.export.tflite import export_graph
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.schema import Schema, agree_schema
from edge_sdk.flows.layout import Layout
from edge_sdk.learn.compact import Floats
from edge_sdk.learn.fedprox import LocalTraining
from edge_sdk.learn.networks import Network, network_for
from edge_sdk.learn.questions import (
    FAITHFULNESS_BINS,
    FIXED_POINT,
    Counts,
    Evaluate,
    Question,
    Survey,
    Train,
)
from edge_sdk.metrics import rates
from edge_sdk.protocol.tasks import GroupSum, Task

_CLIPPED_SHARE = 0.01
_FLOOR_QUANTILE = 0.05  # of held-out alerts' faithfulness


class Plan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a fleet trains."""

    architecture: Architecture = Architecture()
    rounds: int = 50
    per_round: int = 10
    local: LocalTraining = LocalTraining()
    final_rate: float = 0.1  # as a share of the first round's
    momentum: float = 0.7
    seed: int = 0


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

    @property
    def network(self) -> Network:
        return network_for(self.schema, len(self.classes))


class Answer(NamedTuple):
    """The groups of a round whose sums are possible, and their total counts."""

    result: RoundResult
    groups: list[GroupSum]
    counts: Counts

    @property
    def gateways(self) -> int:
        return sum(len(group.members) for group in self.groups)


class Progress(NamedTuple):
    """A training round. Loss and F1 are of the weights that it began with, on held-out rows."""

    answer: Answer
    loss: float
    f1: float


class Federation:
    """Each method is one or two masked rounds among the gateways that it is given.

    Each raises FleetError if no group finishes, and then changes nothing.
    """

    def __init__(self, rounds: Rounds, plan: Plan) -> None:
        self._rounds, self._plan = rounds, plan
        self._rng = np.random.default_rng(plan.seed)

    def survey(self, gateways: Sequence[str], layout: Layout, classes: tuple[str, ...]) -> Training:
        """Agree a schema and class weights, and start from random weights."""
        answer = self._ask(
            Survey(layout=layout, classes=classes, max_rows=100_000, seed=self._seed()), gateways
        )
        sizes = answer.counts["classes"]
        if not sizes[0] or not sizes[1:].any():
            raise FleetError(f"the gateways hold no {'attack' if sizes[0] else 'benign'} rows")
        benign, attack = answer.counts["cells"]
        schema = agree_schema(layout, benign, attack, self._plan.architecture)
        # Roots, because full inverse frequencies let a handful of rows jolt every update.
        class_weights = np.maximum(sizes, sizes.sum() / 1000) ** -0.5
        class_weights *= sizes.sum() / (class_weights @ sizes)
        weights = network_for(schema, len(classes)).initial(self._rng)
        return Training(
            schema,
            classes,
            tuple(class_weights.tolist()),
            reference_rows=float(sizes.sum() / answer.gateways),
            weights=weights,
            velocity=np.zeros_like(weights),
            # Adam moves a weight by about its rate at each step, seldom always the same way.
            scale=self._plan.local.rate * self._plan.local.steps / 2,
        )

    def train(self, gateways: Sequence[str], training: Training) -> Progress:
        """Advance `training` by one round among a sample of the gateways."""
        plan = self._plan
        done = min(training.rounds / max(plan.rounds - 1, 1), 1)
        rate = plan.local.rate * (1 - (1 - plan.final_rate) * done)
        question = Train(
            layout=training.schema.layout,
            classes=training.classes,
            max_rows=256,
            seed=self._seed(),
            schema=training.schema,
            local=msgspec.structs.replace(plan.local, rate=rate),
            class_weights=training.class_weights,
            reference_rows=training.reference_rows,
        )
        invited = [gateways[i] for i in self._rng.permutation(len(gateways))[: plan.per_round]]
        size = len(training.weights)
        model = training.weights.astype("<f2").tobytes()
        answer = self._ask(question, invited, model, update_size=size, scale=training.scale)

        weight = max(int(answer.counts["weight"]), 1) / FIXED_POINT
        update = np.sum([group.update for group in answer.groups], axis=0) / weight
        training.velocity = plan.momentum * training.velocity + update
        training.weights = training.weights + training.velocity
        clipped = sum(group.clipped for group in answer.groups) / (answer.gateways * size)
        training.scale *= float(np.clip((clipped / _CLIPPED_SHARE) ** 0.15, 0.7, 1.5))
        training.rounds += 1

        confusion = answer.counts["confusion"]
        loss = answer.counts["loss"] / FIXED_POINT / max(confusion.sum(), 1)
        return Progress(answer, float(loss), rates(confusion).f1)

    def finish(self, gateways: Sequence[str], training: Training) -> tuple[Model, Counts]:
        """Export to int8 and calibrate. Returns the model and its evaluation."""
        graph = export_graph(training.network, training.weights)
        model = Model(training.schema, training.classes, graph)
        outputs = self.evaluate(gateways, model, max_explained=0)["outputs"]
        model = msgspec.structs.replace(model, calibration=fit_calibration(*outputs))
        counts = self.evaluate(gateways, model)
        explained = counts["faithfulness"].cumsum()
        floor = explained.searchsorted(_FLOOR_QUANTILE * explained[-1]) / FAITHFULNESS_BINS
        return msgspec.structs.replace(model, faithfulness_floor=float(floor)), counts

    def evaluate(self, gateways: Sequence[str], model: Model, *, max_explained: int = 32) -> Counts:
        """Have the gateways score their held-out rows. The model travels unsigned as a
        release, so no gateway can be made to install it."""
        question = Evaluate(
            layout=model.schema.layout,
            classes=model.classes,
            max_rows=20_000,
            seed=self._seed(),
            players=len(model.schema.players()),
            max_explained=max_explained,
        )
        return self._ask(question, gateways, model.encode()).counts

    def _seed(self) -> int:
        return int(self._rng.integers(1 << 32))

    def _ask(
        self,
        question: Question,
        gateways: Sequence[str],
        model: bytes = b"",
        *,
        update_size: int = 0,
        scale: float = 1.0,
    ) -> Answer:
        settings = msgspec.msgpack.encode(question)
        task = Task(question.kind, settings, model, update_size, scale, question.size)
        result = self._rounds.run(task, gateways)
        groups = [
            group
            for group in result.groups
            if question.is_possible(question.unpack(group.counts), len(group.members))
        ]
        if not groups:
            raise FleetError(f"no group of gateways finished the {question.kind} round")
        total = np.sum([group.counts for group in groups], axis=0)
        return Answer(result, groups, question.unpack(total))
