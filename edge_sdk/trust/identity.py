"""Keys, certificates, invites and revocation lists, and the authority that signs them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b, sha256
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import astuple, replace
from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey, SealedBox
from nacl.signing import SigningKey, VerifyKey
from nacl.utils import random

from edge_sdk.errors import InputError
from edge_sdk.text import format_utc
from edge_sdk.trust.encoding import NAME_PATTERN, Key, Name, Number, Signature, WireStruct, encode
from edge_sdk.trust.refusal import require

Role = Literal["gateway", "coordinator"]
Purpose = Literal[
    "certificate", "revocations", "request", "message", "release", "invite", "join", "confirmation"
]

COORDINATOR = "coordinator"
MAX_REVOKED = 5_000  # the list must fit in one message
_UNSIGNED = bytes(64)
_Record = TypeVar("_Record", bound=WireStruct)


def _statement(purpose: Purpose, fleet: str, data: bytes) -> bytes:
    # The NULs separate this domain from ledger checkpoints, which are signed as plain text.
    return f"\0fedward 1\0{purpose}\0{fleet}\0".encode() + sha256(data).digest()


def is_signed(key: bytes, signature: bytes, purpose: Purpose, fleet: str, data: bytes) -> bool:
    """Whether `key` signed `data` for this purpose, in this fleet."""
    try:
        VerifyKey(key).verify(_statement(purpose, fleet, data), signature)
    except CryptoError:
        return False
    return True


def _content(signed: WireStruct) -> bytes:
    """The signed part of a record: every field but the last, which is the signature."""
    return encode(astuple(signed)[:-1])


def _fingerprint(key: bytes) -> bytes:
    return sha256(key).digest()[:16]


def readable_fingerprint(key: bytes) -> str:
    """Its first 96 bits: short enough to read aloud, and too long to forge."""
    return _fingerprint(key)[:12].hex(" ", 2)


def _is_weak(box_key: bytes) -> bool:
    """Whether an X25519 key has low order, so that nothing can be encrypted to it."""
    try:
        Box(PrivateKey.generate(), PublicKey(box_key))
    except CryptoError:
        return True
    return False


def check_name(name: str) -> str:
    if not re.match(NAME_PATTERN, name):
        raise InputError(
            f"{name!r} cannot be a name: use up to 48 letters, digits, '-' and '_',"
            " starting with a letter or digit"
        )
    return name


class Keys:
    """A party's long-lived private keys: Ed25519 to sign, X25519 to decrypt."""

    def __init__(self, secret: bytes | None = None) -> None:
        self.secret = secret or random(64)
        self.signing = SigningKey(self.secret[:32])
        self.boxing = PrivateKey(self.secret[32:])
        self.sign_key, self.box_key = bytes(self.signing.verify_key), bytes(self.boxing.public_key)

    def sign(self, purpose: Purpose, fleet: str, data: bytes) -> bytes:
        return self.signing.sign(_statement(purpose, fleet, data)).signature

    def signed(self, purpose: Purpose, fleet: str, draft: _Record) -> _Record:
        """The record, with its `signature` filled in."""
        return replace(draft, signature=self.sign(purpose, fleet, _content(draft)))

    def request(self, name: str) -> "CertificateRequest":
        """Make a request to be certified as `name`. It holds nothing secret."""
        draft = CertificateRequest(check_name(name), self.sign_key, self.box_key, _UNSIGNED)
        return self.signed("request", "", draft)


class CertificateRequest(WireStruct, frozen=True):
    """A name and public keys, signed by their holder."""

    name: Name
    sign_key: Key
    box_key: Key
    signature: Signature


class Invite(WireStruct, frozen=True):
    """The authority's signed statement that the holder of `sign_key` may certify one gateway.

    `expires` is in seconds since 1970. It limits when the gateway may first be enrolled.
    """

    fleet: Name
    name: Name
    epoch: Number
    sign_key: Key
    expires: Annotated[int, Meta(ge=0, lt=2**37)]
    signature: Signature

    @property
    def fingerprint(self) -> bytes:
        return _fingerprint(self.sign_key)

    @property
    def expiry(self) -> str:
        return format_utc(self.expires, "%Y-%m-%d %H:%M UTC")

    def is_from(self, authority: bytes) -> bool:
        return is_signed(authority, self.signature, "invite", self.fleet, _content(self))

    def certify(self, invite_keys: Keys, keys: Keys) -> "Certificate":
        """The certificate of a gateway that joins with this invite and has made `keys`."""
        public = keys.sign_key, keys.box_key
        draft = Certificate(self.fleet, self.name, "gateway", self.epoch, *public, _UNSIGNED)
        signature = invite_keys.sign("join", self.fleet, _content(draft))
        return replace(draft, signature=InviteSignature(self, signature))


