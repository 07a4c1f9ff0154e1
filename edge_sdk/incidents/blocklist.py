"""A list of bad addresses and names, held compactly enough for a million entries."""

import re
import socket
from hashlib import blake2b

import numpy as np
from msgspec import Struct

from edge_sdk.errors import InputError
from edge_sdk.text import counted, quoted

_Bytes = bytes | bytearray

_ADDRESS = "S17"  # the IP version, then the address, so that a network's addresses sort together
_LINE = re.compile(r"([^\r\n]*)\r?\n?")  # splitting would take several times the file's size
_FIELDS = re.compile(r"[^\s,;|\"']+")
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.){1,126}[a-z][a-z0-9-]{1,62}")
_SINKHOLES = ("0.0.0.0", "127.0.0.1", "::", "::1")  # they begin the lines of a hosts file
_LOCAL_NAMES = ("localhost", "localhost.localdomain", "local", "broadcasthost", "0.0.0.0")


class PackedBlocklist(Struct, frozen=True, forbid_unknown_fields=True):
    """A list's addresses, the first and last address of its ranges, and its names' digests."""

    singles: bytes
    ranges: bytes
    names: bytes

    def __post_init__(self) -> None:
        if len(self.singles) % 17 or len(self.ranges) % 34 or len(self.names) % 8:
            raise ValueError("a list ends in the middle of an entry")

    @property
    def entries(self) -> int:
        return len(self.singles) // 17 + len(self.ranges) // 34 + len(self.names) // 8


class Blocklist:
    """A name in it covers all the names under it.

    Attributes:
        problems: What could not be read, in a sentence.
    """

    def __init__(self, singles: _Bytes, ranges: _Bytes, names: _Bytes) -> None:
        self.problems: list[str] = []
        self._singles = np.sort(np.frombuffer(singles, _ADDRESS))
        self._names = np.sort(np.frombuffer(names, "S8"))
        pairs = np.frombuffer(ranges, _ADDRESS).reshape(-1, 2)
        self._lows, self._highs = np.sort(pairs[:, 0]), np.sort(pairs[:, 1])

    @property
    def packed(self) -> PackedBlocklist:
        ranges = np.stack([self._lows, self._highs], axis=1)
        return PackedBlocklist(self._singles.tobytes(), ranges.tobytes(), self._names.tobytes())

    @classmethod
    def parse(cls, text: str, source: str) -> "Blocklist":
        """Each line holds an address, a network, a range, a name or a URL; or is a hosts file's.

        In a table, the first such cell of a row counts.

        Raises:
            InputError: It has lines, and none can be read.
        """
        singles, ranges, names = bytearray(), bytearray(), bytearray()
        unread, first_unread, lines = 0, "", 0
        for number, match in enumerate(_LINE.finditer(text), 1):
            line = match[1].partition("#")[0].strip().lower()
            if not line or line.startswith((";", "!", "//")):
                continue
            lines += 1
            fields = _FIELDS.findall(line.replace("[.]", ".").replace(" - ", "-"))
            if len(fields) > 1 and fields[0] in _SINKHOLES:
                listed = [each for each in fields[1:] if each not in _LOCAL_NAMES]
                names += b"".join(map(_digest, listed))
            elif not (entry := next(filter(None, map(_entry, fields)), None)):
                if lines > 1:  # the first may be a header
                    unread, first_unread = unread + 1, first_unread or f"{number}, {quoted(line)}"
            elif isinstance(entry, str):
                names += _digest(entry)
            elif entry[0] == entry[1]:
                singles += entry[0]
            else:
                ranges += entry[0] + entry[1]
        if lines and not (singles or ranges or names):
            raise InputError(f"{source}: holds no address or name: give one on each line")
        blocklist = cls(singles, ranges, names)
        if unread:
            blocklist.problems.append(
                f"{source}: left out {counted(unread, 'line')} with no address or name"
                f" (first: line {first_unread})"
            )
        return blocklist

    def has_address(self, address: str, *, is_local: bool) -> bool:
        """Lists often hold the private and multicast ranges, so networks spare local hosts."""
        packed = _pack(address)
        if self._singles.searchsorted(packed, "right") > self._singles.searchsorted(packed):
            return True
        began, ended = self._lows.searchsorted(packed, "right"), self._highs.searchsorted(packed)
        return not is_local and bool(began > ended)

    def has_name(self, name: str) -> bool:
        if not name or not len(self._names):
            return False
        labels = name.lower().rstrip(".").split(".")
        domains = np.array([_digest(".".join(labels[n:])) for n in range(len(labels))], "S8")
        return bool(
            (self._names.take(self._names.searchsorted(domains), mode="clip") == domains).any()
        )


def _entry(field: str) -> tuple[bytes, bytes] | str | None:
    """The first and last address, or a name."""
    if "://" in field:
        field = re.split("[/?]", field.partition("://")[2])[0]
    if field.count(":") == 1:
        field = field.partition(":")[0]  # it has a port
    try:
        if "/" in field:
            address, _, prefix = field.partition("/")
            return _block(address, int(prefix))
        low, _, high = field.partition("-")
        first = _pack(low)
        last = _pack(high) if high else first
        return (first, last) if first <= last and first[0] == last[0] else None
    except (OSError, ValueError):
        name = field.strip("^*.")
        return name if _NAME.fullmatch(name) else None


def _block(address: str, prefix: int) -> tuple[bytes, bytes]:
    packed = _pack(address)
    width = 32 if packed[0] == 4 else 128
    if not 0 <= prefix <= width:
        raise ValueError("not a prefix length")
    host_bits = ((1 << width - prefix) - 1) << 128 - width
    number = int.from_bytes(packed, "big")
    return (number & ~host_bits).to_bytes(17, "big"), (number | host_bits).to_bytes(17, "big")


def _pack(address: str) -> bytes:
    if ":" in address:
        return b"\x06" + socket.inet_pton(socket.AF_INET6, address)
    return b"\x04" + socket.inet_pton(socket.AF_INET, address) + bytes(12)


def _digest(name: str) -> bytes:
    return blake2b(name.encode(errors="replace"), digest_size=8).digest()
