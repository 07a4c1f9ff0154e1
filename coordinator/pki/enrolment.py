"""Enrolment: certificate requests, and the authority that grants them.

The authority's folder holds:

authority.key  its secret key, and every certificate and invite that it has issued
authority.pub  its public key, for anyone who checks a bundle or the ledger
revocations    the latest list of revoked keys, for the coordinator's key folder
broker.json    the options of `fedward fleet mosquitto`, beside the broker's TLS authority
"""

import logging
import time
from base64 import b64encode
from collections.abc import Iterable, Sequence
from hashlib import pbkdf2_hmac
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from nacl.utils import random

from edge_sdk.errors import InputError
from edge_sdk.mqtt.broker import broker_password
from edge_sdk.service import key_files
from edge_sdk.service.key_files import KeyFile, Secret
from edge_sdk.trust.encoding import Name
from edge_sdk.trust.identity import (
    COORDINATOR,
    Authority,
    Certificate,
    CertificateRequest,
    Invite,
    JoinConfirmation,
    Keys,
    Revocations,
    Role,
    check_name,
)

log = logging.getLogger(__name__)

_SECRET_FILE = "authority.key"

Login = Annotated[str, Meta(pattern=r"\A\$7\$101\$[A-Za-z0-9+/]{16}\$[A-Za-z0-9+/]{86}==\Z")]
"""A broker password's hash, as mosquitto stores it. The request omits the password itself."""


class RequestFile(KeyFile, frozen=True, tag="fedward request"):
    request: CertificateRequest
    login: Login


class AuthorityFile(KeyFile, frozen=True, tag="fedward authority"):
    fleet: Name
    secret: Secret
    issued: list[Certificate]
    revocations: Revocations
    logins: dict[Name, Login]
    invites: tuple[Invite, ...] = ()
    confirmations: tuple[JoinConfirmation, ...] = ()


def _login(keys: Keys) -> str:
    # The password is 256 random bits, so mosquitto's few iterations are enough.
    salt = random(12)
    hashed = pbkdf2_hmac("sha512", broker_password(keys).encode(), salt, 101)
    return f"$7$101${b64encode(salt).decode()}${b64encode(hashed).decode()}"


def _request(name: str, keys: Keys) -> RequestFile:
    return RequestFile(keys.request(name), _login(keys))


def write_request(name: str, folder: Path) -> tuple[Path, CertificateRequest]:
    """Make keys in `folder`, unless it has some, and a request for their certificate."""
    path = folder / f"{check_name(name)}.request"
    if others := [other for other in folder.glob("[!.]*.request") if other != path]:
        raise InputError(f"{folder}: holds the keys of {others[0].stem}: choose another folder")
    if (folder / _SECRET_FILE).exists():
        raise InputError(f"{folder}: is the authority's folder: choose another")
    if not (folder / key_files.PRIVATE_KEY).exists():
        key_files.save_keys(folder, Keys())
    request_file = _request(name, key_files.load_keys(folder))
    key_files.write(path, request_file)
    return path, request_file.request


def read_requests(paths: Iterable[Path], authority: Authority) -> dict[Path, RequestFile]:
    """Read the named files, and every request under the named folders whose key is not revoked."""
    found = {}
    revoked = {each.sign_key for each in authority.issued if authority.is_revoked(each)}
    for path in paths:
        inside = sorted(path.rglob("[!.]*.request")) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"{path}: holds no .request file")
        for file in inside:
            request_file = key_files.read(file, RequestFile)
            if file != path and request_file.request.sign_key in revoked:
                log.warning("%s: skipped, as its keys are revoked", file)
            elif request_file.request.name != COORDINATOR:
                found[file] = request_file
            elif file == path:
                raise InputError(f"{path}: a coordinator is certified by `fedward fleet epoch`")
    return found


def certificate_file(
    authority: Authority, certificate: Certificate, confirmations: Iterable[JoinConfirmation] = ()
) -> key_files.CertificateFile:
    common = authority.public_key, certificate, authority.revocations
    if certificate.role == "gateway":
        return key_files.CertificateFile(*common, authority.seal_fleet_secret(certificate))
    in_force = tuple(each for each in confirmations if not authority.is_revoked(each.certificate))
    return key_files.CertificateFile(*common, confirmations=in_force)