class InviteSignature(WireStruct, frozen=True):
    """A signature by an invite's key, with the invite that authorises that key."""

    invite: Invite
    signature: Signature


class Certificate(WireStruct, frozen=True):
    """The statement that these keys belong to this name, signed by the authority or an `invite`.

    A coordinator's `epoch` orders everything that it signs. A gateway's `epoch` counts the keys
    certified under its name, so that a new key replaces the old one.
    """

    fleet: Name
    name: Name
    role: Role
    epoch: Number
    sign_key: Key
    box_key: Key
    signature: Signature | InviteSignature

    @property
    def invite(self) -> Invite | None:
        return self.signature.invite if isinstance(self.signature, InviteSignature) else None

    @property
    def fingerprint(self) -> bytes:
        """What a revocation list names. Revoking an invite revokes every key that it certified."""
        return _fingerprint((self.invite or self).sign_key)

    @property
    def keys_hash(self) -> bytes:
        return sha256(self.sign_key + self.box_key).digest()

    def is_from(self, authority: bytes) -> bool:
        if not isinstance(self.signature, InviteSignature):
            return is_signed(authority, self.signature, "certificate", self.fleet, _content(self))
        invite, signature = self.signature.invite, self.signature.signature
        return (
            (self.fleet, self.name, self.role, self.epoch)
            == (invite.fleet, invite.name, "gateway", invite.epoch)
            and invite.is_from(authority)
            and is_signed(invite.sign_key, signature, "join", self.fleet, _content(self))
            and not _is_weak(self.box_key)
        )


class JoinConfirmation(WireStruct, frozen=True):
    """The authority's record of the one key that used an invite.

    `for_gateways` is the gateways' common secret, sealed to that key. Anyone can seal, so without
    the signature the coordinator could substitute a secret that it knows.
    """

    certificate: Certificate
    for_gateways: bytes
    signature: Signature

    def is_from(self, authority: bytes) -> bool:
        fleet = self.certificate.fleet
        return is_signed(authority, self.signature, "confirmation", fleet, _content(self))


class Revocations(WireStruct, frozen=True):
    """Fingerprints of every revoked key. A list with a higher number replaces this one."""

    number: Number = 0
    fingerprints: tuple[bytes, ...] = ()
    signature: Signature = _UNSIGNED

    def is_from(self, authority: bytes, fleet: str) -> bool:
        return is_signed(authority, self.signature, "revocations", fleet, _content(self))


class Identity(Struct, frozen=True):
    """All that a party needs to take part: its keys, their certificate, the authority's key."""

    keys: Keys
    certificate: Certificate
    authority: bytes

    @property
    def name(self) -> str:
        return self.certificate.name

    @property
    def fleet(self) -> str:
        return self.certificate.fleet

    @property
    def epoch(self) -> int:
        return self.certificate.epoch

    def sign(self, purpose: Purpose, data: bytes) -> bytes:
        return self.keys.sign(purpose, self.fleet, data)


class Trust:
    """Checks that certificates are from one fleet's authority and have not been revoked."""

    def __init__(self, authority: bytes, fleet: str) -> None:
        self._authority, self._fleet = authority, fleet
        self._revoked: frozenset[bytes] = frozenset()
        self._is_certified = lru_cache(4096)(lambda certificate: certificate.is_from(authority))
        self.revocations = Revocations()

    def check(self, certificate: Certificate, role: Role) -> None:
        """Raise `RefusedError` unless the certificate is good for this role."""
        name = certificate.name
        certified = certificate.fleet == self._fleet and self._is_certified(certificate)
        require(certified, f"{name} is not certified by this fleet's authority", "stranger")
        require(certificate.role == role, f"{name} is not a {role}", "stranger")
        self.check_not_revoked(certificate)

    def check_not_revoked(self, certificate: Certificate) -> None:
        require(not self.is_revoked(certificate), f"{certificate.name} is revoked", "revoked")

    def is_revoked(self, certificate: Certificate) -> bool:
        return certificate.fingerprint in self._revoked

    def is_newer(self, revocations: Revocations) -> bool:
        """Whether a list is later than the one held. A forged one raises `RefusedError`."""
        if revocations.number <= self.revocations.number:
            return False
        genuine = revocations.is_from(self._authority, self._fleet)
        require(genuine, "the revocation list is not from this fleet's authority", "signature")
        return True

    def adopt(self, revocations: Revocations) -> None:
        if self.is_newer(revocations):
            self.revocations = revocations
            self._revoked = frozenset(revocations.fingerprints)


