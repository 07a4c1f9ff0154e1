"""Reads a daemon's settings file with its common variations, and explains any mistake in it."""

import os
import re
from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from edge_sdk.errors import InputError
from edge_sdk.storage import read_text
from edge_sdk.text import printable

S = TypeVar("S", bound=msgspec.Struct)

_MAX_CHARACTERS = 4_000_000
# The parser's time and memory grow with the square of a key's parts.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){100}""")
_MAX_MESSAGE = 400
_REPEATABLE = (
    *("input", "sink", "device", "allow"),
    *("zone", "forbid", "blocklist", "mud", "maintenance"),
)
_CASELESS = ("profile", "format", "framing", "criticality", "severity", "class", "share")


def load_toml(
    path: Path, shape: type[S], complete: Callable[[dict[str, Any]], None] = lambda _: None
) -> S:
    """Paths in the file are relative to its folder. `complete` adds defaults to its table.

    Raises:
        InputError: It cannot be read, or a key or value is wrong.
    """

    def locate(_: type, value: object) -> Path:
        if not isinstance(value, str) or not value or "\0" in value:
            raise ValueError("Expected a path in quotes")
        return path.absolute().parent / os.path.expanduser(value)  # noqa: PTH111 (never raises)

    # By number, since a character's name would load the whole table of names.
    text = read_text(path).replace("\r", "\n").replace("\xa0", " ")
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path}: is larger than settings may be, {_MAX_CHARACTERS // 10**6} MB")
    if "\ufffd" in text:
        line = text.partition("\ufffd")[0].count("\n") + 1
        raise InputError(f"{path}: line {line} is not UTF-8: save the file as UTF-8")
    if long_key := _LONG_KEY.search(text):
        line = text.count("\n", 0, long_key.start()) + 1
        raise InputError(f"{path}: line {line} has a key of more than 100 dotted parts")
    try:
        table = _normalise(msgspec.toml.decode(text))
        complete(table)
        return msgspec.convert(table, shape, strict=False, dec_hook=locate)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(printable(f"{path}: {_reword(str(error), shape)}")) from None


def _normalise(value: Any, key: str = "") -> Any:
    """Accept any letter case, dashes for underscores, and `[sink]` for `[[sink]]`."""
    if isinstance(value, dict):
        keys = [name.strip().lower().replace("-", "_") for name in value]
        if twice := [name for name, count in Counter(keys).items() if count > 1]:
            raise ValueError(f"`{twice[0]}` is given twice")
        table = dict(zip(keys, map(_normalise, value.values(), keys), strict=True))
        return [table] if key in _REPEATABLE else table
    if isinstance(value, list):
        return [_normalise(each) for each in value]
    return value.strip().lower() if key in _CASELESS and isinstance(value, str) else value


def _reword(error: str, shape: type) -> str:
    cause, _, place = error.partition(" - at `$.")
    cause, place = (_shortened(part) for part in (cause, place))
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        known = re.findall(r"encode_name='(\w+)'", repr(msgspec.inspect.type_info(shape)))
        cause = f"there is no setting `{unknown[1]}` here"
        if unknown[1] in known:
            cause += ": a key belongs to the [section] above it"
        elif close := get_close_matches(unknown[1], known, 1):
            cause += f": did you mean `{close[0]}`?"
    cause = cause.replace("Object missing required field", "it needs")
    cause = cause.replace("Invalid enum value", "there is no choice")
    place = re.sub(r"\[(\d+)]", lambda index: f" number {int(index[1]) + 1}", place.rstrip("`"))
    return f"{place.replace('.', ', ')}: {cause}" if place else cause


def _shortened(text: str) -> str:
    half = _MAX_MESSAGE // 2
    return text if len(text) <= _MAX_MESSAGE else f"{text[:half]}...{text[-half:]}"


def default_state(otherwise: str = "/var/lib/fedward") -> Path:
    # systemd sets this for a unit that has a StateDirectory.
    return Path(os.environ.get("STATE_DIRECTORY", otherwise).split(":")[0])
