"""Training, in a short-lived process that yields the processor and has a cap on its memory."""

import os
import resource
import secrets
import subprocess
import sys
import threading
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from edge_sdk.detect import runtime
from edge_sdk.errors import FedwardError, FleetError, ProtocolError
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.jobs import Job, JobResult
from edge_sdk.gateway.model_store import ModelStore
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.gateway.sample import RUNS, Sample
from edge_sdk.gateway.settings import GatewaySettings
from edge_sdk.incidents.devices import spelling
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Worker

_RELEARN_PERIODS = 7
_LONGEST_S = 3600
_MOST_REMARKS = 20


class Trainer:
    """Any thread may call it. Jobs take turns, so that the cap on memory holds.

    Attributes:
        learner: The thread that calls `learn_if_due`, for as long as its `with` block lasts.
        settings: Any thread may replace them.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        store: GatewayDatabase,
        sample: Sample,
        desk: ReviewQueue,
        shelf: ModelStore,
        health: Health,
    ) -> None:
        self.settings, self._store, self._sample = settings, store, sample
        self._desk, self._shelf, self._health = desk, shelf, health
        self.learner = Worker("learn", self.learn_if_due, health)
        self._turn = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._prepared = (0, b"")
        self._said: set[str] = set()
        self._tried: tuple[int, int] | None = None
        self._tried_personal = 0

    def stop(self) -> None:
        """End the job in hand, and take no more."""
        self._stopped = True
        if child := self._child:
            child.kill()

    def learn_if_due(self) -> float | None:
        """Learn after the learning period, after new answers, and every seven periods.

        Returns the seconds until it is worth asking again.
        """
        settings, watched_s = self.settings, self._sample.watched_s
        if not (settings.learning.own and settings.limits.trains and runtime.CAN_BUILD):
            return None
        period_s = 3600 * settings.learning.hours
        pause_s = min(period_s / RUNS, 600)
        self._personalise_if_due()
        if watched_s < period_s or self._stopped:
            return pause_s
        answers = zlib.crc32(msgpack.encode(self._desk.lessons()))
        has_own = "own" in self._shelf.numbers
        fresh = watched_s - self._store.value("learned at", 0) < _RELEARN_PERIODS * period_s
        current = has_own and fresh and answers == self._store.value("learned answers")
        # After a failure, only new rows are worth another try.
        if current or self._tried == (self._sample.runs_taken, answers):
            return pause_s
        self._tried = (self._sample.runs_taken, answers)
        with suppress(FleetError):
            result = self._run(replace(self._job(), has_own=has_own))
            self._shelf.install_own(result.model)
            self._store.put("state", "learned at", watched_s)
            self._store.put("state", "learned answers", answers)
            self._health.notify("learned", f"learned a detector from {result.flows:,} flows")
        return pause_s

    def _personalise_if_due(self) -> None:
        """After a new release, new answers or changed labelled files."""
        shelf, folder, costs = self._shelf, self.settings.learning.labelled, self.settings.costs
        release, lessons = shelf.release_digest, self._desk.lessons()
        if not release or self._stopped:
            return
        files = _listing(folder)
        grounds = zlib.crc32(msgpack.encode((release, lessons, files, costs)))
        done = self._store.value("personalised") == f"{grounds} {shelf.is_personal}"
        if done or grounds == self._tried_personal:
            return
        self._tried_personal, result = grounds, JobResult()
        if lessons or files:
            job = replace(self._job(), lessons=lessons, labelled=str(folder or ""), costs=costs)
            with suppress(FleetError):
                result = self._run(job)
        if self._stopped:
            return
        # A copy that was fitted to an answer since undone must go, even if no new one comes.
        if shelf.install_personal(release, result.model) and result.model:
            fitted = f"fitted release {shelf.release[1]} to {result.flows:,} of this site's flows"
            self._health.notify("personalised", fitted)
        if result.flows or not (lessons or files):
            self._store.put("state", "personalised", f"{grounds} {shelf.is_personal}")

    def labels_mark(self) -> int:
        """A random number that lasts until an answer or a labelled file changes.

        It is 0 where the fleet could not learn from a change, or must not hear of one.
        """
        settings, fleet = self.settings, self.settings.fleet
        if not fleet or not settings.limits.trains or fleet.epsilon or fleet.site_epsilon:
            return 0
        labels = msgpack.encode((self._desk.lessons(), _listing(settings.learning.labelled)))
        if (digest := zlib.crc32(labels)) != self._store.value("labels"):
            with self._store.together:
                self._store.put("state", "labels mark", 1 + secrets.randbits(48))
                self._store.put("state", "labels", digest)
            self._store.commit()  # or a crash would pass for another change
        return int(self._store.value("labels mark", 0))

    def answer(self, task: Task) -> Contribution | None:
        """Work on one of the fleet's tasks. An error's text is fit for the coordinator to hear."""
        settings, fleet, runs = self.settings, self.settings.fleet, self._sample.runs_taken
        assert fleet
        if not settings.limits.trains:
            raise FedwardError("it does not train")
        self._store.commit()  # a child that opens the database must find it made
        job = replace(
            self._job(),
            task=task,
            prepared=self._prepared[1] if self._prepared[0] == runs else b"",
            seed=runs // RUNS,
            labelled=str(settings.learning.labelled or ""),
            state=str(settings.state.absolute()),
            min_rows=fleet.min_rows,
            epsilon=fleet.epsilon,
            site_epsilon=fleet.site_epsilon,
        )
        result = self._run(job)
        if result.prepared:
            self._prepared = (runs, result.prepared)
        if result.refusal:
            raise ProtocolError(result.refusal)
        if not result.counts:
            return None
        update = np.frombuffer(result.update, "<f4") if result.update else None
        return Contribution(np.frombuffer(result.counts, "<i8"), update)

    def _job(self) -> Job:
        whole_hosts = [
            spelling(rule.host)
            for rule in self.settings.allow
            if not (rule.peer or rule.class_ or rule.until) and rule.port is None
        ]
        return Job(
            runs=self._sample.packed(),
            lessons=self._desk.lessons(),
            fleet=self._shelf.model("fleet"),
            trusted=whole_hosts,
        )

    def _run(self, job: Job) -> JobResult:
        """Raises `FleetError`, which says nothing of the site. The cause is a standing problem."""
        with self._turn:
            try:
                result = self._in_child(job)
            except (OSError, subprocess.TimeoutExpired) as error:
                result = JobResult(error=str(error))
        if self._stopped:
            raise FleetError("it is stopping")
        kind = "training" if job.task else "personalising" if job.costs else "learning"
        for remark in result.remarks[:_MOST_REMARKS]:
            self._say_once("labelled files", remark)
        for remark in result.set_aside[:_MOST_REMARKS]:
            self._say_once("set aside", remark)
        if result.error:
            self._health.raise_alarm(kind, f"{kind} failed: {result.error}")
            raise FleetError(f"its {kind} failed; the gateway's own log says why")
        self._health.clear_alarm(kind)
        return result

    def _in_child(self, job: Job) -> JobResult:
        cap_mb = self.settings.limits.training_mb
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": str(self.settings.limits.training_threads),
        }
        pipe = subprocess.PIPE
        command = [sys.executable, "-m", "edge_sdk.gateway.training_process"]
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd="/"
        ) as child:
            try:
                self._child = child
                if self._stopped:
                    return JobResult()
                os.setpriority(os.PRIO_PROCESS, child.pid, 19)
                resource.prlimit(child.pid, resource.RLIMIT_DATA, (cap_mb << 20, cap_mb << 20))
                # If the whole device runs short, this is the process to lose.
                with suppress(OSError):
                    Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
                output, complaints = child.communicate(msgpack.encode(job), _LONGEST_S)
            finally:
                child.kill()
        if child.returncode:
            last_words = complaints.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_words or f"it ended with status {child.returncode}"
            return JobResult(error=f"{cause} (limits.training_mb is {cap_mb})")
        return msgpack.decode(output, type=JobResult)

    def _say_once(self, kind: str, message: str) -> None:
        if message not in self._said:
            self._said = {message, *list(self._said)[:256]}
            self._health.notify(kind, message, "medium")


def _listing(folder: Path | None) -> list[tuple[bytes, int, float]]:
    """Each file's name, size and time of change."""
    files = []
    for path in sorted(folder.rglob("[!.]*")) if folder else ():
        with suppress(OSError):  # it has just gone
            if path.is_file():
                status = path.stat()
                files.append((os.fsencode(path), status.st_size, status.st_mtime))
    return files