class Authority:
    """A fleet's root of trust. Whoever holds it can invent gateways, so keep it offline."""

    def __init__(
        self,
        fleet: str,
        keys: Keys,
        issued: Iterable[Certificate] = (),
        revocations: Revocations | None = None,
        invites: Iterable[Invite] = (),
    ) -> None:
        self.fleet, self.keys = check_name(fleet), keys
        self.issued, self.invites = list(issued), list(invites)
        self.revocations = revocations or Revocations()

    @classmethod
    def create(cls, fleet: str) -> "Authority":
        return cls(fleet, Keys())

    @property
    def public_key(self) -> bytes:
        return self.keys.sign_key

    def enrol(self, name: str, role: Role = "gateway") -> Identity:
        """Make keys and certify them in one step, for a party that lives in this process."""
        keys = Keys()
        return Identity(keys, self.certify(keys.request(name), role), self.public_key)

    def certify(self, request: CertificateRequest, role: Role = "gateway") -> Certificate:
        """Sign a request. Each certificate for a coordinator opens a new epoch.

        A request that was granted before gets the same certificate again.

        Raises:
            InputError: The request is forged, or its keys are weak, revoked or another's.
        """
        name, public = request.name, (request.sign_key, request.box_key)
        if not is_signed(request.sign_key, request.signature, "request", "", _content(request)):
            raise InputError(f"the request for {name} is not signed by its own key")
        if _is_weak(request.box_key):
            raise InputError(f"the request for {name} holds a weak key")
        epoch = self._next_epoch(name, role)
        for old in self.issued:
            if old.sign_key == request.sign_key or old.box_key[:31] == request.box_key[:31]:
                if self.is_revoked(old):
                    raise InputError(f"the keys of {name} are revoked: it must make new ones")
                if (old.name, old.role, old.sign_key, old.box_key) != (name, role, *public):
                    raise InputError(f"the keys of {name} already belong to {old.name}")
                return old
        draft = Certificate(self.fleet, name, role, epoch, *public, _UNSIGNED)
        self.issued.append(self.keys.signed("certificate", self.fleet, draft))
        return self.issued[-1]

    def invite(self, name: str, expires: int) -> tuple[Invite, Keys]:
        """Sign an invite. Its keys are returned for the gateway, and are not kept."""
        keys, epoch = Keys(), self._next_epoch(check_name(name), "gateway")
        draft = Invite(self.fleet, name, epoch, keys.sign_key, expires, _UNSIGNED)
        self.invites.append(self.keys.signed("invite", self.fleet, draft))
        return self.invites[-1], keys

    def seal_fleet_secret(self, gateway: Certificate) -> bytes:
        """The secret that all gateways share, encrypted to one of them."""
        secret = blake2b(key=self.keys.secret, digest_size=32, person=b"for gateways").digest()
        return SealedBox(PublicKey(gateway.box_key)).encrypt(secret)

    def confirm(self, gateway: Certificate) -> JoinConfirmation:
        """The caller has checked the certificate, and confirms no other for its invite."""
        draft = JoinConfirmation(gateway, self.seal_fleet_secret(gateway), _UNSIGNED)
        return self.keys.signed("confirmation", self.fleet, draft)

    def _next_epoch(self, name: str, role: Role) -> int:
        if role == "coordinator":
            return 1 + sum(old.role == role for old in self.issued)
        if name.lower() == COORDINATOR:
            raise InputError(f"a gateway cannot be called {name}")
        names = [old.name for old in self.issued] + [old.name for old in self.invites]
        return 1 + names.count(name)

    def revoke(self, *certificates: Certificate | Invite) -> Revocations:
        """Issue the next list, which also names every key revoked before."""
        revoked = {*self.revocations.fingerprints, *(each.fingerprint for each in certificates)}
        if len(revoked) > MAX_REVOKED:
            raise InputError(f"a fleet can revoke {MAX_REVOKED:,} keys: start a new fleet")
        draft = Revocations(self.revocations.number + 1, tuple(sorted(revoked)))
        self.revocations = self.keys.signed("revocations", self.fleet, draft)
        return self.revocations

    def is_revoked(self, certificate: Certificate | Invite) -> bool:
        return certificate.fingerprint in self.revocations.fingerprints
