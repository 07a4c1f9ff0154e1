"""How a site chooses its sharing level, as it requests a certificate or joins a fleet."""

import sys
from typing import TYPE_CHECKING, cast

import click

if TYPE_CHECKING:
    from edge_sdk.service.key_files import Sharing

_LEVELS = click.Choice(["counts", "pseudonymous", "full"], case_sensitive=False)
_QUESTION = """\
What may the fleet's coordinator see of this site?
  counts        only sums over many sites; incidents stay here
  pseudonymous  incidents too, with tokens in place of addresses and names
  full          incidents as they are"""
_TYPES_QUESTION = """\
Sites can learn from each other what each type of device does, through masked sums. A coordinator
that also had a gateway's keys could work out the models and public servers of a few sites together.
Take part?"""

device_types_option = click.option(
    "--device-types/--no-device-types",
    default=None,
    help="Learn with the fleet what each type of device does.  [default: ask with --share's"
    " question, else no]",
)
share_option = click.option(
    "--share",
    type=_LEVELS,
    help="What the coordinator may see of the site.  [default: ask on a terminal, else counts]",
)


def ask_sharing(device_types: bool | None) -> "tuple[Sharing | None, bool | None]":
    """The level, and `device_types` if that is still open. It asks only on a terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return None, device_types
    click.echo(_QUESTION, err=True)
    level = cast("Sharing", click.prompt("Share", "counts", type=_LEVELS, err=True))
    return level, click.confirm(_TYPES_QUESTION, err=True) if device_types is None else device_types
