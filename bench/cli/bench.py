"""`fedward bench`."""

import ast
from importlib.resources import files

import click

from edge_sdk.cli import ModuleGroup, needs_extra


class _Benchmarks(ModuleGroup):
    """Imports a benchmark only to run it, because most need libraries from the bench extra."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        with needs_extra("bench"):
            return super().get_command(ctx, cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        def summary(name: str) -> str:
            source = files("bench.benchmarks").joinpath(f"{name}.py").read_text("utf-8")
            return str(ast.get_docstring(ast.parse(source))).splitlines()[0]

        with formatter.section("Commands"):
            formatter.write_dl([(name, summary(name)) for name in self.list_commands(ctx)])


@click.group("bench", cls=_Benchmarks, packages=["bench.benchmarks"])
def command() -> None:
    """Measure fedward on this machine, and compare it with any peers that are installed."""
