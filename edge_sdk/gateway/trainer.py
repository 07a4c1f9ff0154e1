"""Decides when to train, and runs each job in a low-priority process with a memory cap."""

import os
import resource
import secrets
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from edge_sdk.detect import runtime
from edge_sdk.errors import FedwardError, FleetError, ProtocolError
from edge_sdk.flows import FLOWS
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.detection_loop import DetectionLoop
from edge_sdk.gateway.jobs import Job, JobResult, LearnJob, PersonaliseJob, SiteData, TaskJob
from edge_sdk.gateway.model_store import ModelStore
from edge_sdk.gateway.review_queue import ReviewQueue
from edge_sdk.gateway.sample import RUNS
from edge_sdk.incidents.devices import spelling
from edge_sdk.protocol.tasks import Contribution, Task
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Worker

_RELEARN_PERIODS = 7
_LONGEST_S = 3600
_MAX_NOTICES = 20


class Trainer:
    """Any thread may call it. Jobs run one at a time, so that the memory cap holds.

    Args:
        in_force: Returns the settings in force, which follow reloads and the fleet's terms.

    Attributes:
        learner: The thread that calls `learn_if_due`, for as long as its `with` block lasts.
    """

    def __init__(
        self,
        in_force: Callable[[], GatewaySettings],
        database: GatewayDatabase,
        detection: DetectionLoop,
        review_queue: ReviewQueue,
        models: ModelStore,
        health: Health,
    ) -> None:
        self._settings, self._in_force, self._database = in_force(), in_force, database
        self._sample, self._suspects = detection.sample, detection.learned.suspects
        self._review_queue, self._models, self._health = review_queue, models, health
        self.learner = Worker("learn", self.learn_if_due, health)
        self._job_lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._prepared = (0, b"")
        self._notified: set[str] = set()
        self._tried: tuple[int, int] | None = None
        self._tried_personal = 0

    def stop(self) -> None:
        """Kill the running job, and accept no more."""
        self._stopped = True
        if process := self._process:
            process.kill()

    def learn_if_due(self) -> float | None:
        """Learn after the learning period, after new answers, and every seven periods.

        Returns the seconds until the next call.
        """
        settings, watched_s = self._settings, self._sample.watched_s
        if not (settings.learning.own and settings.limits.trains and runtime.CAN_BUILD):
            return None
        period_s = settings.learning.period_s
        pause_s = min(period_s / RUNS, 600)
        self._personalise_if_due()
        if watched_s < period_s or self._stopped:
            return pause_s
        answers = zlib.crc32(msgpack.encode(self._review_queue.answered_rows()))
        own = self._models.model("own")
        has_own = own is not None and own.schema.layout == FLOWS  # and not from version 0.1
        fresh = watched_s - self._database.value("learned at", 0) < _RELEARN_PERIODS * period_s
        current = has_own and fresh and answers == self._database.value("learned answers")
        # After a failure, only new rows are worth another try.
        if current or self._tried == (self._sample.runs_taken, answers):
            return pause_s
        self._tried = (self._sample.runs_taken, answers)
        with suppress(FleetError):
            result = self._run(LearnJob(self._site_data(), has_own))
            self._models.install_own(result.model)
            self._database.put("state", "learned at", watched_s)
            self._database.put("state", "learned answers", answers)
            self._health.notify("learned", f"learned a detector from {result.flows:,} flows")
        return pause_s

    def _personalise_if_due(self) -> None:
        """Personalise after a new release, new answers or changed labelled files."""
        models, folder = self._models, self._settings.learning.labelled
        costs = self._in_force().costs
        release, answers = models.release_digest, self._review_queue.answered_rows()
        if not release or self._stopped:
            return
        if models.ensemble.detectors["fleet"].layout != FLOWS:
            return  # from version 0.1: the rows lack its features, so any stored copy stays
        files = _listing(folder)
        inputs = zlib.crc32(msgpack.encode((release, answers, files, costs)))
        done = self._database.value("personalised") == f"{inputs} {models.is_personal}"
        if done or inputs == self._tried_personal:
            return
        self._tried_personal, result = inputs, JobResult()
        if answers or files:
            job = PersonaliseJob(replace(self._site_data(), answered_rows=answers), costs)
            with suppress(FleetError):
                result = self._run(job)
        if self._stopped:
            return
        # A copy fitted to an answer that was undone is removed, even if no new copy is made.
        if models.install_personal(release, result.model) and result.model:
            fitted = f"fitted release {models.release[1]} to {result.flows:,} of this site's flows"
            self._health.notify("personalised", fitted)
        if result.flows or not (answers or files):
            self._database.put("state", "personalised", f"{inputs} {models.is_personal}")

    def labels_mark(self) -> int:
        """A random number that lasts until an answer or a labelled file changes.

        It is 0 where the fleet could not learn from a change, or must not be told of one.
        """
        settings, fleet = self._settings, self._settings.fleet
        if not fleet or not settings.limits.trains or fleet.epsilon or fleet.site_epsilon:
            return 0
        labels = self._review_queue.answered_rows(), _listing(settings.learning.labelled)
        if (digest := zlib.crc32(msgpack.encode(labels))) != self._database.value("labels"):
            with self._database.atomic:
                self._database.put("state", "labels mark", 1 + secrets.randbits(48))
                self._database.put("state", "labels", digest)
            self._database.commit()  # or a crash would look like another change
        return int(self._database.value("labels mark", 0))

    def answer(self, task: Task) -> Contribution | None:
        """Work on one of the fleet's tasks. Error messages are safe to send to the coordinator."""
        settings, fleet, runs = self._settings, self._settings.fleet, self._sample.runs_taken
        assert fleet
        if not settings.limits.trains:
            raise FedwardError("it does not train")
        self._database.commit()  # the training process may open the database, which must exist
        job = TaskJob(
            data=self._site_data(),
            task=task,
            prepared=self._prepared[1] if self._prepared[0] == runs else b"",
            seed=runs // RUNS,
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

    def _site_data(self) -> SiteData:
        whole_hosts = [
            spelling(rule.host)
            for rule in self._in_force().allow
            if not (rule.peer or rule.class_ or rule.until) and rule.port is None
        ]
        return SiteData(
            runs=self._sample.packed(),
            answered_rows=self._review_queue.answered_rows(),
            labelled=str(self._settings.learning.labelled or ""),
            fleet=self._models.model("fleet"),
            trusted=whole_hosts,
            home_networks=list(self._models.ensemble.baseline.catalogue.home.networks),
        )

    def _run(self, job: Job) -> JobResult:
        """Raises `FleetError`, which reveals nothing of the site. The cause becomes an alarm."""
        with self._job_lock:
            try:
                result = self._run_in_process(job)
            except (OSError, subprocess.TimeoutExpired) as error:
                result = JobResult(error=str(error))
        if self._stopped:
            raise FleetError("it is stopping")
        kind = str(job.__struct_config__.tag)
        for message in result.file_problems[:_MAX_NOTICES]:
            self._notify_once("labelled files", message)
        self._suspects.extend(result.set_aside)
        for suspect in result.set_aside[:_MAX_NOTICES]:
            self._notify_once("set aside", f"not learned, as it looks like an attack: {suspect}")
        if result.error:
            self._health.raise_alarm(kind, f"{kind} failed: {result.error}")
            raise FleetError(f"its {kind} failed; the gateway's own log says why")
        self._health.clear_alarm(kind)
        return result

    def _run_in_process(self, job: Job) -> JobResult:
        cap_mb = self._settings.limits.training_mb
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            # By default glibc raises this, and then keeps the memory of the arrays that it frees.
            "MALLOC_MMAP_THRESHOLD_": str(128 << 10),
            "OMP_NUM_THREADS": str(self._settings.limits.training_threads),
        }
        pipe = subprocess.PIPE
        command = [sys.executable, "-m", "edge_sdk.gateway.training_process"]
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd="/"
        ) as process:
            try:
                self._process = process
                if self._stopped:
                    return JobResult()
                os.setpriority(os.PRIO_PROCESS, process.pid, 19)
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap_mb << 20, cap_mb << 20))
                # If the device runs out of memory, the kernel kills this process first.
                with suppress(OSError):
                    Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
                output, stderr = process.communicate(msgpack.encode(job), _LONGEST_S)
            finally:
                process.kill()
        if process.returncode:
            last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_line or f"it ended with status {process.returncode}"
            return JobResult(error=f"{cause} (limits.training_mb is {cap_mb})")
        return msgpack.decode(output, type=JobResult)

    def _notify_once(self, kind: str, message: str) -> None:
        if message not in self._notified:
            self._notified = {message, *list(self._notified)[:256]}
            self._health.notify(kind, message, "medium")


def _listing(folder: Path | None) -> list[tuple[bytes, int, float]]:
    """Each file's name, size and modification time."""
    files = []
    for path in sorted(folder.rglob("[!.]*")) if folder else ():
        with suppress(OSError):  # it was deleted meanwhile
            if path.is_file():
                status = path.stat()
                files.append((os.fsencode(path), status.st_size, status.st_mtime))
    return files
