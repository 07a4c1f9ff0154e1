"""The `fedward` program, patched to print the inputs and the result of each secure sum.

`python probe.py gateway NAME.toml` prints an `ObservedVector` for each answer, and the coordinator
prints one for each sum. A word in the file NAME.behaviour makes the daemon misbehave.
"""

import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, json

from edge_sdk.errors import FleetError
from edge_sdk.mqtt.connection import keepalive_s
from edge_sdk.protocol.tasks import Contribution

TRAIN_IN_DAEMON = "train-in-daemon"
"""If this file exists, gateways train in the daemon: 20 training processes would miss deadlines."""
_SLOW_S = 3.2 * keepalive_s(0)


class ObservedVector(Struct):
    """One gateway's answer, with its update clipped to `scale`. A sum has no `scale`."""

    round: int
    members: tuple[str, ...]
    counts: bytes  # int64
    update: bytes  # float32
    scale: float | None = None


def check_sums(observations: Iterable[ObservedVector], gateways: int) -> int:
    """Count the sums. Raises `FleetError` if one differs from the sum of its members' answers."""
    seen = list(observations)
    answers = {(it.round, *it.members): it for it in seen if it.scale is not None}
    sums = [it for it in seen if it.scale is None]
    for claimed in sums:
        parts = [answers[claimed.round, name] for name in claimed.members]
        counts = np.sum([np.frombuffer(it.counts, "<i8") for it in parts], axis=0)
        update = np.sum([np.frombuffer(it.update, "<f4") for it in parts], axis=0)
        # Each member rounds by less than one step, and shares 8 bits with the rest at worst.
        rounding = len(parts) * (parts[0].scale or 0) / (127 // gateways)
        errors = abs(np.frombuffer(claimed.update, "<f4") - update)
        if claimed.counts != counts.tobytes() or not (errors <= rounding).all():
            raise FleetError(f"round {claimed.round} had a wrong sum")
    return len(sums)


def _main() -> None:
    from edge_sdk.cli import main

    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    settings, began = Path(sys.argv[2]), time.monotonic()

    def behaviour() -> str:
        return settings.with_suffix(".behaviour").read_text()

    def record(number: int, members: Any, counts: Any, update: Any, scale: Any = None) -> None:
        vectors = counts.astype("<i8").tobytes(), np.asarray(update, "<f4").tobytes()
        output.write(json.encode(ObservedVector(number, members, *vectors, scale)) + b"\n")
        output.flush()

    if behaviour() == "1970":
        time.time = lambda: time.monotonic() - began
    if sys.argv[1] == "coordinator":
        from coordinator.fleet.server import FleetServer

        conclude = FleetServer.conclude

        def recording_conclude(server: FleetServer, now: float) -> Any:
            result = conclude(server, now)
            for group in result.groups:
                record(result.number, group.members, group.counts, group.update)
            return result

        FleetServer.conclude = recording_conclude  # type: ignore[method-assign, assignment]
    else:
        from edge_sdk.gateway import training_process
        from edge_sdk.gateway.jobs import JobResult, TaskJob
        from edge_sdk.gateway.trainer import Trainer
        from edge_sdk.protocol.member import Member, Work

        answer, worked = Trainer.answer, Member.worked

        def misbehaving_answer(trainer: Trainer, task: Any) -> Contribution | None:
            time.sleep(_SLOW_S * (behaviour() == "slow"))
            given = answer(trainer, task)
            if behaviour() == "nan" and given and given.update is not None:
                return Contribution(given.counts, given.update * np.nan)
            return given

        def recording_worked(member: Member, work: Work, outcome: Any, now: float) -> Any:
            if isinstance(outcome, Contribution):
                scale, update = work.task.scale, outcome.update
                clipped = np.zeros(0) if update is None else update.clip(-scale, scale)
                record(work.announcement.round, (settings.stem,), outcome.counts, clipped, scale)
            return worked(member, work, outcome, now)

        def in_daemon(_: Trainer, job: TaskJob) -> JobResult:
            training_process.answer(job, result := JobResult())
            return result

        if Path(TRAIN_IN_DAEMON).exists():
            Trainer._run_in_process = in_daemon  # type: ignore[method-assign, assignment]
        Trainer.answer = misbehaving_answer  # type: ignore[method-assign, assignment]
        Member.worked = recording_worked  # type: ignore[method-assign, assignment]
    main()


if __name__ == "__main__":
    _main()
