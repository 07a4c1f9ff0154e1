"""The `fedward` program, and what its commands share.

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
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from edge_sdk.errors import FedwardError, describe_error
from edge_sdk.version import VERSION


class ModuleGroup(click.Group):
    """A group whose commands are the public modules of some packages, loaded when called."""

    def __init__(self, *args: Any, packages: Iterable[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._packages = packages

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({name for _, name in self._modules()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for package, name in self._modules():
            if name == cmd_name:
                command: click.Command = import_module(f"{package}.{name}").command
                return command
        return None

    def _modules(self) -> Iterator[tuple[str, str]]:
        for package in self._packages:
            for module in pkgutil.iter_modules(import_module(package).__path__):
                if not module.name.startswith("_"):
                    yield package, module.name


class RunByDefault(click.Group):
    """A daemon's commands, of which `run` may be left out."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first, second = [*args, "-", "-"][:2]
        # `run` takes one file, so a word before another is a mistyped command.
        if first not in self.commands and not first.startswith("-") and second.startswith("-"):
            args = ["run", *args]
        return super().parse_args(ctx, args)


settings_argument = click.argument("settings", type=Path, metavar="TOML")


class _Installed:
    """The SDK's commands, then any other package's."""

    def __iter__(self) -> Iterator[str]:
        yield "edge_sdk.cli"
        yield from self._others

    @cached_property
    def _others(self) -> list[str]:
        from importlib.metadata import entry_points  # imported late to save a gateway megabytes

        return [point.value for point in entry_points(group="fedward.commands")]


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
    packages=_Installed(),
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(VERSION)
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
    except (FedwardError, OSError) as error:
        sys.exit(f"fedward: {describe_error(error)}")
