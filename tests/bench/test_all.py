import click

from bench.benchmarks.all import BENCHMARKS
from bench.cli.bench import command as bench


def test_all_runs_each_benchmark_that_needs_no_files_with_options_that_it_takes():
    context = click.Context(bench)
    commands = {name: bench.get_command(context, name) for name in bench.list_commands(context)}
    need_nothing = {n for n, each in commands.items() if not any(p.required for p in each.params)}
    listed = {name: options for name, *options in map(str.split, BENCHMARKS)}
    assert listed.keys() == need_nothing - {"all"}
    for name, options in listed.items():
        assert commands[name].make_context(name, [*options, "--json"]).params["as_json"]
