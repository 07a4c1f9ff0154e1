"""Runs experiments in local processes or on a Dask cluster, and caches their results on disk."""

import hashlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from importlib.metadata import version
from multiprocessing import get_context, parent_process
from pathlib import Path

import msgspec
from tqdm import tqdm

from bench.evaluation.experiments import Experiment, ExperimentResult
from bench.evaluation.learners import run_experiment
from edge_sdk.cli import needs_extra
from edge_sdk.errors import FedwardError
from edge_sdk.storage import write_atomically

_FORMAT = 1  # part of each file's name, so that a result in another format is never opened


def results_of(
    experiments: Iterable[Experiment], executor: Executor, folder: Path
) -> dict[Experiment, ExperimentResult]:
    """Each result is stored as soon as it is ready, so a later failure does not lose it."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {each: folder / f"{_name(each)}.run" for each in experiments}
    results = {each: result for each, path in paths.items() if (result := _stored(path))}
    futures = {executor.submit(run_experiment, each): each for each in paths if each not in results}
    interval = 0.2 if sys.stderr.isatty() else 10  # a log is not redrawn, so it gets few lines
    try:
        with tqdm(total=len(paths), initial=len(results), unit="run", mininterval=interval) as bar:
            for future in as_completed(futures):
                experiment = futures[future]
                results[experiment] = result = future.result()
                write_atomically(paths[experiment], msgspec.msgpack.encode(result), mode=0o644)
                bar.update()
    except BrokenExecutor:
        raise FedwardError("a worker died, perhaps short of memory: try fewer --workers") from None
    return results


def _name(experiment: Experiment) -> str:
    key = msgspec.json.encode([_FORMAT, version("fedward"), experiment])
    return hashlib.sha256(key).hexdigest()[:24]


def _stored(path: Path) -> ExperimentResult | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=ExperimentResult)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


@contextmanager
def local_workers(count: int) -> Iterator[Executor]:
    """Processes on this machine. Only their parent shows progress and logs warnings."""
    os.environ["TQDM_DISABLE"] = "1"  # read when tqdm is imported, so only children see it
    executor = ProcessPoolExecutor(count, get_context("spawn"), initializer=_start_worker)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def _start_worker() -> None:
    logging.disable()
    # Otherwise Ctrl-C ends only the current experiment, and the worker starts the next.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which would then leak
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Otherwise the workers of a killed parent would keep running and hold their memory."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def cluster_workers(address: str) -> Iterator[Executor]:
    """The workers of a Dask scheduler. Each needs fedward, and the files at the same paths."""
    with needs_extra("cluster"):
        from distributed import Client

    try:
        client = Client(address, timeout="10s")  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise FedwardError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        if not client.nthreads():  # type: ignore[no-untyped-call]
            logging.getLogger(__name__).warning("%s has no workers yet: waiting for one", address)
        yield client.get_executor(pure=False)  # type: ignore[no-untyped-call]
