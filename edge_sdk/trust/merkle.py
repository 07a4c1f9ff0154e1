"""An append-only Merkle log (RFC 6962, section 2.1) and its signed checkpoints.

A checkpoint is in the C2SP formats signed-note and tlog-checkpoint.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from hashlib import sha256

from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from edge_sdk.trust.identity import Certificate, Identity
from edge_sdk.trust.refusal import RefusedError, require

EMPTY_ROOT = sha256().digest()

_TEXT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,15})\n([A-Za-z0-9+/]{43}=)\n")
_ED25519 = b"\1"


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\0" + entry).digest()


def _parent(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def _left_size(size: int) -> int:
    """The largest power of two below `size`."""
    return 1 << ((size - 1).bit_length() - 1)


class Frontier:
    """Enough of a log to append to it and know its root: one hash for each set bit of `size`.

    To carry on after a restart, store `size` and `peaks`. For proofs, use `MerkleTree`.
    """

    def __init__(self, size: int = 0, peaks: Iterable[bytes] = ()) -> None:
        self.size, self.peaks = size, list(peaks)

    def append(self, entry: bytes) -> list[bytes]:
        """Add an entry. Returns the hashes of the subtrees that it completes, leaf first."""
        completed = [leaf_hash(entry)]
        while self.size >> (len(completed) - 1) & 1:
            completed.append(_parent(self.peaks.pop(), completed[-1]))
        self.peaks.append(completed[-1])
        self.size += 1
        return completed

    @property
    def root(self) -> bytes:
        if not self.peaks:
            return EMPTY_ROOT
        return reduce(lambda right, left: _parent(left, right), reversed(self.peaks))


class MerkleTree:
    """A log that gives roots and proofs for any of its past sizes. It keeps 64 bytes per entry."""

    def __init__(self, entries: Iterable[bytes] = ()) -> None:
        self.frontier = Frontier()
        self._levels = [bytearray() for _ in range(64)]
        for entry in entries:
            self.append(entry)

    def __len__(self) -> int:
        return self.frontier.size

    def append(self, entry: bytes) -> None:
        for level, node in zip(self._levels, self.frontier.append(entry), strict=False):
            level.extend(node)

    def root(self, size: int) -> bytes:
        """The root that the log had with `size` entries."""
        return self._hash(0, size) if size else EMPTY_ROOT

    def inclusion_proof(self, index: int, size: int) -> tuple[bytes, ...]:
        return tuple(self._hash(*span) for span in _inclusion_path(index, size))

    def consistency_proof(self, old_size: int, size: int) -> tuple[bytes, ...]:
        return tuple(self._hash(*span) for span in _consistency_path(old_size, size))

    def _hash(self, start: int, end: int) -> bytes:
        if not 0 <= start < end <= len(self):
            raise IndexError(f"entries {start} to {end} are not in a log of {len(self)}")
        size = end - start
        if size & (size - 1):
            middle = start + _left_size(size)
            return _parent(self._hash(start, middle), self._hash(middle, end))
        offset = 32 * (start // size)
        return bytes(self._levels[size.bit_length() - 1][offset : offset + 32])


def _inclusion_path(index: int, size: int) -> list[tuple[int, int]]:
    """The spans of entries whose hashes prove a leaf, from the leaf up."""
    start, end, path = 0, size, []
    while end - start > 1:
        middle = start + _left_size(end - start)
        path.append((middle, end) if index < middle else (start, middle))
        start, end = (start, middle) if index < middle else (middle, end)
    return path[::-1]


def _consistency_path(old_size: int, size: int) -> list[tuple[int, int]]:
    """The old log's last whole subtree, unless that is all of it, then that subtree's path."""
    if not 0 < old_size < size:
        return []
    start = old_size & (old_size - 1)
    above = [
        (low, high)
        for low, high in _inclusion_path(old_size - 1, size)
        if not start <= low < old_size
    ]
    return [(start, old_size), *above] if start else above


def is_included(entry: bytes, index: int, size: int, root: bytes, proof: Sequence[bytes]) -> bool:
    """Whether `proof` shows `entry` at `index` in the log with this size and root."""
    path = _inclusion_path(index, size)
    if not 0 <= index < size or len(proof) != len(path):
        return False
    node = leaf_hash(entry)
    for (start, _), sibling in zip(path, proof, strict=True):
        node = _parent(sibling, node) if start < index else _parent(node, sibling)
    return node == root


def is_consistent(
    old_size: int, old_root: bytes, size: int, root: bytes, proof: Sequence[bytes]
) -> bool:
    """Whether `proof` shows that the old log is a prefix of the new one."""
    path = _consistency_path(old_size, size)
    if old_size > size or len(proof) != len(path):
        return False
    if old_size == 0:
        return old_root == EMPTY_ROOT and (size > 0 or root == EMPTY_ROOT)
    old = new = old_root
    for (start, end), node in zip(path, proof, strict=True):
        if end == old_size:
            old = new = node
        elif start < old_size:
            old, new = _parent(node, old), _parent(node, new)
        else:
            new = _parent(new, node)
    return (old, new) == (old_root, root)


@dataclass(frozen=True)
class Checkpoint:
    """A log's size and root, and the signed `note` that states them."""

    size: int
    root: bytes
    note: str


def origin(owner: Certificate) -> str:
    """The name of a party's log, and of the key that signs it."""
    return f"fedward/{owner.fleet}/{owner.name}/{owner.epoch}"


def verifier_key(owner: Certificate) -> str:
    """The key in the form that other transparency-log tools take."""
    name, key = origin(owner), owner.sign_key
    return f"{name}+{_key_id(name, key).hex()}+{b64encode(_ED25519 + key).decode()}"


def sign_checkpoint(owner: Identity, size: int, root: bytes) -> Checkpoint:
    name = origin(owner.certificate)
    text = f"{name}\n{size}\n{b64encode(root).decode()}\n"
    signature = owner.keys.signing.sign(text.encode()).signature
    tagged = b64encode(_key_id(name, owner.certificate.sign_key) + signature).decode()
    return Checkpoint(size, root, f"{text}\n— {name} {tagged}\n")


def open_checkpoint(note: str, owner: Certificate) -> Checkpoint:
    """Read a checkpoint of `owner`'s log, or raise `RefusedError`."""
    name = origin(owner)
    match = _TEXT.fullmatch(open_note(note, name, owner.sign_key))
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
    ours = [tagged[4:] for tagged in ours if tagged.startswith(key_id)]
    require(ours, f"the checkpoint is not signed by {name}", "signature")
    try:
        for signature in ours:
            VerifyKey(key).verify(text.encode(), signature)
    except CryptoError as error:
        raise RefusedError("signature", "the checkpoint's signature does not match") from error
    return text


def _key_id(name: str, key: bytes) -> bytes:
    return sha256(name.encode() + b"\n" + _ED25519 + key).digest()[:4]
