"""The `fedward` program.

A package contributes commands by naming, in the `fedward.commands` entry points, a package
in which each module defines one click command called `command`. Such a module imports only
click at its top, so that `--help` stays quick and works without any extra installed.
"""

import gc
import logging
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import click

from edge_sdk.errors import FedwardError


class ModuleGroup(click.Group):
    """A group whose commands are the public modules of some packages, loaded when called."""

    def __init__(self, *args: Any, packages: Iterable[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._modules = {
            module.name: f"{package}.{module.name}"
            for package in packages
            for module in pkgutil.iter_modules(import_module(package).__path__)
            if not module.name.startswith("_")
        }

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        command: click.Command = import_module(self._modules[cmd_name]).command
        return command


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap a command's imports, to turn a missing library into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise FedwardError(
            f"this command needs {error.name}: install fedward with the [{extra}] extra"
        ) from error


@click.group(
    cls=ModuleGroup,
    packages=[point.value for point in entry_points(group="fedward.commands")],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="fedward")
def fedward() -> None:
    """Federated intrusion detection for medical-device networks."""


def main() -> None:
    # The matrices are small: BLAS threads would only spin against each other.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A batch makes thousands of short-lived tuples, none of them in a cycle.
    gc.set_threshold(10_000)
    logging.basicConfig(format="fedward: %(message)s")
    try:
        fedward()
    except FedwardError as error:
        sys.exit(f"fedward: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"fedward: {place}{error.strerror or error}")
