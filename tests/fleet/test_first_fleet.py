import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from edge_sdk.detect.bundle import Model
from edge_sdk.trust.bundle_file import open_release
from tests.brokers import free_ports

PAGE = Path(__file__).resolve().parents[2] / "docs/first-fleet.md"


def test_the_pages_commands_lead_to_a_release_with_no_labels(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    flat = re.sub(r"^for .*?^done$|<<END.*?^END$", "one", script, flags=re.DOTALL | re.MULTILINE)
    assert len(flat.splitlines()) <= 10

    # The page only touches this file, so the test can take free ports and train more briefly.
    web, broker = free_ports(2)
    training = "rounds = 3\nlocal.steps = 170"
    (tmp_path / "coordinator.toml").write_text(
        f"[web]\nport = {web}\n[broker]\nport = {broker}\n[training]\n{training}"
    )
    script = f"set -e\n{script.replace(':1883', f':{broker}')}wait"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            said = shell.communicate(timeout=600)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    said += "".join(path.read_text() for path in tmp_path.glob("*.out"))
    assert shell.returncode == 0, said
    assert "releases  1 (live)\ngateways  3 of 3 online" in said
    assert said.count("the gateway has stopped") == 3
    assert "Traceback" not in said
    for name in "icu", "theatre", "imaging":
        release = open_release((tmp_path / name / "state/release.fwb").read_bytes(), None)
        # Pinned, even odds on the generated rows are far from enough for a referral.
        assert Model.decode(release.payload).calibration.bias < -3
