"""Signs and verifies the `.fwb` file, the container of a bundle.

    magic (8 bytes) | format version (2) | header length (2) | header | payload | signature (64)

Numbers are big-endian. The header holds the signer's certificate, which gives the fleet and the
epoch, and the release number. The signature covers every byte before it.
"""

from struct import Struct
from typing import NamedTuple

from edge_sdk.errors import BundleError, check_format
from edge_sdk.trust.encoding import Number, WireStruct, decode, encode
from edge_sdk.trust.identity import Certificate, Identity, Role, is_signed
from edge_sdk.trust.refusal import RefusedError

FORMAT_VERSION = 1
_MAGIC = b"\x89FWB\r\n\x1a\n"  # as in PNG, a transfer in text mode breaks it at once
_PREFIX = Struct(">8sHH")
LATER_FORMAT = _PREFIX.pack(_MAGIC, FORMAT_VERSION + 1, 0) + bytes(64)
"""The least that a reader refuses with the advice to upgrade."""

ReleaseId = tuple[Number, Number]
"""(epoch, number). A later release compares higher."""

NO_RELEASE: ReleaseId = (0, 0)


class _BundleHeader(WireStruct, frozen=True):
    signer: Certificate
    number: Number


class Release(NamedTuple):
    """The verified contents of a container."""

    signer: Certificate
    number: int
    payload: bytes

    @property
    def epoch(self) -> int:
        return self.signer.epoch

    @property
    def id(self) -> ReleaseId:
        return self.epoch, self.number


def sign_release(identity: Identity, number: int, payload: bytes) -> bytes:
    header = encode(_BundleHeader(identity.certificate, number))
    signed = _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(header)) + header + payload
    return signed + identity.sign("release", signed)


def open_release(
    data: bytes, authority: bytes | None = None, *, role: Role = "coordinator"
) -> Release:
    """Check a container and return what it holds.

    Without `authority` this shows only that the bytes are as their signer left them, and anyone
    can be a signer. With it, the signer must be certified by that key for `role`. Whether the
    signer has since been revoked is not checked here.

    Raises:
        BundleError: The data is not a bundle, is damaged, is too new, or has the wrong signer.
    """
    if len(data) < _PREFIX.size + 64 or not data.startswith(_MAGIC):
        raise BundleError("not a fedward bundle")
    _, version, length = _PREFIX.unpack_from(data)
    check_format("the bundle", version, FORMAT_VERSION, BundleError)
    signed, signature, start = data[:-64], data[-64:], _PREFIX.size + length
    try:
        header = decode(signed[_PREFIX.size : start], _BundleHeader)
    except RefusedError as error:
        raise BundleError("the bundle is damaged: its header cannot be read") from error
    signer = header.signer
    if not is_signed(signer.sign_key, signature, "release", signer.fleet, signed):
        raise BundleError("the bundle is damaged: its signature does not match")
    if authority is not None and not (signer.role == role and signer.is_from(authority)):
        raise BundleError(f"the bundle is not signed by a {role} that this authority certified")
    return Release(signer, header.number, signed[start:])
