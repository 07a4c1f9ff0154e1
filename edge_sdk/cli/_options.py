"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

no_payloads = click.option(
    "--no-payloads",
    is_flag=True,
    help="Read only headers and flow records: no names, and nothing that devices announce.",
)
_home_networks = click.option(
    "--home-networks",
    multiple=True,
    metavar="CIDR,...",
    help="The site's own address ranges. By default, the private ones and the links seen.",
)
_settings = click.option(
    "--settings",
    type=Path,
    metavar="TOML",
    help="A gateway's settings, for its devices, networks, rules and costs.",
)


def site_options(command: _Command) -> _Command:
    """The arguments of `load_site`."""
    return _settings(_home_networks(no_payloads(command)))
