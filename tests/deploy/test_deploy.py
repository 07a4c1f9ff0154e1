"""The files under deploy/. No container is built or run."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec import toml
from prometheus_client import generate_latest

from coordinator.settings import load_settings
from coordinator.web import metrics
from edge_sdk.mqtt.broker import Broker
from tests.coordinator.services import Fleet

ROOT = Path(__file__).resolve().parents[2]
RULES = ROOT / "deploy/alerts.yml"
DAY = 288  # samples, five minutes apart

HEALTHY = {
    'up{job="fedward"}': 1,
    "fedward_problems": 0,
    'fedward_gateway_silent{gateway="icu"}': 0,
    'fedward_gateway_online{gateway="icu"}': 1,
    'fedward_gateway_problem{gateway="icu"}': 0,
    'fedward_release{state="live"}': 4,
    'fedward_release{state="waiting"}': 0,
    'fedward_rounds_total{state="failed"}': "0+1",
    'fedward_rounds_total{state="finished"}': "0+1",
    'fedward_refused_messages_total{reason="stale"}': "0+1",
    'fedward_info{version="2"}': 1,
    'fedward_gateway_info{gateway="icu",version="2"}': 1,
}
FAULTS = {
    "FedwardCoordinatorDown": {'up{job="fedward"}': 0},
    "FedwardCoordinatorProblem": {"fedward_problems": 1},
    "FedwardGatewaySilent": {'fedward_gateway_silent{gateway="icu"}': 1},
    "FedwardGatewayProblem": {'fedward_gateway_problem{gateway="icu"}': 1},
    "FedwardRoundsFailing": {'fedward_rounds_total{state="finished"}': 9},
    "FedwardReleaseWaiting": {'fedward_release{state="waiting"}': 5},
    "FedwardMessagesRefused": {'fedward_refused_messages_total{reason="invite"}': f"_x{7 * DAY} 1"},
    "FedwardMixedVersions": {'fedward_gateway_info{gateway="lab",version="1"}': 1},
}


@pytest.fixture
def promtool(require):
    unpacked = ROOT / ".venv-prometheus/usr/bin"
    program = shutil.which("promtool", path=f"{os.environ['PATH']}{os.pathsep}{unpacked}")
    require(program, "promtool is not installed")

    def run(*arguments):
        result = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_each_alert_fires_for_its_own_fault_and_none_for_a_healthy_fleet(promtool, tmp_path):
    def case(changes, *alerts):
        series = [
            {"series": name, "values": f"{value}x{8 * DAY}"}
            for name, value in (HEALTHY | changes).items()
        ]
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "7d30m",
            "exp_samples": [{"labels": f'{{alertname="{it}"}}', "value": 1} for it in alerts],
        }
        return {"interval": "5m", "input_series": series, "promql_expr_test": [firing]}

    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(FAULTS)
    cases = [case({}), *(case(changes, alert) for alert, changes in FAULTS.items())]
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "30m", "tests": cases}
    (tmp_path / "suite.yml").write_text(json.dumps(suite))
    promtool("check", "rules", RULES)
    promtool("test", "rules", tmp_path / "suite.yml")


def test_the_alerts_use_only_metrics_that_the_coordinator_serves(tmp_path):
    with Fleet(tmp_path) as fleet:
        served = generate_latest(metrics._Collector(fleet.start().service)).decode()
    used = set(re.findall(r"fedward_\w+", RULES.read_text()))
    assert used <= set(re.findall(r"# TYPE (\w+)", served))


@pytest.mark.parametrize("daemon", ["gateway", "coordinator"])
def test_a_containerfile_copies_all_that_the_wheel_needs(daemon):
    project = toml.decode((ROOT / "pyproject.toml").read_bytes())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    text = (ROOT / f"deploy/{daemon}.Containerfile").read_text()
    copied = " ".join(re.findall(r"^COPY ([^-].*) \S+$", text, re.M)).split()
    assert set(copied) == {*packages, "pyproject.toml", project["project"]["readme"], "LICENSE"}


def test_the_coordinators_settings_fit_the_compose_file():
    settings = load_settings(ROOT / "deploy/coordinator.toml")
    compose = (ROOT / "deploy/compose.yaml").read_text()
    (broker,) = Broker.parse(settings.broker.url).addresses
    assert f"\n  {broker.host}:\n" in compose
    assert all(f'{port}:{port}"' in compose for port in (broker.port, settings.web.port))
