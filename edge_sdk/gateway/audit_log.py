"""The audit log: every event, in a signed Merkle log that is also the sinks' spool."""

import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from msgspec import DecodeError, Struct, json

from edge_sdk.errors import InputError, ProtocolError
from edge_sdk.gateway.database import MAX_UNSAVED, GatewayDatabase
from edge_sdk.gateway.schema import decoded
from edge_sdk.gateway.state_folder import OWN_KEY
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import PrivateKeyFile, read, write
from edge_sdk.service.workers import Worker
from edge_sdk.sinks.formats import Event
from edge_sdk.text import counted, format_utc
from edge_sdk.trust.identity import Authority, Certificate, Identity, Keys
from edge_sdk.trust.merkle import Frontier, open_checkpoint, sign_checkpoint, verifier_key

PAGE = 64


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
        self.database, self._signer, self._name = database, signer, name
        self.health, self._frontier = health, Frontier()
        self._left_out, self._gap_began = 0, 0.0
        try:
            if head := self._head():
                self._frontier = Frontier(head.size, head.peaks)
        except (DecodeError, UnicodeDecodeError):
            message = "the audit log's signed head was damaged: it is rebuilt from the last entry"
            health.raise_alarm("damaged state", message, of="record")
        if not self.size:
            for index, _, entry, before in deque(database.scan("record"), maxlen=1):
                peaks = _hashes(before)
                if len(peaks) != index.bit_count():
                    peaks = [bytes(32)] * index.bit_count()  # which `verify` then reports
                self._frontier = Frontier(index, peaks)
                self._frontier.append(entry)
        self._checkpointed = self.size

    @property
    def size(self) -> int:
        return self._frontier.size

    def append(self, about: Incident | Notice) -> Event | None:
        """Returns the event if it is left out, because too many others wait for the disk.

        The log itself never has a hole: `record_gap` adds an entry that counts such events.
        """
        event, frontier = Event(time.time(), self._name, about), self._frontier
        with self.database.atomic:
            if self.database.unsaved_events >= MAX_UNSAVED:
                self._gap_began = self._gap_began if self._left_out else event.time
                self._left_out += 1
                return event
            entry = json.encode(event)
            self.database.put("record", frontier.size, event.time, entry, b"".join(frontier.peaks))
            frontier.append(entry)
            note = sign_checkpoint(self._signer, frontier.size, frontier.root).note
            head = _SignedHead(frontier.size, frontier.peaks, note, self._signer.certificate)
            self.database.put("state", "record", json.encode(head))
        return None

    def record_gap(self) -> None:
        """Once the log has room again, say how many events were left out of it."""
        with self.database.atomic:
            if self._left_out and self.database.unsaved_events < MAX_UNSAVED:
                count, self._left_out = self._left_out, 0
                message = (
                    f"the audit log lacks {counted(count, 'event')} from"
                    f" {format_utc(self._gap_began)}Z until now, which could not be saved"
                )
                self.health.report_loss("gap", message, count)

    def stored_incidents(self, start: int, end: int) -> Iterator[Event]:
        """For entries that were pruned: the incidents last reported in them that are still kept."""
        for _, filed, encoded, _ in self.database.incidents_logged(start, end):
            if incident := decoded(encoded, Incident):
                yield Event(filed, self._name, incident, is_first=True)

    def since(self, start: int, most: int = PAGE) -> tuple[list[Event], int, int]:
        """The next few events, how many are missing, and the next index.

        A page holds either events or a run of missing entries, and never both.
        """
        size = self.size
        events: list[Event] = []
        for index, _, entry, _ in self.database.rows("record", start=start, most=most):
            if index != start + len(events):
                size = index
                break
            if not (event := decoded(entry, Event)):
                size = index + 1
                break
            events.append(event)
        return (events, 0, start + len(events)) if events else ([], size - start, size)

    def checkpoint(self) -> list[Notice]:
        """A notice with the signed head of the log, if the log has grown since the last one.

        What it covers is saved first: a checkpoint of entries that a crash could undo would
        later look like tampering.
        """
        if (
            self.size == self._checkpointed
            or not (head := self._head())
            or not self.database.commit()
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
        for index, _, entry, before in self.database.scan("record"):
            if index >= head.size:
                break
            if log and index != log.size and not self.database.get("record", log.size - 1):
                log = None  # the start of the log was pruned during this check
            peaks = _hashes(before)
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
        stored = self.database.value("record", b"")
        return json.decode(stored, type=_SignedHead) if stored else None


def _hashes(joined: bytes) -> list[bytes]:
    return [joined[at : at + 32] for at in range(0, len(joined), 32)]


class AuditReader(Worker):
    """A thread that follows the audit log. Its position is stored under `key`, across restarts."""

    def __init__(self, thread: str, name: str, key: str, log: AuditLog) -> None:
        super().__init__(thread, self._catch_up, log.health)
        self.name, self._key, self._audit_log, self._database = name, key, log, log.database
        self._move_to(min(int(log.database.value(key, log.size)), log.size))

    @property
    def behind(self) -> int:
        return self._audit_log.size - self._next

    def offer(self, event: Event) -> None:
        """Take an event that the log had no room for."""
        self._count_missed(isinstance(event.about, Incident))

    def _catch_up(self) -> float | None:
        raise NotImplementedError

    def _move_to(self, index: int) -> None:
        self._next = index
        self._database.put("state", self._key, index)

    def _count_missed(self, count: int) -> None:
        if count:
            message = f"{self.name} missed events that the audit log could not keep"
            self._health.count_loss("spool full", message, count)
