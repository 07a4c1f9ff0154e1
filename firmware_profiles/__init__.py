"""Settings for each class of device: one TOML file each, and the systemd units."""

import platform
import re
from pathlib import Path
from typing import Literal

import msgspec

__all__ = ["NAMES", "Profile", "Requirements", "load", "recognise", "unit"]

_HERE = Path(__file__).parent
NAMES = tuple(sorted(path.stem for path in _HERE.glob("*.toml")))


class Requirements(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `fedward bench device` must find. These are requirements, not measurements."""

    cold_start_s: float
    latency_p99_us: float
    explanation_ms: float
    masking_ms: float
    flows_a_second: float


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A class of device.

    Attributes:
        machine: As `uname -m` prints it.
        boards: A pattern for the device tree's model. Empty, it is the fallback for `machine`.
        python: The version that the device's usual system has, and with `glibc`, what wheels
            are fetched for.
        memory_mb: For the gateway and its training together. The systemd unit enforces it.
        limits: Defaults for the `[limits]` table of a gateway's file.
    """

    title: str
    machine: str
    boards: str
    python: str
    glibc: str
    runtime: Literal["ai-edge-litert", "tflite-runtime"]
    memory_mb: int
    limits: dict[str, bool | int | float]
    budget: Requirements


def load(name: str) -> Profile:
    """Raises ValueError if there is no such profile."""
    if (name := name.lower()) not in NAMES:
        raise ValueError(f"no profile is called {name!r}: choose from {', '.join(NAMES)}")
    return msgspec.toml.decode((_HERE / f"{name}.toml").read_bytes(), type=Profile)


def recognise(machine: str | None = None, board: str | None = None) -> str:
    """The name of the profile for a device; by default, this one."""
    machine = machine or platform.machine()
    if board is None:
        model = Path("/proc/device-tree/model")
        board = model.read_text(errors="replace") if model.exists() else ""
    if machine == "x86_64":
        return "x86-64"
    if machine.startswith("armv"):
        return "armv7"  # a 32-bit system has ARMv7's gaps, whatever the board
    known = (name for name in NAMES if (it := load(name).boards) and re.search(it, board))
    return next(known, "pi-4")


def unit(
    daemon: Literal["gateway", "coordinator"], profile: Profile, *, program: str, capture: bool
) -> str:
    """A sandboxed systemd unit. With `capture`, the gateway may read an interface."""
    parts = [daemon, "sandbox", *(["capture"] if capture else [])]
    text = "\n".join((_HERE / "units" / f"{part}.conf").read_text() for part in parts)
    return text.format(program=program, memory_mb=profile.memory_mb)
