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

share_option = click.option(
    "--share",
    type=_LEVELS,
    help="What the coordinator may see of the site.  [default: ask on a terminal, else counts]",
)


def ask_sharing() -> "Sharing | None":
    """None without a terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    click.echo(_QUESTION, err=True)
    return cast("Sharing", click.prompt("Share", "counts", type=_LEVELS, err=True))
