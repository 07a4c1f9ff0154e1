"""A gateway's TOML file."""

import os
import re
import socket
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

import firmware_profiles
from edge_sdk.detect.incidents import printable
from edge_sdk.detect.triage import Policy
from edge_sdk.errors import InputError
from edge_sdk.keyfiles import read_text
from edge_sdk.sinks.outlets import Sink

MB = 1_000_000
_MAX_CHARACTERS = 4 * MB
_CASELESS = ("profile", "format", "criticality", "class")

_Count = Annotated[int, Meta(ge=1, le=10_000_000)]
_Amount = Annotated[float, Meta(gt=0, le=1e9)]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """All that depends on the hardware, and so has its default from the device's profile.

    docs/gateway.md says what happens at each limit."""

    batch_flows: _Count = 1024
    queue_flows: _Count = 16_384
    open_incidents: Annotated[int, Meta(ge=8, le=100_000)] = 512
    explanations: Annotated[int, Meta(ge=1, le=8)] = 3  # for each incident
    sample_flows: Annotated[int, Meta(ge=0, le=10_000_000)] = 48_000
    trains: bool = True
    training_threads: Annotated[int, Meta(ge=1, le=256)] = 1
    training_mb: Annotated[int, Meta(ge=16, le=10_000_000)] = 512
    store_mb: _Amount = 32
    keep_days: _Amount = 90
    flash_mb_a_day: _Amount = 10
    link_mb_a_month: _Amount | None = None
    heartbeat_s: Annotated[float, Meta(gt=0, le=86_400)] = 60


class Input(Struct, frozen=True, forbid_unknown_fields=True):
    """A log to follow, or an interface to capture from."""

    log: Path | None = None
    interface: str = ""
    link_bytes: Annotated[int, Meta(ge=0, le=64)] | None = None

    def __post_init__(self) -> None:
        if bool(self.log) == bool(self.interface):
            raise ValueError("an input needs either `log` or `interface`")

    def __str__(self) -> str:
        return str(self.log or self.interface)


class Learning(Struct, frozen=True, forbid_unknown_fields=True):
    """What the gateway learns from.

    Attributes:
        own: Whether it learns a detector of its own, once it has watched for `hours`.
        labelled: A folder of labelled flow files, for the fleet's training.
    """

    own: bool = True
    hours: _Amount = 24
    labelled: Path | None = None


class Fleet(Struct, frozen=True, forbid_unknown_fields=True):
    """Membership of a fleet. The coordinator can change none of these."""

    broker: str
    keys: Path
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    pin: _Count | None = None
    min_cohort: Annotated[int, Meta(ge=2, le=1000)] = 3
    min_rows: _Count = 100
    epsilon: _Amount | None = None


def _default_state() -> Path:
    # systemd sets this for a unit that has a StateDirectory.
    return Path(os.environ.get("STATE_DIRECTORY", "/var/lib/fedward").split(":")[0])


class Settings(Policy, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The whole file. docs/gateway.md explains each key."""

    name: Annotated[str, Meta(min_length=1, max_length=255)] = field(
        default_factory=socket.gethostname
    )
    profile: str = field(default_factory=firmware_profiles.recognise)
    state: Path = field(default_factory=_default_state)
    model: Path | None = None
    socket: Path | None = None
    leases: Path | None = None
    silence_minutes: _Amount = 15
    input: tuple[Input, ...] = ()
    sink: tuple[Sink, ...] | None = None
    learning: Learning = Learning()
    fleet: Fleet | None = None
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind, entries in ("input", self.input), ("sink", self.sinks):
            if len(set(map(str, entries))) < len(entries):
                raise ValueError(f"the same {kind} is given twice")

    @property
    def socket_path(self) -> Path:
        return self.socket or self.state / "gateway.sock"

    @property
    def sinks(self) -> tuple[Sink, ...]:
        return (Sink(self.state / "eve.json"),) if self.sink is None else self.sink


def load_settings(path: str | os.PathLike[str]) -> Settings:
    """Read a TOML file. Paths in it are relative to its folder.

    Raises:
        InputError: It cannot be read, or a key or value is wrong.
    """
    path = Path(path)

    def locate(_: type, value: object) -> Path:
        if not isinstance(value, str) or not value or "\0" in value:
            raise ValueError("Expected a path in quotes")
        return path.absolute().parent / os.path.expanduser(value)  # noqa: PTH111 (never raises)

    text = read_text(path).replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path}: is larger than settings may be, {_MAX_CHARACTERS // MB} MB")
    if "\N{REPLACEMENT CHARACTER}" in text:
        line = text.partition("\N{REPLACEMENT CHARACTER}")[0].count("\n") + 1
        raise InputError(f"{path}: line {line} is not UTF-8: save the file as UTF-8")
    try:
        table = _tidy(msgspec.toml.decode(text))
        profile = firmware_profiles.load(str(table.get("profile") or firmware_profiles.recognise()))
        if isinstance(own := table.setdefault("limits", {}), dict):
            table["limits"] = profile.limits | own
        return msgspec.convert(table, Settings, strict=False, dec_hook=locate)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(printable(f"{path}: {_in_plain_words(str(error))}")) from None


def _tidy(value: Any, key: str = "") -> Any:
    """Forgive letter case, dashes for underscores, and `[sink]` for `[[sink]]`."""
    if isinstance(value, dict):
        keys = [name.strip().lower().replace("-", "_") for name in value]
        if twice := [name for name in set(keys) if keys.count(name) > 1]:
            raise ValueError(f"`{twice[0]}` is given twice")
        table = dict(zip(keys, map(_tidy, value.values(), keys), strict=True))
        return [table] if key in ("input", "sink", "device", "allow") else table
    if isinstance(value, list):
        return [_tidy(each) for each in value]
    return value.strip().lower() if key in _CASELESS and isinstance(value, str) else value


def _in_plain_words(error: str) -> str:
    cause, _, place = error.partition(" - at `$.")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        known = re.findall(r"encode_name='(\w+)'", repr(msgspec.inspect.type_info(Settings)))
        cause = f"there is no setting `{unknown[1]}` here"
        if unknown[1] in known:
            cause += ": a key belongs to the [section] above it"
        elif close := get_close_matches(unknown[1], known, 1):
            cause += f": did you mean `{close[0]}`?"
    cause = cause.replace("Object missing required field", "it needs")
    cause = cause.replace("Invalid enum value", "there is no choice")
    place = re.sub(r"\[(\d+)]", lambda index: f" number {int(index[1]) + 1}", place.rstrip("`"))
    return f"{place.replace('.', ', ')}: {cause}" if place else cause
