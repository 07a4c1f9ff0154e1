"""Sums a fleet's answers without masks or a broker, for studies that train many models."""

from collections.abc import Sequence

import numpy as np

from coordinator.training.round_result import RoundResult
from edge_sdk.protocol.masking import Vector
from edge_sdk.protocol.tasks import Task, Worker


class UnmaskedFleet:
    """Uses the protocol's own ring and rounding. Pass its `run` method to a `Federation`."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = {f"gateway-{n + 1:04}": worker for n, worker in enumerate(workers)}
        self._rng = np.random.default_rng(0)
        self.names = list(self._workers)

    def run(self, task: Task, invited: Sequence[str], *, group_size: int) -> RoundResult:
        shuffled = self._rng.permutation(invited).tolist()
        count, groups = -(-len(shuffled) // group_size), []
        for first in range(count):
            answers = {name: self._workers[name](task) for name in shuffled[first::count]}
            if given := {name: answer for name, answer in answers.items() if answer}:
                total = Vector(task, len(given))
                for answer in given.values():
                    own = Vector(task, len(given))
                    own.write(answer)
                    total.add(bytes(own))
                groups.append(total.read(tuple(given)))
        return RoundResult(0, groups, 0.0, {}, {})
