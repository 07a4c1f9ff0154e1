import signal
import subprocess
import sys

import pytest

from bench.harness import memory_limit
from bench.harness.memory_limit import MemoryLimit
from edge_sdk import FedwardError

HOLDS = "import sys; held = b'x' * int(sys.argv[1]) * 10**6; print(flush=True); sys.stdin.read()"


@pytest.fixture(params=["any", "watchdog"])
def limit(request, monkeypatch, tmp_path):
    if request.param == "watchdog":
        monkeypatch.setattr(memory_limit, "_CGROUPS", tmp_path / "absent")
    return MemoryLimit(80)


def start(limit, megabytes):
    command = [*limit.launcher, sys.executable, "-c", HOLDS, str(megabytes)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    limit.watch(process.pid)
    return process


def test_a_process_past_the_limit_is_killed(limit):
    with pytest.raises(FedwardError, match="killed a process at 80 MB"):  # noqa: SIM117
        with limit, start(limit, 150) as process:
            process.wait(60)
    assert process.returncode == -signal.SIGKILL


def test_a_process_within_the_limit_is_not_killed(limit):
    with limit, start(limit, 20) as process:
        process.stdout.readline()
    assert process.returncode == 0
