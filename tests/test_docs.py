"""The manual's links, examples and tables, checked against the code."""

import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest
from msgspec import inspect, structs

import coordinator.settings
import edge_sdk
import edge_sdk.service.gateway_settings
from edge_sdk.cli import fedward as program
from edge_sdk.protocol.messages import STAGES
from edge_sdk.service.key_files import load_identity
from tests.brokers import find

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def prose(path):
    """A page without its fenced code, in which `#` starts a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(path):
    headings = re.findall(r"^#+ (.+)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    targets = map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", prose(path)))
    return [target for target in targets if not target.scheme]


def documented_keys(heading):
    """The code spans in the first column of the tables under one heading of the reference."""
    level = heading.split()[0]
    body = page("reference.md").split(f"\n{heading}\n")[1]
    section = re.split(rf"^#{{1,{len(level)}}} ", body, flags=re.M)[0]
    return set(re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\|([^|]+)", section, re.M))))


def dotted_keys(kind, path=()):
    """Every key that a TOML file of this msgspec type can set, such as `fleet.broker`."""
    match kind:
        case inspect.StructType(fields=fields):
            return {
                key
                for field in fields
                for key in dotted_keys(field.type, (*path, field.encode_name))
            }
        case inspect.VarTupleType(item_type=item):
            return dotted_keys(item, path)
        case inspect.UnionType(types=types):
            given = (each for each in types if not isinstance(each, inspect.NoneType))
            return {key for each in given for key in dotted_keys(each, path)}
    return {".".join(path)}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_relative_link_and_anchor_resolves(path):
    for link in links(path):
        target = path.parent / link.path if link.path else path
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    assert set(manual) <= {ROOT / link.path for link in links(readme)}


def test_every_page_that_the_source_names_exists():
    folders = "edge_sdk", "coordinator", "bench", "firmware_profiles", "examples"
    named = {
        name
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".toml", ".html", ".c")
        for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert named
    assert {ROOT / name for name in named} <= set(PAGES)


@pytest.mark.parametrize(
    ("heading", "settings"),
    [
        ("## Gateway settings", edge_sdk.service.gateway_settings.GatewaySettings),
        ("## Coordinator settings", coordinator.settings.CoordinatorSettings),
    ],
    ids=["gateway", "coordinator"],
)
def test_the_reference_lists_exactly_the_settings_that_exist(heading, settings):
    # The loader computes `left_to_fleet`; a file cannot set it.
    keys = dotted_keys(inspect.type_info(settings)) - {"left_to_fleet"}
    assert documented_keys(heading) == keys


@pytest.mark.parametrize("name", ["Incident", "Notice", "Reason"])
def test_the_reference_lists_exactly_the_json_keys_that_exist(name):
    keys = {field.encode_name for field in structs.fields(getattr(edge_sdk, name))}
    assert documented_keys(f"### {name}") - {"type"} == keys


def commands(command, path=()):
    if not isinstance(command, click.Group):
        return {path}
    context = click.Context(command)
    return {
        each
        for name in command.list_commands(context)
        for each in commands(command.get_command(context, name), (*path, name))
    }


def test_the_reference_lists_exactly_the_commands_that_exist():
    table = page("reference.md").split("\n## Commands\n")[1].split("\n## ")[0]
    documented = set()
    for cell in re.findall(r"^\| `(?!fedward)([^|]+)` \|", table, re.M):
        first, *others = cell.split("`, `")
        *group, name = first.split()
        documented |= {(*group, each) for each in (name, *others)}
    assert documented == commands(program)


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


@pytest.mark.parametrize("name", ["security.md", "privacy.md"])
def test_every_test_that_a_page_names_exists(name):
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", page(name)))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", sources))
