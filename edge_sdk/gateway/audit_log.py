"""The audit log: every event, in a signed Merkle log that is also the sinks' spool."""

import time
from pathlib import Path

from msgspec import DecodeError, Struct, json

from edge_sdk.errors import InputError, ProtocolError
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.state_folder import OWN_KEY
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import PrivateKeyFile, read, write
from edge_sdk.service.workers import Worker
from edge_sdk.sinks.formats import Event
from edge_sdk.trust.identity import Authority, Certificate, Identity, Keys
from edge_sdk.trust.merkle import Frontier, open_checkpoint, sign_checkpoint, verifier_key

_PAGE = 64
_EVENTS = json.Decoder(Event)


class _SignedHead(Struct, frozen=True):
    size: int
    peaks: list[bytes]
    note: str
    keeper: Certificate  # the signer; field names are part of the stored format


class AuditResult(Struct, frozen=True, tag="audit"):
    """Entries `first` to `size` - 1 lead to the signed `checkpoint`. Earlier ones were pruned."""

    first: int
    size: int
    checkpoint: str
    key: str


def own_identity(folder: Path, health: Health) -> Identity:
    """The key that signs what the gateway learns, and outside a fleet its audit log too."""
    path, keys = folder / OWN_KEY, Keys()
    try:
        keys = Keys(read(path, PrivateKeyFile).secret)
    except InputError as error:
        if path.exists():
            health.raise_alarm("damaged state", f"{error}; a new key takes its place", of=OWN_KEY)
        try:
            write(path, PrivateKeyFile(secret=keys.secret))
        except OSError as failure:
            health.count_loss("disk", f"{path} cannot be written: {failure.strerror}")
    authority = Authority("local", keys)
    return Identity(keys, authority.certify(keys.request("gateway")), authority.public_key)


class AuditLog:
    """Any thread may call it. Each entry is stored with the hashes of the log before it, so
    that the oldest can be dropped and the rest still checked."""

    def __init__(
        self, database: GatewayDatabase, signer: Identity, name: str, health: Health
    ) -> None:
        self._database, self._signer, self._name = database, signer, name
        self._frontier = Frontier()
        try:
            if head := self._head():
                self._frontier = Frontier(head.size, head.peaks)
        except DecodeError:
            health.raise_alarm("damaged state", "the audit log was damaged: a new one begins")
            for key, *_ in database.rows("record"):
                database.put("record", key)
        self._checkpointed = self.size

    @property
    def size(self) -> int:
        return self._frontier.size

    def append(self, *events: Incident | Notice) -> None:
        now, frontier = time.time(), self._frontier
        with self._database.atomic:
            for event in events:
                entry = json.encode(Event(now, self._name, event))
                self._database.put("record", frontier.size, now, entry, b"".join(frontier.peaks))
                frontier.append(entry)
            note = sign_checkpoint(self._signer, frontier.size, frontier.root).note
            head = _SignedHead(frontier.size, frontier.peaks, note, self._signer.certificate)
            self._database.put("state", "record", json.encode(head))

    def since(self, start: int) -> tuple[list[Event], int, int]:
        """The next few events, how many before or among them are missing, and the next index."""
        size = self.size
        rows = self._database.rows("record", start=start, most=_PAGE)
        events = []
        for _, _, entry, _ in rows:
            try:
                events.append(_EVENTS.decode(entry))
            except (DecodeError, UnicodeDecodeError):
                continue  # counted as missing
        end = rows[-1][0] + 1 if rows else size
        return events, end - start - len(events), end

    def checkpoint(self) -> list[Notice]:
        """A notice with the signed head of the log, if the log has grown since the last one.

        What it covers is saved first: a checkpoint of entries that a crash could undo would
        later look like tampering.
        """
        if (
            self.size == self._checkpointed
            or not (head := self._head())
            or not self._database.commit()
        ):
            return []
        self._checkpointed = head.size + 1  # the notice itself does not count as growth
        return [Notice("checkpoint", head.note, "info")]

    def verify(self) -> AuditResult:
        """Raises `InputError`, which names the first entry that is not as it was signed."""
        head = self._head()
        if head is None:
            return AuditResult(0, 0, "", verifier_key(self._signer.certificate))
        try:
            signed = open_checkpoint(head.note, self._signer.certificate)
        except ProtocolError as error:
            raise InputError(f"the audit log fails its check: {error}") from None
        first, log = head.size, None
        for index, _, entry, before in self._database.scan("record"):
            if index >= head.size:
                break
            peaks = [before[at : at + 32] for at in range(0, len(before), 32)]
            if log is None:
                first, log = index, Frontier(index, peaks)
            if index != log.size:
                raise InputError(f"the audit log lacks entry {log.size}")
            if peaks != log.peaks or len(peaks) != index.bit_count():
                raise InputError(f"the audit log was altered at entry {max(index - 1, 0)}")
            log.append(entry)
        if log and (log.size, log.root) != (signed.size, signed.root):
            raise InputError(f"the audit log was altered or cut at entry {log.size - 1}")
        return AuditResult(first, head.size, head.note, verifier_key(head.keeper))

    def _head(self) -> _SignedHead | None:
        stored = self._database.value("record")
        return json.decode(stored, type=_SignedHead) if stored else None


class AuditReader(Worker):
    """A thread that follows the audit log. Its position is stored under `key`, across restarts."""

    def __init__(
        self,
        thread: str,
        name: str,
        key: str,
        log: AuditLog,
        database: GatewayDatabase,
        health: Health,
    ) -> None:
        super().__init__(thread, self._catch_up, health)
        self.name, self._key, self._audit_log, self._database = name, key, log, database
        self._move_to(min(database.value(key, log.size), log.size))

    @property
    def behind(self) -> int:
        return self._audit_log.size - self._next

    def _catch_up(self) -> float | None:
        raise NotImplementedError

    def _move_to(self, index: int) -> None:
        self._next = index
        self._database.put("state", self._key, index)

    def _count_missed(self, count: int) -> None:
        if count:
            message = f"{self.name} missed events while it was down"
            self._health.count_loss("spool full", message, count)
