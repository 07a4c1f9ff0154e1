"""The ledger: an append-only Merkle log in SQLite, signed after every entry."""

import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone

from msgspec import Struct, json
from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.protocol.messages import ReleaseEntry, SettingsEntry, Terms
from edge_sdk.protocol.partners import Partners
from edge_sdk.trust.identity import Certificate, Identity, Revocations
from edge_sdk.trust.merkle import Checkpoint, Frontier, MerkleTree, sign_checkpoint


class Enrolment(Struct, frozen=True, tag="enrolment"):
    """A gateway's key was admitted, or a coordinator's key took over the ledger."""

    certificate: Certificate
    time: str = ""


class Revocation(Struct, frozen=True, tag="revocation"):
    revocations: Revocations
    time: str = ""


class RoundEntry(Struct, frozen=True, tag="round"):
    """A round has ended. `groups` lists the gateways in each sum; it is empty if none finished."""

    epoch: int
    number: int
    kind: str
    model_sha256: str
    groups: tuple[tuple[str, ...], ...]
    sums_sha256: str
    time: str = ""


class PartnersEntry(Struct, frozen=True, tag="partners"):
    """Gateways were given these partners, in place of any that they had."""

    partners: tuple[Partners, ...]
    time: str = ""


class Weights(Struct, frozen=True, tag="weights"):
    """The float16 weights computed from a round's sums, as the next round sends them."""

    epoch: int
    round: int
    sha256: str
    time: str = ""


class PolicyEntry(Struct, frozen=True, omit_defaults=True, tag="policy"):
    """The operator changed how the fleet is run: a pause, an approval, a setting.

    `by` is who did it, and is empty where the coordinator acted by itself.
    """

    change: str
    time: str = ""
    by: str = ""

    @property
    def in_words(self) -> str:
        """`change` holds settings as JSON."""
        text = re.sub(r'"(\w+)":', r"\1 ", self.change)
        text = re.sub(r"(?<=\d)\.0\b(?!\.)", "", re.sub(r',(?=["a-z{\[])', ", ", text))
        text = re.sub(r"\bnull\b", "none", text)
        return text.translate(str.maketrans("{}[]", "()()", '"'))


class CaseEntry(Struct, frozen=True, tag="case"):
    """An analyst answered a case, undid its answer or split it."""

    case: int
    change: str
    by: str
    time: str = ""


class AccountEntry(Struct, frozen=True, tag="account"):
    """An account was given a role and a new token, or with no `role`, was revoked."""

    name: str
    role: str
    by: str
    time: str = ""


Entry = (
    Enrolment
    | Revocation
    | RoundEntry
    | PartnersEntry
    | Weights
    | ReleaseEntry
    | Terms
    | SettingsEntry
    | PolicyEntry
    | CaseEntry
    | AccountEntry
)

_FORMAT_1_ANSWER = re.compile(r" (answered|undid the answer)(?: to)? case (\d+)(.*)", re.DOTALL)


def as_current(entry: Entry) -> Entry:
    """Format 1 recorded an answer as a change of policy. A signed entry cannot be rewritten."""
    if isinstance(entry, PolicyEntry) and (
        found := _FORMAT_1_ANSWER.fullmatch(entry.change.removeprefix(entry.by))
    ):
        return CaseEntry(int(found[2]), found[1] + found[3], entry.by, entry.time)
    return entry


