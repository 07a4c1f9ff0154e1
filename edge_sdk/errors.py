"""fedward's errors, and the format checks that raise them. A message is one line with the cause."""

from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

T = TypeVar("T")


class FedwardError(Exception):
    """The base class. The command line prints these without a traceback."""


class InputError(FedwardError):
    """A file, a batch or a setting from the user cannot be used."""


class BundleError(FedwardError):
    """A bundle is damaged, from an unknown signer, or newer than this program."""


class PinnedError(BundleError):
    """A release is refused because the site's operator pinned another one. It is not a fault."""


class StoreError(FedwardError):
    """A daemon's database cannot be read or written now. Nothing was changed."""


class ProtocolError(FedwardError):
    """Another party sent something that the protocol forbids."""


class FleetError(FedwardError):
    """The fleet could not do what was asked: no broker, too few gateways, no finished group."""


def describe_error(error: Exception) -> str:
    """The error's message. An `OSError` is given as "FILE: cause", like fedward's own."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def check_format(
    what: str, version: int, known: int, error: type[FedwardError] = InputError
) -> None:
    """Raise `error` for something stored in a format that this release does not read."""
    if version != known:
        raise error(
            f"{what} has format {version} and this fedward reads format {known}: upgrade fedward"
        )


class _Versioned(TypedDict):
    version: int


def decode_versioned(
    decode: Callable[..., Any], data: bytes | str, shape: type[T], what: str, known: int
) -> T:
    """Decode with one of msgspec's functions, whose errors the caller handles.

    The `version` field is checked first, so that a newer format is not mistaken for damage.
    """
    check_format(what, decode(data, type=_Versioned)["version"], known)
    value: T = decode(data, type=shape)
    return value
