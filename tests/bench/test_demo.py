import json
import os
import re
import signal
import subprocess

import pytest

from tests.consoles import Client
from tests.gateways import FEDWARD, until

INFECTION = "infusion pump 7 at intensive-care intrusion"
QUEUE = rf"Waiting \(3\) .* {INFECTION} .* {INFECTION} .* updates.pumps.* 6 sites in all referral"


def test_the_demo_shows_a_working_fleet_and_leaves_nothing_after_ctrl_c(tmp_path_factory):
    scratch, pipe = tmp_path_factory.mktemp("d"), subprocess.PIPE
    with subprocess.Popen(
        [FEDWARD, "demo"],
        stdout=pipe,
        stderr=pipe,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        start_new_session=True,
    ) as demo:
        try:
            url, token = (demo.stdout.readline().split()[1] for _ in range(2))
            assert url.startswith("http://127.0.0.1:")
            (client := Client(url)).log_in(token)
            until(lambda: "6 of 6 gateways online" in client.words("/"))
            until(lambda: re.search(QUEUE, client.words("/review")))
            assert "3 cases to answer 2 with an intrusion" in client.words("/")
            until(lambda: "Last seen infusion pump 7 finding" in client.words("/devices"))
            assert "This fleet is synthetic" in client.words("/")
            until(
                lambda: re.search(
                    "(Census|Train|Evaluate), for run 1|Observe", client.words("/training")
                )
            )
            os.killpg(demo.pid, signal.SIGINT)  # as a terminal does
            _, errors = demo.communicate(timeout=60)
        finally:
            demo.kill()
    assert (demo.returncode, errors.splitlines()[2:]) == (0, ["Stopping."])
    assert list(scratch.iterdir()) == []
    with pytest.raises(ConnectionRefusedError):
        client.words("/")


def test_bench_console_times_every_page(fedward):
    small = "--gateways", 3, "--incidents", 120, "--cases", 60, "--devices", 70, "--repeats", 1
    result = json.loads(fedward("bench", "console", *small, "--json").stdout)
    assert (result["gateways"], result["incidents"], result["cases"]) == (3, 120, 60)
    assert result["devices"] == 70
    assert result["slowest_ms"] == max(page["median_ms"] for page in result["pages"].values()) > 0
