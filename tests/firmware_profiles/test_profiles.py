import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

import firmware_profiles
from edge_sdk import FedwardError, InputError
from edge_sdk.cli import _wheelhouse
from edge_sdk.service.gateway_settings import load_settings


@pytest.mark.parametrize(
    ("machine", "board", "name"),
    [
        ("aarch64", "Raspberry Pi Zero 2 W Rev 1.0\0", "pi-zero-2w"),
        ("aarch64", "Raspberry Pi Compute Module 4 Rev 1.1", "pi-4"),
        ("aarch64", "Raspberry Pi 5 Model B Rev 1.0", "pi-5"),
        ("aarch64", "NXP i.MX8MPlus EVK board", "imx8m-plus"),
        ("aarch64", "NVIDIA Jetson Orin Nano Developer Kit", "jetson-orin"),
        ("aarch64", "", "pi-4"),
        ("armv7l", "Raspberry Pi 4 Model B Rev 1.4", "armv7"),
        ("x86_64", "", "x86-64"),
    ],
)
def test_the_profile_is_picked_from_the_hardware(machine, board, name):
    assert firmware_profiles.recognise(machine, board) == name


@pytest.mark.parametrize("name", firmware_profiles.NAMES)
def test_a_gateway_takes_its_profiles_limits_and_overrides_single_keys(name, tmp_path):
    path = tmp_path / "gateway.toml"
    path.write_text(f'profile = "{name}"\n[limits]\nexplanations = 7\n')
    limits = load_settings(path).limits
    for key, value in (firmware_profiles.load(name).limits | {"explanations": 7}).items():
        assert getattr(limits, key) == value


def test_an_unknown_profile_lists_the_known(tmp_path):
    (tmp_path / "gateway.toml").write_text('profile = "pi-9"')
    with pytest.raises(InputError, match=r"pi-9.*pi-zero-2w"):
        load_settings(tmp_path / "gateway.toml")


@pytest.mark.parametrize("arguments", [["gateway"], ["gateway", "--capture"], ["coordinator"]])
def test_units_verify_and_are_sandboxed(fedward, require, tmp_path, arguments):
    require(shutil.which("systemd-analyze"), "systemd-analyze is not installed")
    unit, program = tmp_path / "fedward.service", Path(sys.executable).with_name("fedward")
    unit.write_text(fedward("firmware", "unit", *arguments, "--program", program).stdout)
    # The threshold is ten times the score.
    for check in (
        ["verify", "--recursive-errors=no"],
        ["security", "--offline=true", "--threshold=25"],
    ):
        result = subprocess.run(["systemd-analyze", *check, unit], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr + result.stdout[-200:]


def test_a_failed_download_leaves_the_folder_empty(tmp_path, monkeypatch):
    def pip(action, *arguments):
        if action == "download":
            raise FedwardError("no network")
        (arguments[-2] / "fedward.whl").touch()

    monkeypatch.setattr(_wheelhouse, "_pip", pip)
    profile, root = firmware_profiles.load("Pi-4"), Path(__file__).resolve().parents[2]
    for python, cause in ("3.12", "no network"), ("3.12", "no network"), ("3.10.4", "--python"):
        with pytest.raises(FedwardError, match=cause):
            _wheelhouse.build(profile, root, tmp_path, python=python)


def test_a_wheel_folder_installs_offline_and_runs_the_device_benchmark(fedward, tmp_path):
    wheels, home, version = (
        tmp_path / "wheels",
        tmp_path / "venv",
        "{}.{}".format(*sys.version_info),
    )
    profile, root = firmware_profiles.recognise(), Path(__file__).resolve().parents[2]
    fedward("firmware", "wheels", profile, "--out", wheels, "--source", root, "--python", version)

    bill = json.loads((wheels / "sbom.json").read_text())
    schema = JsonStrictValidator(SchemaVersion.from_version(bill["specVersion"]))
    assert schema.validate_str(json.dumps(bill)) is None
    assert schema.validate_str(json.dumps(bill | {"components": [{"name": "no type"}]}))
    listed = [bill["metadata"]["component"], *bill["components"]]
    hashes = {hashlib.sha256(wheel.read_bytes()).hexdigest() for wheel in wheels.glob("*.whl")}
    assert {component["hashes"][0]["content"] for component in listed} == hashes
    assert not {"torch", "aiohttp", "plotly"} & {component["name"] for component in listed}

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", home / "bin/python", "install"]
    offline = ["--no-index", "--find-links", wheels, "--require-hashes", "--no-compile"]
    subprocess.run([*pip, *offline, "-r", wheels / "requirements.txt"], check=True)

    def run(*arguments):
        command = [home / "bin/fedward", *arguments]
        return subprocess.run(command, cwd=home, capture_output=True, text=True)

    bench = run("bench", "device", "--json")
    checks = json.loads(bench.stdout)["budget"]
    assert bench.returncode == ("fail" in checks.values())
    assert "[bench] extra" in run("simulate", "--out", "run").stderr
    assert "Traceback" not in run("--help").stderr