class Ledger:
    """Any thread may use it. All writes to the coordinator's database go through `transaction`.

    Give it a connection from `schema` that nothing else uses. Only one `Ledger` may write to a
    database at a time. Proofs never wait for a commit, as no hash up to `head` ever changes.

    Attributes:
        head: The latest checkpoint. Its entries are committed before it appears here.

    Raises:
        InputError: The ledger is damaged, another fleet's, or from a later epoch.
    """

    def __init__(self, database: sqlite3.Connection, signer: Identity) -> None:
        self._database, self._signer = database, signer
        self._lock = threading.RLock()
        self._tree = MerkleTree(entry for entry, _ in stored_entries(database))
        self.head = sign_checkpoint(signer, len(self._tree), self._tree.frontier.root)
        last = database.execute("SELECT checkpoint FROM ledger ORDER BY position DESC").fetchone()
        if last is None or last[0] != self.head.note:
            self._take_over(last and last[0])

    def _take_over(self, last_note: str | None) -> None:
        if last_note:
            name, *state = last_note.split("\n")[:3]
            if state != self.head.note.split("\n")[1:3]:
                raise InputError("the coordinator's ledger does not match its last checkpoint")
            _, fleet, _, epoch = name.split("/")
            if fleet != self._signer.fleet or int(epoch) >= self._signer.epoch:
                raise InputError(
                    f"the ledger was last signed by another key, in epoch {epoch} of {fleet};"
                    f" this key is for epoch {self._signer.epoch} of {self._signer.fleet}"
                )
        self.append(Enrolment(self._signer.certificate))

    @contextmanager
    def transaction(self, *entries: Entry) -> Iterator[sqlite3.Connection]:
        """Append entries, and make other changes with them: all are committed, or none."""
        with self._lock:
            signed = self._sign(entries) if entries else []
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield self._database
                for line, checkpoint in signed:
                    row = checkpoint.size - 1, line, checkpoint.note
                    self._database.execute("INSERT INTO ledger VALUES (?, ?, ?)", row)
            for line, checkpoint in signed:
                self._tree.append(line)
                self.head = checkpoint

    def erase_deleted_rows(self) -> None:
        """A deleted row is zeroed in the file, but stays in the write-ahead log until this."""
        with self._lock:
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _sign(self, entries: tuple[Entry, ...]) -> list[tuple[bytes, Checkpoint]]:
        time = datetime.now(timezone.utc).isoformat(timespec="seconds")
        frontier, signed = Frontier(len(self._tree), self._tree.frontier.peaks), []
        for entry in entries:
            line = json.encode(replace(entry, time=time))
            frontier.append(line)
            signed.append((line, sign_checkpoint(self._signer, frontier.size, frontier.root)))
        return signed

    def append(self, *entries: Entry) -> None:
        """Stamp entries with the time, and commit them."""
        with self.transaction(*entries):
            pass

    def entries(self, kind: str, start: int) -> list[tuple[bytes, int]]:
        """Entries with this tag from position `start` on, as hashed, each with its position."""
        wanted, prefixes = kind_filter([kind])
        query = f"SELECT entry, position FROM ledger WHERE position >= ? AND {wanted} ORDER BY 2"
        with self._lock:
            return self._database.execute(query, (start, *prefixes)).fetchall()

    def settings(self) -> bytes:
        """The content that the last `settings` entry names."""
        with self._lock:
            return b"".join(it for (it,) in self._database.execute("SELECT * FROM fleet_settings"))

    def inclusion_proof(self, position: int, size: int) -> tuple[bytes, ...]:
        return self._tree.inclusion_proof(position, size)

    def proof_between(self, one_size: int, other_size: int) -> tuple[bytes, ...]:
        """A consistency proof for two sizes, in either order. Empty if one was never reached."""
        old, new = sorted((one_size, other_size))
        return self._tree.consistency_proof(old, new) if new <= self.head.size else ()


def stored_entries(database: sqlite3.Connection) -> Iterator[tuple[bytes, str]]:
    """Each entry in order, with the checkpoint that was signed after it."""
    return iter(database.execute("SELECT entry, checkpoint FROM ledger ORDER BY position"))


def kind_filter(kinds: Sequence[str]) -> tuple[str, list[bytes]]:
    """An SQL condition, with its arguments, for entries with these tags. No tags means all."""
    # An entry begins {"type":"TAG", and the index holds the tag's first four letters.
    wanted = f"substr(entry, 10, 4) IN ({','.join('?' * len(kinds))})" if kinds else "1"
    return wanted, [kind[:4].encode() for kind in kinds]
