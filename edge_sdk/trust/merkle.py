"""An append-only Merkle log, hashed and proved as in RFC 6962, section 2.1."""

from collections.abc import Iterable, Sequence
from functools import reduce
from hashlib import sha256

EMPTY_ROOT = sha256().digest()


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
    """A log that can prove things about any of its past sizes. It keeps 64 bytes an entry."""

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
    """Whether `proof` shows that the old log is the beginning of the new one."""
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
