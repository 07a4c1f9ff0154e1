"""Turns a function that returns figures into a command that prints them."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")

Results = dict[str, Any]


def benchmark(name: str, help_: str) -> Callable[[Callable[..., Results]], click.Command]:
    """Like `click.command`, and adds --json and prints what the function returns."""

    def decorate(measure: Callable[..., Results]) -> click.Command:
        @wraps(measure)
        def command(as_json: bool, **options: Any) -> None:
            show(measure(**options), as_json=as_json)

        return json_option(click.command(name, help=help_)(command))

    return decorate


def show(results: Mapping[str, Any], *, as_json: bool) -> None:
    """Print nested results. Keys carry their units, as in `round_seconds`."""
    if as_json:
        click.echo(json.dumps(results, indent=2))
        return
    for label, figure in _rows(results, indent=""):
        click.echo(f"{label:<44}{figure:>14}".rstrip())


def _rows(results: Mapping[str, Any], indent: str) -> Iterator[tuple[str, str]]:
    for key, value in results.items():
        label = indent + key.replace("_", " ")
        if isinstance(value, Mapping):
            yield label, ""
            yield from _rows(value, indent + "  ")
        elif isinstance(value, float):
            yield label, f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        else:
            yield label, f"{value:,}" if type(value) is int else str(value)
