"""The distribution as users get it, run outside the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.samples import table, write_table

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(source, tmp_path, require):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, cwd=ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        require((ROOT / ".git").exists(), "not a git checkout")
        requirement = f"git+{ROOT.as_uri()}"
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, fedward = home / "bin/python", home / "bin/fedward"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        requirement,
        cwd=home,
    )
    # The dependencies are borrowed, to spare a download. The editable fedward is not among them,
    # because a folder named in a .pth file has its own .pth files ignored.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import bench; print(bench.__file__)", cwd=home).startswith(str(home))

    write_table(home / "own.csv", table())
    run(fedward, "simulate", "own.csv", "--rounds", 10, "--gateways", 3, "--out", "run", cwd=home)
    assert json.loads((home / "run/report.json").read_text())["test"]["f1"] > 0.98
    lines = run(fedward, "score", "own.csv", "--model", "run/model.fwb", "--explain", cwd=home)
    assert len(lines.splitlines()) == 2000
