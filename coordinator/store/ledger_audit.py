"""Exports the ledger to a file, and verifies an export with only the authority's public key.

An export is JSON lines: a header, then each entry exactly as it was hashed, with the checkpoint
that was signed after it.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from datetime import datetime
from pathlib import Path

from msgspec import DecodeError, Raw, Struct, convert, json

from coordinator.store.ledger import Enrolment, Entry, Revocation, RoundEntry, stored_entries
from coordinator.store.schema import ledger_size
from edge_sdk.errors import InputError, ProtocolError, check_format
from edge_sdk.protocol.member_state import StoredState, read_state
from edge_sdk.protocol.messages import ReleaseEntry
from edge_sdk.storage import open_sqlite, read_text
from edge_sdk.trust.identity import Certificate, Trust
from edge_sdk.trust.merkle import MerkleTree, open_checkpoint, origin
from edge_sdk.trust.refusal import require

_FORMAT, _EXPORT_VERSION = "fedward ledger", 1
_MAX_LINE_BYTES = 16_000_000  # a round of 100,000 gateways takes under a third of this


class _LedgerHeader(Struct):
    format: str
    version: int
    entries: int = 0


class _LedgerLine(Struct):
    entry: Raw
    checkpoint: str


def export(path: Path) -> Iterator[bytes]:
    """The lines of an export of a coordinator's database, which may be in use."""
    try:
        with closing(open_sqlite(path, journal=None)) as database:
            database.execute("BEGIN")
            count = ledger_size(database, f"{path}: the ledger")
            yield json.encode(_LedgerHeader(_FORMAT, _EXPORT_VERSION, count)) + b"\n"
            for entry, checkpoint in stored_entries(database):
                yield json.encode(_LedgerLine(Raw(entry), checkpoint)) + b"\n"
    except sqlite3.Error as error:
        raise InputError(f"{path}: cannot be read as a coordinator's database: {error}") from error


def _read_gateway_state(path: Path) -> StoredState | None:
    """None for a file that holds only a signed note."""
    text = read_text(path).strip()
    try:
        return read_state(text.encode()) if text.startswith("{") else None
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_checkpoints(path: Path) -> list[str]:
    """A gateway's checkpoints: a file with one signed note, or the gateway's stored state."""
    if not (state := _read_gateway_state(path)):
        return [read_text(path).strip() + "\n"]
    if not state.checkpoint.note:
        raise InputError(f"{path}: this gateway has not seen a checkpoint yet")
    return [note for note in (state.checkpoint.note, state.contradiction) if note]


class LedgerAudit:
    """Checks a ledger's entries in order, and holds what they have shown.

    Attributes:
        entries: How many there are of each kind.
        gateways: The enrolled certificates, by fingerprint.
        time: With `checkpoint`, that of the last entry, in seconds since 1970.
    """

    def __init__(self, authority: bytes) -> None:
        self._authority = authority
        self._trust: Trust | None = None
        self._signers: list[Certificate] = []
        self._latest: dict[type, tuple[int, int]] = {}
        self._tree, self.entries, self.checkpoint, self.time = MerkleTree(), Counter[str](), "", 0.0
        self.gateways: dict[bytes, Certificate] = {}

    @property
    def signer(self) -> Certificate:
        return self._signers[-1]

    def check_pinned_keys(self, path: Path) -> None:
        """Raise `InputError` if a gateway's state has another key for an invite than the ledger."""
        pinned = state.pinned if (state := _read_gateway_state(path)) else {}
        for fingerprint, gateway in self.gateways.items():
            if pinned.get(fingerprint, gateway.keys_hash) != gateway.keys_hash:
                raise InputError(
                    f"{path}: this gateway was shown a key for {gateway.name} that is not in the"
                    " ledger: revoke that name, and check the coordinator"
                )

    def check_entry(self, line: _LedgerLine) -> None:
        entry: Entry = json.decode(line.entry, type=Entry)
        if isinstance(entry, Enrolment):
            self._enrol(entry.certificate)
        require(self._signers and self._trust, "no coordinator is enrolled before it")
        assert self._trust is not None
        self._trust.check_not_revoked(self.signer)
        self._tree.append(bytes(line.entry))
        signed = open_checkpoint(line.checkpoint, self.signer)
        require(signed.size == len(self._tree), f"it was signed as entry {signed.size}")
        require(signed.root == self._tree.frontier.root, "it is not the entry that was signed")
        if isinstance(entry, Revocation):
            require(self._trust.is_newer(entry.revocations), "its revocation list is an old one")
            self._trust.adopt(entry.revocations)
        if isinstance(entry, RoundEntry | ReleaseEntry):
            number = entry.epoch, entry.number
            require(number > self._latest.get(type(entry), (0, 0)), "its number was used before")
            self._latest[type(entry)] = number
        self.entries[str(entry.__struct_config__.tag)] += 1
        self.checkpoint, self.time = line.checkpoint, convert(entry.time, datetime).timestamp()

    def _enrol(self, certificate: Certificate) -> None:
        self._trust = self._trust or Trust(self._authority, certificate.fleet)
        self._trust.check(certificate, certificate.role)
        if certificate.role == "coordinator":
            later = not self._signers or certificate.epoch > self.signer.epoch
            require(later, "it goes back to an earlier epoch")
            self._signers.append(certificate)
        else:
            first = self.gateways.setdefault(certificate.fingerprint, certificate)
            require(first == certificate, f"a second key has used the invite of {first.name}")

    def compare(self, note: str) -> None:
        signer = next((k for k in self._signers if note.startswith(origin(k) + "\n")), None)
        if signer is None:
            raise ProtocolError("it is not a checkpoint of any coordinator in this ledger")
        seen, size = open_checkpoint(note, signer), len(self._tree)
        require(seen.size <= size, f"it vouches for {seen.size} entries and the export has {size}")
        require(
            seen.root == self._tree.root(seen.size),
            f"the coordinator signed two histories, which differ by entry {seen.size}",
        )


def verify(path: Path, authority: bytes, checkpoints: Mapping[Path, list[str]]) -> LedgerAudit:
    """Check an export, and that it holds the history that gateways were shown.

    Only the gateways' checkpoints can expose a fork, or an export cut short on purpose.

    Raises:
        InputError: It names the first entry that is bad, counting from 1, or the checkpoint.
    """
    audit = LedgerAudit(authority)
    with path.open("rb") as file:
        lines = filter(bytes.strip, iter(lambda: file.readline(_MAX_LINE_BYTES), b""))
        try:
            header = json.decode(next(lines, b"").removeprefix(b"\xef\xbb\xbf"), type=_LedgerHeader)
            require(header.format == _FORMAT, "another format")
        except (ValueError, RecursionError, ProtocolError) as error:
            raise InputError(f"{path}: not a file from `fedward ledger export`") from error
        check_format(f"{path}: the export", header.version, _EXPORT_VERSION)
        for number, line in enumerate(lines, 1):
            try:
                audit.check_entry(json.decode(line, type=_LedgerLine))
            except (DecodeError, UnicodeDecodeError, RecursionError, ProtocolError) as error:
                raise InputError(f"{path}: entry {number} is bad: {error}") from error
    if (size := audit.entries.total()) < max(header.entries, 1):
        raise InputError(f"{path}: entry {size + 1} is missing: the file is cut short")
    for source, notes in checkpoints.items():
        try:
            for note in notes:
                audit.compare(note)
        except ProtocolError as error:
            raise InputError(f"{source}: does not fit {path}: {error}") from error
    return audit
