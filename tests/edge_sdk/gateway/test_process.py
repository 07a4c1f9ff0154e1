"""The daemon as a real process."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bench.data.sensors import port_scan
from edge_sdk import InputError
from edge_sdk.flows.flow import json_lines
from edge_sdk.service.control_client import ask
from tests.gateways import START, configure, daemon, lines_of, query, until

EXAMPLES = Path(__file__).parents[3] / "examples"


def incidents(path):
    return [line["fedward"] for line in lines_of(path) if line["fedward"]["type"] == "incident"]


@pytest.fixture
def unshare(require):
    """A prefix that runs a command in namespaces of its own."""
    prefix = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
    works = shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode
    require(works, "namespaces cannot be made here")
    return prefix


def test_a_service_from_readiness_to_reset(tmp_path, fedward, require):
    require(shutil.which("cc"), "there is no C compiler")
    program, settings = tmp_path / "firmware", configure(tmp_path)
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror"
    subprocess.run(["cc", *flags, "-o", program, EXAMPLES / "firmware.c"], check=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        environment = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "3000000"}
        with daemon(settings, env=os.environ | environment) as process:
            assert systemd.recv(64) == b"READY=1"
            line = subprocess.check_output([program, tmp_path / "state/gateway.sock"], timeout=60)
            assert json.loads(line)["host"] == "10.20.1.12"
            for _ in range(2):  # the scan joins the open incident, which may cause no event
                assert b"10.20.1.12" in subprocess.check_output(
                    [program, tmp_path / "state/gateway.sock"], timeout=60
                )
            assert systemd.recv(64) == b"WATCHDOG=1"
            assert "problems               none" in fedward("gateway", "status", settings).stdout
            assert (
                "stop it first" in fedward("gateway", "reset", settings, "--yes", status=1).stderr
            )
            process.terminate()
            assert process.wait(60) == 0
    assert incidents(tmp_path / "state/eve.json")[-1]["state"] == "closed"
    assert "no gateway is running" in fedward("gateway", "status", settings, status=1).stderr

    (tmp_path / "state/notes.txt").touch()
    fedward("gateway", "reset", settings, "--yes")
    assert [path.name for path in (tmp_path / "state").iterdir()] == ["notes.txt"]


def test_the_python_example_runs_as_shipped(tmp_path):
    settings = shutil.copy(EXAMPLES / "gateway.toml", tmp_path)
    said = subprocess.check_output([sys.executable, EXAMPLES / "embed.py", settings], text=True)
    assert said.splitlines()[-1].startswith("scan from infusion pump 12 to 10.20.0.13")


def test_after_kill_9_an_incident_is_closed_and_not_repeated(tmp_path):
    settings, sink = (
        configure(tmp_path, '[[input]]\nlog = "flows.json"'),
        tmp_path / "state/eve.json",
    )
    (tmp_path / "flows.json").write_bytes(json_lines(port_scan(100, START)))
    with daemon(settings):
        until(lambda: incidents(sink) and query(tmp_path, "SELECT key FROM incidents"))
    with daemon(settings):
        until(lambda: incidents(sink)[-1]["state"] == "closed")
        assert ask(tmp_path / "state/gateway.sock", "status")["flows"] == 0
        assert ask(tmp_path / "state/gateway.sock", "verify")["first"] == 0
    assert len({each["id"] for each in incidents(sink)}) == 1


def test_on_a_read_only_root_with_a_full_disk_it_detects_and_says_so(tmp_path, unshare):
    more = 'socket = "state/gateway.sock"\n[[sink]]\nfile = "out/eve.json"\n'
    settings = configure(tmp_path, 'state = "disk"\n' + more)
    settings.write_text(settings.read_text().replace('state = "state"\n', ""))
    for name in "state", "out", "disk":
        (tmp_path / name).mkdir()
    script = """set -e
        mount --bind state state; mount --bind out out
        mount -t tmpfs -o size=256k none disk; ! head -c 1M /dev/zero > disk/ballast
        mount -o remount,bind,ro "$(stat -c %m .)"; if touch probe; then exit 1; fi
        exec "$@"
    """
    door = tmp_path / "state/gateway.sock"
    with daemon(settings, before=[*unshare, "sh", "-c", script, "sh"], cwd=tmp_path) as process:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(door))
            client.sendall(json_lines(port_scan(100, START)))
        until(lambda: incidents(tmp_path / "out/eve.json"))
        assert "gateway.db cannot be written" in ask(door, "status")["problems"][0]

        id_ = incidents(tmp_path / "out/eve.json")[0]["id"]
        with pytest.raises(InputError, match="cannot be written: database or disk is full"):
            ask(door, "answer", id=id_, answer={"verdict": "benign"})

        disk = Path(f"/proc/{process.pid}/root{tmp_path}/disk")
        (disk / "ballast").unlink()
        until(lambda: not ask(door, "status")["problems"])
        assert b"10.20.9.9" in (disk / "gateway.db").read_bytes()


SCANNER = """
import socket, sys
print(flush=True); sys.stdin.readline()
for port in range(1, 501):
    with socket.socket() as probe:
        probe.connect_ex(("10.99.0.1", port))
"""


def test_a_port_scan_across_a_veth_pair_is_one_incident(tmp_path, unshare, require):
    require(shutil.which("ip") and shutil.which("nsenter"), "iproute2 is not installed")
    script = """set -e
        ip link add name ward type veth peer name intruder
        ip address add 10.99.0.1/24 dev ward; ip link set ward up; exec "$@"
    """
    settings = configure(tmp_path, '[[input]]\ninterface = "ward"')
    door, sink = tmp_path / "state/gateway.sock", tmp_path / "state/eve.json"
    with daemon(settings, before=[*unshare, "sh", "-c", script, "sh"]) as process:

        def inside(pid):
            return ["nsenter", "--preserve-credentials", "--user", "--net", f"--target={pid}"]

        command = [*inside(process.pid), "unshare", "--net", sys.executable, "-c", SCANNER]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as scanner:
            try:
                scanner.stdout.readline()
                for pid, step in [
                    (process.pid, f"link set intruder netns {scanner.pid}"),
                    (scanner.pid, "address add 10.99.0.2/24 dev intruder"),
                    (scanner.pid, "link set intruder up"),
                ]:
                    subprocess.run([*inside(pid), "ip", *step.split()], check=True)
                scanner.communicate(b"\n", timeout=60)
            finally:
                scanner.kill()
        until(lambda: any("10.99.0.2" in each["sources"] for each in incidents(sink)), 10)
        until(lambda: ask(door, "status")["flows"] >= 500)
        process.terminate()
        process.wait(60)
    (scan,) = [i for i in incidents(sink) if "10.99.0.2" in i["sources"] and i["state"] == "closed"]
    assert (scan["action"], scan["class"]) == ("intrusion", "scan")
    assert scan["flows"] > 490
