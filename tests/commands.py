"""Runs `fedward` commands in this process, which costs far less than starting the program."""

import json
from functools import partial

from click.testing import CliRunner

from edge_sdk.cli import fedward


def _invoke(*arguments):
    result = CliRunner().invoke(fedward, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run(*arguments):
    """The command's output. A `FedwardError` is raised as it is."""
    return _invoke(*arguments).output


def bench(*arguments):
    """A benchmark's results."""
    return json.loads(_invoke("bench", *arguments, "--json").stdout)


fleet = partial(run, "fleet")
