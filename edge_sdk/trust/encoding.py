"""Encodes and validates the protocol's structs, and defines the field types that they share."""

from hashlib import sha256
from typing import Annotated, TypeVar

from msgspec import DecodeError, Meta, Struct, json, msgpack

from edge_sdk.trust.refusal import RefusedError

T = TypeVar("T")

# A name goes into topics, ACLs and file names, and must be safe in all three.
NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,47}\Z"

Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
Key = Annotated[bytes, Meta(min_length=32, max_length=32)]
Digest = Key
Signature = Annotated[bytes, Meta(min_length=64, max_length=64)]
Number = Annotated[int, Meta(ge=0, le=2**53)]

encode = msgpack.encode


class WireStruct(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A struct that is encoded as an array, so the order of its fields is its format."""


def decode(untrusted: bytes, shape: type[T], *, as_json: bool = False) -> T:
    """Parse and validate MessagePack, or a ledger entry's JSON, or raise `RefusedError`."""
    try:
        return (json.decode if as_json else msgpack.decode)(untrusted, type=shape)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusedError("malformed", f"malformed {shape.__name__}: {error}") from error


def digest(*parts: object) -> bytes:
    """SHA-256 of several values, framed so that different lists never encode alike."""
    return sha256(encode(parts)).digest()
