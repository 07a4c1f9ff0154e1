import json

import click
from click.testing import CliRunner

from bench.benchmarks import all as every
from bench.cli.bench import command as bench


def test_all_runs_each_benchmark_that_needs_no_files_with_options_that_it_takes():
    context = click.Context(bench)
    commands = {name: bench.get_command(context, name) for name in bench.list_commands(context)}
    need_nothing = {n for n, each in commands.items() if not any(p.required for p in each.params)}
    listed = list(map(str.split, every.IN_OWN_PROCESS + every.ON_ONE_DETECTOR))
    assert {name for name, *_ in listed} == need_nothing - {"all"}
    for name, *options in listed:
        assert commands[name].make_context(name, [*options, "--json"]).params["as_json"]


def test_a_benchmark_that_fails_does_not_cost_the_others_results(monkeypatch):
    small = "fleet --gateways 3 --parameters 10"
    monkeypatch.setattr(every, "IN_OWN_PROCESS", ("device --profile absent", small))
    monkeypatch.setattr(every, "_on_one_detector", dict)  # its training takes most of a minute
    ended = CliRunner().invoke(every.command, ["--json"])
    failed, finished = json.loads(ended.stdout).values()
    assert (ended.exit_code, failed, finished["gateways"]) == (1, {"failed": "status 1"}, 3)
