"""`fedward firmware`: device profiles, offline wheels and systemd units."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from edge_sdk.errors import InputError

if TYPE_CHECKING:
    from firmware_profiles import Profile


def chosen_profile(name: str | None) -> "Profile":
    """The profile of that name, or this device's."""
    import firmware_profiles

    try:
        return firmware_profiles.load(name or firmware_profiles.recognise())
    except ValueError as error:
        raise InputError(str(error)) from None


profile_option = click.option("--profile", metavar="NAME", help="[default: this device's]")


@click.group("firmware")
def command() -> None:
    """Choose a device profile, and get what an image needs."""


@command.command()
def profiles() -> None:
    """List the profiles. A star marks this device's."""
    import firmware_profiles

    for name in firmware_profiles.NAMES:
        profile, star = chosen_profile(name), "*" * (name == firmware_profiles.recognise())
        click.echo(f"{star:<2}{name:<13}{profile.memory_mb:>5} MB  {profile.title}")


@command.command()
@click.argument("profile")
@click.option("--out", required=True, type=Path, metavar="DIR", help="An empty folder.")
@click.option("--source", type=Path, default=".", metavar="DIR", help="A checkout of fedward.")
@click.option("--python", metavar="3.N", help="The device's Python.  [default: the profile's]")
def wheels(profile: str, out: Path, source: Path, python: str | None) -> None:
    """Gather the base install for offline use, with hashes and a CycloneDX SBOM."""
    from edge_sdk.cli import _wheelhouse

    chosen = chosen_profile(profile)
    _wheelhouse.build(chosen, source, out, python=python or chosen.python)
    click.echo(
        f"pip install --no-index --find-links {out} --require-hashes -r {out}/requirements.txt"
    )
    if chosen.runtime == "tflite-runtime":
        missing = ", ".join(_wheelhouse.FROM_THE_SYSTEM)
        click.echo(f"No wheels exist for {missing}: put them in the image first.", err=True)


@command.command()
@click.argument("daemon", type=click.Choice(["gateway", "coordinator"]))
@profile_option
@click.option("--capture", is_flag=True, help="Let the gateway capture from an interface.")
@click.option("--program", default="/opt/fedward/bin/fedward", help="Its path on the device.")
def unit(
    daemon: Literal["gateway", "coordinator"], profile: str | None, capture: bool, program: str
) -> None:
    """Print a sandboxed systemd unit."""
    import re

    import firmware_profiles

    if not re.fullmatch(r"/[\w./+@-]+", program):
        raise InputError(f"--program must be an absolute path without spaces, not {program!r}")
    text = firmware_profiles.unit(daemon, chosen_profile(profile), program=program, capture=capture)
    click.echo(text, nl=False)