class CertificateAuthority:
    """An authority that keeps its state in a folder. Each method saves what it changes."""

    def __init__(
        self,
        folder: Path,
        authority: Authority,
        logins: dict[str, str],
        confirmations: Iterable[JoinConfirmation] = (),
    ) -> None:
        self.folder, self.authority, self._logins = folder, authority, logins
        self.confirmations = {each.certificate.fingerprint: each for each in confirmations}

    @classmethod
    def create(cls, fleet: str, folder: Path) -> "CertificateAuthority":
        """Nothing is written until its first epoch is opened."""
        if (folder / _SECRET_FILE).exists():
            raise InputError(f"{folder}: already holds an authority, which would be overwritten")
        return cls(folder, Authority.create(fleet), {})

    @classmethod
    def load(cls, folder: Path) -> "CertificateAuthority":
        if not (folder / _SECRET_FILE).exists():
            raise InputError(
                f"{folder}: no authority here: name its folder with --authority, or make one with"
                " `fedward fleet create`"
            )
        stored = key_files.read(folder / _SECRET_FILE, AuthorityFile)
        keys = Keys(stored.secret)
        authority = Authority(stored.fleet, keys, stored.issued, stored.revocations, stored.invites)
        return cls(folder, authority, stored.logins, stored.confirmations)

    def active(self) -> dict[str, Certificate | Invite]:
        """The certificate or invite in force for each name that has one."""
        revoked = set(self.authority.revocations.fingerprints)
        issued: list[Certificate | Invite] = [*self.authority.issued, *self.authority.invites]
        return {each.name: each for each in issued if each.fingerprint not in revoked}

    def logins(self) -> dict[str, str]:
        return {name: self._logins[name] for name in self.active()}

    def certify(
        self, requests: dict[Path, RequestFile], role: Role, *, replace: bool
    ) -> dict[Path, Certificate]:
        """Grant all the requests or none, and write each certificate beside its request.

        With `replace`, a name's earlier key is revoked; without, a name in use is refused.
        """
        granted = self._grant(requests, role, replace=replace)
        return {
            self.write_certificate(path.parent, certificate): certificate
            for path, certificate in granted.items()
        }

    def invite(
        self, names: Iterable[str], expires: int, *, replace: bool
    ) -> list[tuple[Invite, Keys]]:
        """Invite all the names or none. `replace` is as in `certify`."""
        active, names = self.active(), list(dict.fromkeys(names))
        invites = [self.authority.invite(name, expires) for name in names]
        if taken := [active[name] for name in names if name in active]:
            if not replace:
                raise InputError(
                    f"{taken[0].name} already has a certificate or an invite; --replace revokes it"
                )
            self.authority.revoke(*taken)
        self._logins |= {invite.name: _login(keys) for invite, keys in invites}
        self._save()
        return invites

    def confirm(self, enrolled: Iterable[Certificate], as_of: float) -> tuple[list[str], list[str]]:
        """Confirm the keys that used invites, and revoke the invites that expired unused.

        Returns the names of each. An invite is confirmed once, so the gateways' secret reaches
        at most one key for it, whatever ledgers the coordinator presents.

        Args:
            enrolled: The gateways in a verified ledger, whose last entry is from `as_of`.
        """
        used = {each.fingerprint: each for each in enrolled}
        confirmed, expired = [], []
        for name, invite in self.active().items():
            if not isinstance(invite, Invite):
                continue
            certificate = used.get(invite.fingerprint)
            if earlier := self.confirmations.get(invite.fingerprint):
                if certificate and certificate != earlier.certificate:
                    raise InputError(
                        f"this ledger gives {name} another key than the one confirmed before, so"
                        f" its invite was used twice: revoke {name}, and check the coordinator"
                    )
            elif certificate:
                self.confirmations[invite.fingerprint] = self.authority.confirm(certificate)
                confirmed.append(name)
            elif invite.expires < min(as_of, time.time()):
                expired.append(invite)
        if expired:
            self.authority.revoke(*expired)
        self._save()
        return confirmed, [invite.name for invite in expired]

    def open_epoch(self, folder: Path) -> Certificate:
        """Make and certify new keys for the coordinator in `folder`, in place of any old ones."""
        if (folder / key_files.PRIVATE_KEY).exists():
            old = key_files.load_keys(folder).sign_key
            coordinators = (each for each in self.authority.issued if each.role == "coordinator")
            if not any(each.sign_key == old for each in coordinators):
                raise InputError(f"{folder}: holds keys that are not this fleet's coordinator's")
        keys = Keys()
        granted = self._grant({folder: _request(COORDINATOR, keys)}, "coordinator", replace=True)
        key_files.save_keys(folder, keys)
        self.write_certificate(folder, granted[folder])
        return granted[folder]

    def revoke(self, names: Sequence[str]) -> None:
        active = self.active()
        for name in names:
            if name not in active:
                raise InputError(
                    f"{name} has no certificate in force, nor an invite: see `fedward fleet list`"
                )
        self.authority.revoke(*(active[name] for name in names))
        self._save()

    def write_certificate(self, folder: Path, certificate: Certificate) -> Path:
        path = folder / f"{certificate.name}.certificate"
        key_files.write(
            path, certificate_file(self.authority, certificate, self.confirmations.values())
        )
        return path

    def write_revocations(self, folder: Path) -> Path:
        path = folder / key_files.REVOCATIONS
        key_files.write(path, key_files.RevocationsFile(self.authority.revocations))
        return path

    def _grant(
        self, requests: dict[Path, RequestFile], role: Role, *, replace: bool
    ) -> dict[Path, Certificate]:
        granted: dict[Path, Certificate] = {}
        path_of: dict[str, Path] = {}
        active, replaced = self.active(), []
        for path, request_file in requests.items():
            name = request_file.request.name
            try:
                certificate = self.authority.certify(request_file.request, role)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
            if name in path_of and granted[path_of[name]] != certificate:
                raise InputError(f"{path}: {path_of[name]} also asks for the name {name}")
            if active.get(name, certificate) != certificate:
                if not replace:
                    raise InputError(
                        f"{path}: another key is certified as {name}; --replace revokes that one"
                    )
                replaced.append(active[name])
            granted[path], path_of[name], self._logins[name] = certificate, path, request_file.login
        if replaced:
            self.authority.revoke(*replaced)
        self._save()
        return granted

    def _save(self) -> None:
        current = self.authority
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stored = AuthorityFile(
            current.fleet,
            current.keys.secret,
            current.issued,
            current.revocations,
            self._logins,
            tuple(current.invites),
            tuple(self.confirmations.values()),
        )
        key_files.write(self.folder / _SECRET_FILE, stored)
        public = key_files.AuthorityKeyFile(current.fleet, current.public_key)
        key_files.write(self.folder / key_files.AUTHORITY_KEY, public)
        self.write_revocations(self.folder)
