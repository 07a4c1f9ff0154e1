import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile("fedward", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("fedward")


@pytest.fixture(scope="session")
def require():
    """Skip a test whose real part is absent. In CI, where all must be there, fail it."""

    def check(present, reason):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def require_peers(require):
    """Require the libraries that fedward is checked against."""

    def check(*modules):
        for module in modules:
            require(find_spec(module), f"no {module}: install fedward with the [peers] extra")

    return check


@pytest.fixture(scope="session")
def shared(require):
    """The folder of public data sets and sensor files beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    require(folder.is_dir(), "no ../shared folder of data sets beside the checkout")
    return folder


@pytest.fixture(scope="session")
def fedward():
    """Run the installed program as a user would."""

    def run(*arguments, status=0, **options):
        program = Path(sys.executable).with_name("fedward")
        result = subprocess.run(
            [program, *map(str, arguments)], capture_output=True, text=True, **options
        )
        assert result.returncode == status, result.stderr
        return result

    return run
