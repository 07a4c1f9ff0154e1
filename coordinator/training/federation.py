"""Trains a detector from masked sums: counts, FedProx rounds, export, calibration, evaluation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from coordinator.training import aggregation
from coordinator.training.optimiser import RoundSums, Training
from coordinator.training.plan import Plan
from coordinator.training.round_result import DEFENDED_FLEET, Choose, RoundResult
from edge_sdk.detect import novelty
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.metrics import rates
from edge_sdk.devices import sketch
from edge_sdk.errors import FleetError, InputError
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.features.schema import agree_schema
from edge_sdk.flows.layout import FLOWS, Layout
from edge_sdk.learn import private_bins
from edge_sdk.learn.adversarial import Ranks, Sketch
from edge_sdk.learn.queries import (
    FAITHFULNESS_BINS,
    FIXED_POINT,
    Census,
    Counts,
    Evaluate,
    Moments,
    Observe,
    Query,
    Survey,
    Train,
    attacks_are_generated,
)
from edge_sdk.learn.thresholds import calibration_from, fit_calibration
from edge_sdk.learn.unlabelled import GENERATED
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from edge_sdk.privacy.accountant import Accountant
from edge_sdk.protocol.messages import MAX_COHORT, MIN_BATCH
from edge_sdk.protocol.tasks import Task

_OBSERVED_GROUP = 20
_RETRIES = 2
_SITE_LENGTH = 3.0  # of an update in the first round, under site-level privacy
_FLOOR_QUANTILE = 0.05  # of held-out alerts' faithfulness

# Of a row's privacy allowance, over one run. There are two evaluations, and observation has the
# remaining tenth.
_SURVEY_SHARE, _TRAINING_SHARE, _EVALUATION_SHARE = 0.15, 0.65, 0.05


class Progress(NamedTuple):
    """A training round. Loss and F1 are of the weights that it began with, on held-out rows.

    They are None if no gateway reported them. Gateways with `epsilon` never do.
    """

    answer: RoundSums
    loss: float | None
    f1: float | None


class TrainedModel(NamedTuple):
    """A whole run's result. `groups` holds the evaluation's counts, for the release gate."""

    training: Training
    model: Model
    groups: list[Counts]


def _only_generated(classes: tuple[str, ...], census: Sequence[Counts]) -> tuple[str, ...]:
    """The classes that a baseline may mute, since nobody has labelled them on known behaviour."""
    if not attacks_are_generated(census):
        return ()
    taught = np.any([group["taught"] for group in census], axis=0)
    return tuple(name for name in compress(classes, ~taught) if name in GENERATED)


class Federation:
    """Runs masked rounds among the gateways that each method is given.

    A step raises FleetError if no group finishes, and then changes nothing.

    Args:
        run: `Rounds.run`, or something that calls it with other deadlines or keeps its results.
    """

    def __init__(self, run: Callable[..., RoundResult], plan: Plan) -> None:
        self._run, self._plan = run, plan
        self._rng = np.random.default_rng(plan.seed)

    def train_model(
        self,
        gateways: Sequence[str],
        layout: Layout,
        classes: tuple[str, ...],
        *,
        current: Model | None = None,
        on_round: Callable[[Progress], object] = lambda _: None,
    ) -> TrainedModel:
        """Every step of a run, in order. The daemon takes them singly, and stores each result."""
        training = self.train_weights(gateways, layout, classes, on_round)
        model, groups = self.finish(gateways, self.export(gateways, training), current)
        return TrainedModel(training, model, groups)

    def train_weights(
        self,
        gateways: Sequence[str],
        layout: Layout,
        classes: tuple[str, ...],
        on_round: Callable[[Progress], object] = lambda _: None,
    ) -> Training:
        """`begin`, and then all the plan's training rounds."""
        training = self.begin(gateways, layout, classes)
        for _ in range(self._plan.rounds):
            on_round(self.train(gateways, training))
        return training

    def begin(self, gateways: Sequence[str], layout: Layout, classes: tuple[str, ...]) -> Training:
        """Agree class weights, and a table's bins, and start from random weights."""
        query = (Census if layout == FLOWS else Survey)(
            layout=layout,
            classes=classes,
            max_rows=100_000,
            seed=self._seed(),
            privacy_share=_SURVEY_SHARE,
        )
        answer = self._ask_a_majority(query, gateways)
        groups = aggregation.without_noisy(answer.counts)
        claimed = [each["classes"].sum() for each in groups]
        if layout != FLOWS:
            claimed = np.maximum(claimed, [c["cells"].sum((0, 2)).max() for c in groups]).tolist()
        counts = aggregation.total(aggregation.capped(groups, claimed))
        sizes, private = counts["classes"], bool(counts["variance"])
        if not sizes[0] or not sizes[1:].any():
            lack = "too few {} rows for their privacy noise" if counts["variance"] else "no {} rows"
            raise FleetError("the gateways hold " + lack.format("attack" if sizes[0] else "benign"))
        ranks: tuple[Sketch, ...] = ()
        if layout == FLOWS:
            schema = flow_schema(self._plan.architecture)
        else:
            benign, attack = counts["cells"]
            schema = agree_schema(
                layout, benign, attack, self._plan.architecture, separate=not private
            )
            if private:
                schema = private_bins.with_wide_edges(schema)
            elif self._plan.radius:
                ranks = Ranks(layout, benign + attack).sketch()
        local = self._plan.local_training(0, private=private)
        # Square roots, because inverse frequencies let a few rows dominate every update. The
        # floor keeps them within a gateway's `MAX_CLASS_RATIO`.
        class_weights = np.maximum(sizes, sizes.sum() / 1000) ** -0.5
        class_weights *= sizes.sum() / (class_weights @ sizes)
        weights = network_for(schema, len(classes)).initial(self._rng)
        return Training(
            schema,
            classes,
            tuple(class_weights.tolist()),
            reference_rows=max(float(sizes.sum() / answer.gateways), 1),
            weights=weights,
            velocity=np.zeros_like(weights),
            # Adam moves a weight by about its rate at each step, seldom always the same way.
            scale=local.rate * local.steps / 2,
            private=private,
            ranks=ranks,
            generated=_only_generated(classes, groups) if layout == FLOWS else (),
        )

    def train(self, gateways: Sequence[str], training: Training) -> Progress:
        """Advance `training` by one round among a sample of the gateways."""
        plan, done, turns = self._plan, training.rounds, self._plan.turns(len(gateways))
        query = Train(
            layout=training.schema.layout,
            classes=training.classes,
            max_rows=256,
            seed=self._seed(),
            privacy_share=_TRAINING_SHARE / -(-plan.rounds // turns),
            schema=training.schema,
            local=plan.local_training(done, private=training.private),
            class_weights=training.class_weights,
            reference_rows=training.reference_rows,
            adversarial=0.0 if training.private else plan.radius,
            ranks=training.ranks,
        )
        size, scale, noise = MIN_BATCH, training.scale, 0.0
        if plan.site_epsilon:
            # Each group's sum carries the full noise, so the fewer groups the better.
            size, scale = MAX_COHORT, _SITE_LENGTH * plan.rate_share(done)
            noise = Accountant(plan.site_epsilon).multiplier(1, steps=plan.rounds)
        answer = self._ask(
            query,
            gateways,
            size,
            partial(plan.invited, done, turns),
            model=training.model,
            update_size=len(training.weights),
            scale=scale,
            noise=noise,
        )
        training.advance(answer, plan, len(gateways))
        counts = aggregation.total(answer.counts)
        if not (rows := counts["confusion"].sum()):
            return Progress(answer, None, None)
        return Progress(
            answer, float(counts["loss"] / FIXED_POINT / rows), rates(counts["confusion"]).f1
        )

    def export(self, gateways: Sequence[str], training: Training) -> Model:
        """The weights as an int8 model, not yet calibrated.

        A model of a table scores novelty too, if a group supplies moments. Gateways with
        `epsilon` do not. For canonical flows, each site's baseline says what is new.
        """
        schema, classes = training.schema, training.classes
        model = Model(schema, classes, export_graph(training.network, training.weights))
        if schema.layout == FLOWS:
            return replace(model, generated=training.generated)
        query = Moments(
            layout=schema.layout,
            classes=classes,
            max_rows=novelty.MAX_ROWS,
            seed=self._seed(),
            schema=schema,
        )
        try:
            answer = self._ask(query, gateways)
            fitted = novelty.fit_novelty(schema, aggregation.total(answer.counts)["moments"])
        except (FleetError, InputError):
            return model
        return replace(model, novelty=fitted)

    def finish(
        self, gateways: Sequence[str], model: Model, current: Model | None = None
    ) -> tuple[Model, list[Counts]]:
        """Calibrate a model, new or old, and then evaluate it, beside any `current` release.

        Returns it ready for release, with the evaluation's counts for each credible group.
        """
        groups = self._evaluate(gateways, model, None, 0)
        benign, attack = aggregation.total(groups)["outputs"]
        # Generated rows say nothing of how common attacks are, and some are ambiguous on purpose.
        generated = attacks_are_generated(groups)
        calibration = calibration_from() if generated else fit_calibration(benign, attack)
        model = replace(model, calibration=calibration)
        groups = self._evaluate(gateways, model, current, 32)
        explained = aggregation.total(groups)["faithfulness"].cumsum()
        floor = explained.searchsorted(_FLOOR_QUANTILE * explained[-1]) / FAITHFULNESS_BINS
        return replace(model, faithfulness_floor=float(floor)), groups

    def device_types(self, gateways: Sequence[str]) -> bytes | None:
        """What several batches' devices have in common, or None if too few batches answered."""
        if len(gateways) < sketch.MIN_BATCHES * MIN_BATCH:
            return None
        task = Task(sketch.SKETCH, b"", counts_size=sketch.WORDS)
        sums = [group.counts for group in self._run(task, gateways, group_size=MIN_BATCH).groups]
        return sketch.agreed(sums) if len(sums) >= sketch.MIN_BATCHES else None

    def observe(self, gateways: Sequence[str], model: Model) -> Counts:
        """A model's results on the traffic that gateways have seen since the last observation."""
        query = Observe(max_rows=2000, max_explained=8, **self._scoring(model))
        answer = self._ask(query, gateways, group_size=_OBSERVED_GROUP, model=model.encode())
        return aggregation.total(answer.counts)

    def _evaluate(
        self, gateways: Sequence[str], model: Model, current: Model | None, max_explained: int
    ) -> list[Counts]:
        query = Evaluate(
            max_rows=20_000,
            max_explained=max_explained,
            privacy_share=_EVALUATION_SHARE,
            baseline=current.encode() if current else None,
            **self._scoring(model),
        )
        # The candidate is not signed as a release, so no gateway can be made to install it.
        answer = self._ask_a_majority(query, gateways, model=model.encode())
        return aggregation.without_outliers(aggregation.without_noisy(answer.counts))

    def _scoring(self, model: Model) -> dict[str, Any]:
        return {
            "layout": model.schema.layout,
            "classes": model.classes,
            "players": len(model.schema.features()),
            "seed": self._seed(),
        }

    def _seed(self) -> int:
        return int(self._rng.integers(1 << 32))

    def _ask_a_majority(self, query: Query, gateways: Sequence[str], **task: Any) -> RoundSums:
        """Ask again if dropouts leave too few sums to outvote one, unless that spends privacy."""
        answer = self._ask(query, gateways, **task)
        is_noisy = all(counts["variance"] for counts in answer.counts)
        is_defended = len(gateways) >= DEFENDED_FLEET
        for _ in range(_RETRIES if is_defended and not is_noisy else 0):
            if len(answer.groups) < aggregation.MAJORITY:
                with suppress(FleetError):
                    again = self._ask(query, gateways, **task)
                    answer = max(answer, again, key=lambda each: len(each.groups))
        return answer

    def _ask(
        self,
        query: Query,
        gateways: Sequence[str],
        group_size: int = MIN_BATCH,
        choose: Choose | None = None,
        **task: Any,
    ) -> RoundSums:
        settings = msgspec.msgpack.encode(query)
        result = self._run(
            Task(query.kind, settings, counts_size=query.size, **task),
            gateways,
            group_size=group_size,
            choose=choose,
        )
        answer = RoundSums(result, [], [])
        for group in result.groups:
            if query.is_possible(counts := query.unpack(group.counts), len(group.members)):
                answer.groups.append(group)
                answer.counts.append(counts)
        if not answer.groups:
            reasons = sorted(set(result.left_out.values())) or ["its counts were impossible"]
            raise FleetError(f"no group finished the {query.kind} round: {'; '.join(reasons[:3])}")
        return answer
