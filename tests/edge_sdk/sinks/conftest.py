import shutil
import subprocess

import pytest

from bench.data.sensors import port_scan
from edge_sdk import Detector
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.incidents.triage import SitePolicy, Triage
from edge_sdk.sinks.formats import Event
from tests.gateways import START, ward_model


@pytest.fixture(scope="session")
def event():
    batch = port_scan(100, START)
    scores = Ensemble({"model": Detector(ward_model())}).score(batch)
    return Event(START + 0.25, "icu", Triage(SitePolicy()).take(batch, scores)[0].incident)


@pytest.fixture(scope="session")
def certificates(require, tmp_path_factory):
    """A folder with NAME.crt and NAME.key for `ca`, and for `server` and `client` under it."""
    require(shutil.which("openssl"), "openssl is not installed")
    folder = tmp_path_factory.mktemp("certificates")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    leaf = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    leaf += " -addext basicConstraints=CA:FALSE"
    ca = "-addext keyUsage=keyCertSign"
    for name, options in ("ca", ca), ("server", leaf), ("client", leaf):
        command = f"{make} -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
