"""A party's key folder, which `fedward fleet` fills and a daemon reads.

    private.key       its secret keys; never leaves the machine
    NAME.request      goes to the authority
    NAME.certificate  comes back, with the authority's public key
    sharing           what the site chose to share, when it made its request
    revocations       optional: a newer list of revoked keys, copied by hand
    broker-login      only after `fedward gateway join`: the invite's password at the broker
    broker-ca.crt     optional: from `fedward fleet mosquitto`

Each but the last is JSON that names its format and version.
"""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from msgspec import DecodeError, Meta, Struct, json
from nacl.exceptions import CryptoError
from nacl.public import SealedBox

from edge_sdk.errors import InputError, ProtocolError, decode_versioned
from edge_sdk.storage import read_text, write_atomically
from edge_sdk.trust.encoding import Key, Name
from edge_sdk.trust.identity import (
    Certificate,
    Identity,
    Invite,
    JoinConfirmation,
    Keys,
    Revocations,
    Role,
    Trust,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PRIVATE_KEY, REVOCATIONS, BROKER_CA = "private.key", "revocations", "broker-ca.crt"
AUTHORITY_KEY, SHARING, BROKER_LOGIN = "authority.pub", "sharing", "broker-login"

Secret = Annotated[bytes, Meta(min_length=64, max_length=64)]
Sharing = Literal["counts", "pseudonymous", "full"]


class KeyFile(Struct, frozen=True, tag_field="format", kw_only=True):
    version: int = FORMAT_VERSION


class PrivateKeyFile(KeyFile, frozen=True, tag="fedward private key"):
    secret: Secret


class CertificateFile(KeyFile, frozen=True, tag="fedward certificate"):
    """What the authority sends to one party.

    Attributes:
        for_gateways: The gateways' common secret, sealed to this gateway's key.
        confirmations: Only the coordinator's has any. It passes each on to its gateway.
    """

    authority: Key
    certificate: Certificate
    revocations: Revocations
    for_gateways: bytes = b""
    confirmations: tuple[JoinConfirmation, ...] = ()


class InviteFile(KeyFile, frozen=True, tag="fedward invite"):
    """All that a device needs to join.

    Attributes:
        secret: The invite's own keys, from which its broker password is derived.
        broker_ca: The certificates to trust for TLS, in PEM; empty for the system's.
        has_login: Whether the broker knows that password.
    """

    authority: Key
    invite: Invite
    revocations: Revocations
    secret: Secret
    broker: str
    broker_ca: str
    has_login: bool


class BrokerLoginFile(KeyFile, frozen=True, tag="fedward broker login"):
    secret: str


class SharingFile(KeyFile, frozen=True, tag="fedward sharing"):
    share: Sharing
    device_types: bool = False


class RevocationsFile(KeyFile, frozen=True, tag="fedward revocation list"):
    revocations: Revocations


class AuthorityKeyFile(KeyFile, frozen=True, tag="fedward authority's public key"):
    fleet: Name
    authority: Key


class _KeyFileHeader(Struct):
    format: str


File = TypeVar("File", bound=KeyFile)


def write(path: Path, content: KeyFile) -> None:
    """A file that holds a secret is readable by its owner alone."""
    mode = 0o600 if hasattr(content, "secret") else 0o644
    write_atomically(path, json.encode(content) + b"\n", mode=mode)


def read(path: Path, shape: type[File]) -> File:
    """Raises `InputError` for a file that is absent, damaged, too new or of another kind."""
    text, expected = read_text(path), shape.__struct_config__.tag
    try:
        if (found := json.decode(text, type=_KeyFileHeader).format) != expected:
            raise InputError(f"{path}: this is a {found!r} file, not a {expected!r} file")
        return decode_versioned(json.decode, text, shape, f"{path}:", FORMAT_VERSION)
    except (DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not an intact {expected} file: {error}") from error


def load_keys(folder: Path) -> Keys:
    path = folder / PRIVATE_KEY
    if not path.exists():
        raise InputError(
            f"{folder}: no {PRIVATE_KEY} here: make one with `fedward gateway join` or"
            " `fedward fleet request`, or a new fleet's coordinator's with `fedward fleet create`"
        )
    keys = Keys(read(path, PrivateKeyFile).secret)
    if os.name == "posix" and path.stat().st_mode & 0o007:
        log.warning("%s can be read by every user of this machine: run chmod 600 on it", path)
    return keys


def save_keys(folder: Path, keys: Keys) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write(folder / PRIVATE_KEY, PrivateKeyFile(keys.secret))


def load_identity(folder: Path, role: Role) -> Identity:
    """The party whose key folder this is.

    Raises:
        InputError: The key or its certificate is missing, damaged, revoked or for another role.
    """
    keys = load_keys(folder)
    path, issued = _certificate_of(keys, folder)
    trust = _trust(folder, path, issued)
    try:
        trust.check(issued.certificate, role)
    except ProtocolError as error:
        raise InputError(f"{path}: {error}") from error
    return Identity(keys, issued.certificate, issued.authority)


def load_revocations(folder: Path) -> Revocations:
    """The latest list in a key folder, checked against the authority's key.

    A daemon passes it to `Rounds.revoke` or `Participant.revoke` as it starts and now and then,
    so that copying a file is all that an operator has to do.
    """
    return _trust(folder, *_certificate_of(load_keys(folder), folder)).revocations


def load_confirmations(folder: Path) -> tuple[JoinConfirmation, ...]:
    """Those in the coordinator's certificate file. Their signatures are not checked here."""
    return _certificate_of(load_keys(folder), folder)[1].confirmations


def load_sharing_file(folder: Path) -> SharingFile:
    """What the site chose at enrolment."""
    path = folder / SHARING
    return read(path, SharingFile) if path.exists() else SharingFile("counts")


def save_sharing(folder: Path, share: Sharing | None, device_types: bool | None) -> None:
    """A choice that is None stays as it was."""
    if share or device_types is not None:
        before = load_sharing_file(folder)
        types = before.device_types if device_types is None else device_types
        write(folder / SHARING, SharingFile(share or before.share, types))


def load_sharing(folder: Path) -> Sharing:
    return load_sharing_file(folder).share


def load_fleet_secret(folder: Path) -> bytes:
    """The secret that gateways share and the coordinator lacks. Empty if the keys have none."""
    path, issued = _certificate_of(keys := load_keys(folder), folder)
    try:
        return issued.for_gateways and SealedBox(keys.boxing).decrypt(issued.for_gateways)
    except CryptoError:
        raise InputError(f"{path}: is damaged: run `fedward fleet certify` again") from None


def load_authority_key(path: Path) -> bytes:
    """The authority's public key, from its `authority.pub`, or any certificate or key folder."""
    if path.is_dir() and not (path / AUTHORITY_KEY).exists():
        return _certificate_of(load_keys(path), path)[1].authority
    if path.suffix == ".certificate":
        return read(path, CertificateFile).authority
    return read(path / AUTHORITY_KEY if path.is_dir() else path, AuthorityKeyFile).authority


def _certificate_of(keys: Keys, folder: Path) -> tuple[Path, CertificateFile]:
    paths = sorted(folder.glob("[!.]*.certificate"))
    for path in paths:
        issued = read(path, CertificateFile)
        if issued.certificate.sign_key == keys.sign_key:
            return path, issued
    if paths:
        raise InputError(f"{paths[0]}: certifies another key than {folder / PRIVATE_KEY}")
    is_coordinator = (folder / "coordinator.request").exists()
    command = "epoch --request` or `create --request" if is_coordinator else "certify"
    raise InputError(
        f"{folder}: no certificate here yet: run `fedward fleet {command}` on the request, and"
        " copy the .certificate file to this folder"
    )


def _trust(folder: Path, path: Path, issued: CertificateFile) -> Trust:
    trust = Trust(issued.authority, issued.certificate.fleet)
    try:
        trust.adopt(issued.revocations)
        if (path := folder / REVOCATIONS).exists():
            trust.adopt(read(path, RevocationsFile).revocations)
    except ProtocolError as error:
        raise InputError(f"{path}: {error}") from error
    return trust
