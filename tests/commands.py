"""Runs `fedward` commands in this process, which costs far less than starting the program."""

from functools import partial

from click.testing import CliRunner

from edge_sdk.cli import fedward


def run(*arguments):
    """The command's output. A `FedwardError` is raised as it is."""
    result = CliRunner().invoke(fedward, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


fleet = partial(run, "fleet")
