"""A log's size and root as a signed note, in the C2SP formats signed-note and tlog-checkpoint."""

import re
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256

from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from edge_sdk.trust.identity import Certificate, Identity
from edge_sdk.trust.refusal import RefusedError, require

_TEXT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,15})\n([A-Za-z0-9+/]{43}=)\n")
_ED25519 = b"\1"


@dataclass(frozen=True)
class Checkpoint:
    """A log's state, and the signed `note` that vouches for it."""

    size: int
    root: bytes
    note: str


def origin(keeper: Certificate) -> str:
    """The name of a party's log, and of the key that signs it."""
    return f"fedward/{keeper.fleet}/{keeper.name}/{keeper.epoch}"


def verifier_key(keeper: Certificate) -> str:
    """The key in the form that other transparency-log tools take."""
    name, key = origin(keeper), keeper.sign_key
    return f"{name}+{_key_id(name, key).hex()}+{b64encode(_ED25519 + key).decode()}"


def sign_checkpoint(keeper: Identity, size: int, root: bytes) -> Checkpoint:
    name = origin(keeper.certificate)
    text = f"{name}\n{size}\n{b64encode(root).decode()}\n"
    signature = keeper.keys.signing.sign(text.encode()).signature
    stamp = b64encode(_key_id(name, keeper.certificate.sign_key) + signature).decode()
    return Checkpoint(size, root, f"{text}\n— {name} {stamp}\n")


def open_checkpoint(note: str, keeper: Certificate) -> Checkpoint:
    """Read a checkpoint of `keeper`'s log, or raise `RefusedError`."""
    name = origin(keeper)
    match = _TEXT.fullmatch(open_note(note, name, keeper.sign_key))
    if not match or match[1] != name:
        raise RefusedError("malformed", f"the note is not a checkpoint of {name}")
    return Checkpoint(int(match[2]), b64decode(match[3]), note)


def open_note(note: str, name: str, key: bytes) -> str:
    """The text of a note that this key signed. Signatures of other keys are ignored."""
    text, _, signatures = note.rpartition("\n\n")
    text += "\n"
    key_id, ours = _key_id(name, key), []
    for line in signatures.split("\n"):
        if line.startswith(f"— {name} "):
            with suppress(ValueError):
                ours.append(b64decode(line.split(" ", 2)[2], validate=True))
    ours = [stamp[4:] for stamp in ours if stamp.startswith(key_id)]
    require(ours, f"the checkpoint is not signed by {name}", "signature")
    try:
        for signature in ours:
            VerifyKey(key).verify(text.encode(), signature)
    except CryptoError as error:
        raise RefusedError("signature", "the checkpoint's signature does not match") from error
    return text


def _key_id(name: str, key: bytes) -> bytes:
    return sha256(name.encode() + b"\n" + _ED25519 + key).digest()[:4]
