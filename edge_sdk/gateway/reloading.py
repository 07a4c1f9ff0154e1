"""Reads a running gateway's settings file again, and reports the outcome."""

from collections.abc import Callable
from pathlib import Path

from edge_sdk.errors import InputError
from edge_sdk.service.gateway_settings import GatewaySettings, load_settings
from edge_sdk.service.health import Health
from edge_sdk.text import counted


def reload_settings(
    path: Path, running: GatewaySettings, follow: Callable[[GatewaySettings], None], health: Health
) -> tuple[GatewaySettings, list[str]]:
    """The settings to run with, and the keys that need a restart.

    Until the running settings equal the file's, that is a problem in `status`.

    Args:
        follow: Takes the new settings, or raises `InputError` for a file that they name.

    Raises:
        InputError: The file is wrong.
    """
    try:
        settings, waiting = running.reloaded(load_settings(path))
        follow(settings)
    except InputError as error:
        health.raise_alarm("settings", f"the old settings stay in force: {error}")
        raise
    health.clear_alarm("settings")
    devices, sinks = counted(len(settings.device), "device"), counted(len(settings.sinks), "sink")
    health.notify("reloaded", f"{path} was reloaded, with {devices} and {sinks}")
    if waiting:
        health.raise_alarm("settings", f"a restart is needed to change {', '.join(waiting)}")
    return settings, waiting
