import json
import subprocess
import sys
from pathlib import Path

from tests.brokers import find


def test_a_day_without_the_coordinator_takes_under_a_thirtieth_of_a_metered_month(require):
    require(find("mosquitto") and find("openssl"), "mosquitto or openssl is not installed")
    require(sys.platform == "linux", "the meter reads Linux's TCP counters")
    command = [sys.executable, "-m", "tests.faults.metered", "down", "--days", "1"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    day = json.loads(printed.removeprefix("down:"))
    assert 0 < day["measured_mb"] <= day["own_estimate_mb"] < 10 / 30
