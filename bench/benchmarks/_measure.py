"""What every benchmark shares: a fair stopwatch, and one way to print results."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")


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
