import re
import shlex
from pathlib import Path

from edge_sdk.protocol.messages import STAGES
from edge_sdk.service.key_files import load_identity
from tests.brokers import find

ROOT = Path(__file__).resolve().parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_commands_of_the_fleet_page_run(fedward, require, tmp_path):
    require(find("openssl"), "openssl is not installed")
    script = "".join(re.findall(r"```sh\n(.*?)```", page("fleet.md"), re.DOTALL))
    for line in script.splitlines():
        if line.startswith("fedward fleet"):
            fedward(*shlex.split(line)[1:], cwd=tmp_path)
    assert load_identity(tmp_path / "keys/imaging", "gateway").fleet == "st-marys"
    assert (tmp_path / "broker/broker-ca.crt").exists()


def test_the_protocol_pages_example_runs_and_its_stages_are_the_codes():
    text = page("protocol.md")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    documented = re.findall(r"^\| (\w+) \| `(\w+)`:.*\| `(\w+)`:", text, re.MULTILINE)
    assert documented == [(stage, ask.name, answer.name) for stage, (ask, answer) in STAGES.items()]


def test_every_test_that_the_security_page_names_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", page("security.md")))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", sources))
