"""Sums a fleet's answers without masks or a broker, for studies that train many models."""

from collections.abc import Iterable, Sequence

import numpy as np

from coordinator.fleet.batches import Applicant, arrange, names_in
from coordinator.training.round_result import Choose, RoundResult
from edge_sdk.protocol.masking import Vector
from edge_sdk.protocol.messages import MIN_BATCH
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_server import Arrangement
from edge_sdk.protocol.tasks import Task, TaskHandler


class UnmaskedFleet:
    """Uses the protocol's own batches, ring and rounding. Pass its `run` to a `Federation`.

    Args:
        loss: The chance that an invited gateway is silent in a round.

    Attributes:
        workers: By gateway. With `revoked` and `min_cohorts`, it may be changed between rounds.
    """

    def __init__(self, workers: Sequence[TaskHandler], *, loss: float = 0.0, seed: int = 0) -> None:
        digits = len(str(len(workers)))
        self.workers = {f"gateway-{n + 1:0{digits}}": each for n, each in enumerate(workers)}
        self._loss, self._rng = loss, np.random.default_rng(seed)
        self._partners: dict[str, Partners] = {}
        self.revoked: set[str] = set()
        self.min_cohorts: dict[str, int] = {}
        self._turn = 0

    @property
    def names(self) -> list[str]:
        return list(self.workers)

    def run(
        self, task: Task, invited: Sequence[str], *, group_size: int, choose: Choose | None = None
    ) -> RoundResult:
        self._turn += 1
        if choose and (whole := self._arrange(invited, MIN_BATCH).groups):
            invited = [name for batch in choose(list(map(names_in, whole))) for name in batch]
        present = [name for name in invited if self._rng.random() >= self._loss]
        answers = {name: answer for name in present if (answer := self.workers[name](task))}
        groups, waiting = self._arrange(answers, group_size)
        sums = []
        for group in groups:
            self._partners |= {name: partners for partners in group for name in partners.names}
            members = sorted(names_in(group))
            total = Vector(task, len(members))
            for name in members:
                own = Vector(task, len(members))
                own.write(answers[name])
                total.add(bytes(own))
            sums.append(total.read(tuple(members)))
        return RoundResult(0, sums, 0.0, {}, waiting)

    def _arrange(self, names: Iterable[str], group_size: int) -> Arrangement:
        applicants = {name: Applicant(self.min_cohorts.get(name, MIN_BATCH)) for name in names}
        return arrange(
            applicants, self._partners, self.revoked, group_size=group_size, turn=self._turn
        )
