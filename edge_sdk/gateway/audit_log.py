"""The audit record: every event, in a signed Merkle log. It is also the sinks' spool."""

import time
from pathlib import Path

from msgspec import DecodeError, Struct, json

from edge_sdk.errors import InputError, ProtocolError
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.gateway.state_folder import OWN_KEY
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.service.health import Health
from edge_sdk.service.key_files import PrivateKeyFile, read, write
from edge_sdk.sinks.formats import Event
from edge_sdk.trust.identity import Authority, Certificate, Identity, Keys
from edge_sdk.trust.merkle import Frontier, open_checkpoint, sign_checkpoint, verifier_key

_PAGE = 64
_EVENTS = json.Decoder(Event)


class _SignedHead(Struct, frozen=True):
    size: int
    peaks: list[bytes]
    note: str
    keeper: Certificate


class AuditResult(Struct, frozen=True, tag="audit"):
    """Entries `first` to `size` - 1 lead to the signed `checkpoint`. Earlier ones have gone."""

    first: int
    size: int
    checkpoint: str
    key: str


def own_identity(folder: Path, health: Health) -> Identity:
    """The key that signs what the gateway learns, and outside a fleet its record too."""
    path, keys = folder / OWN_KEY, Keys()
    try:
        keys = Keys(read(path, PrivateKeyFile).secret)
    except InputError as error:
        if path.exists():
            health.raise_alarm("damaged state", f"{error}; a new key takes its place", of=OWN_KEY)
        try:
            write(path, PrivateKeyFile(secret=keys.secret))
        except OSError as refusal:
            health.count_loss("disk", f"{path} cannot be written: {refusal.strerror}")
    itself = Authority("local", keys)
    return Identity(keys, itself.certify(keys.request("gateway")), itself.public_key)


class AuditLog:
    """Any thread may call it. Each entry is stored with the hashes of the log before it, so
    that the oldest can be dropped and the rest still checked."""

    def __init__(self, store: GatewayDatabase, keeper: Identity, name: str, health: Health) -> None:
        self._store, self._keeper, self._name = store, keeper, name
        self._frontier = Frontier()
        try:
            if head := self._head():
                self._frontier = Frontier(head.size, head.peaks)
        except DecodeError:
            health.raise_alarm("damaged state", "the audit record was damaged: a new one begins")
            for key, *_ in store.rows("record"):
                store.put("record", key)
        self._vouched = self.size

    @property
    def size(self) -> int:
        return self._frontier.size

    def append(self, *subjects: Incident | Notice) -> None:
        now, frontier = time.time(), self._frontier
        with self._store.together:
            for subject in subjects:
                entry = json.encode(Event(now, self._name, subject))
                self._store.put("record", frontier.size, now, entry, b"".join(frontier.peaks))
                frontier.append(entry)
            note = sign_checkpoint(self._keeper, frontier.size, frontier.root).note
            head = _SignedHead(frontier.size, frontier.peaks, note, self._keeper.certificate)
            self._store.put("state", "record", json.encode(head))

    def since(self, start: int) -> tuple[list[Event], int, int]:
        """The next few events, how many before or among them are gone, and where to go on."""
        size = self.size
        rows = self._store.rows("record", start=start, most=_PAGE)
        events = []
        for _, _, entry, _ in rows:
            try:
                events.append(_EVENTS.decode(entry))
            except (DecodeError, UnicodeDecodeError):
                continue  # counted as gone
        end = rows[-1][0] + 1 if rows else size
        return events, end - start - len(events), end

    def checkpoint(self) -> Notice | None:
        """A notice that vouches for the record, if that has grown since the last.

        What it covers is saved first: a checkpoint of entries that a crash could undo would
        later look like tampering.
        """
        if self.size == self._vouched or not (head := self._head()) or not self._store.commit():
            return None
        self._vouched = head.size + 1  # the notice itself is no news
        return Notice("checkpoint", head.note, "info")

    def verify(self) -> AuditResult:
        """Raises `InputError`, which names the first entry that is not as it was signed."""
        head = self._head()
        if head is None:
            return AuditResult(0, 0, "", verifier_key(self._keeper.certificate))
        try:
            signed = open_checkpoint(head.note, self._keeper.certificate)
        except ProtocolError as error:
            raise InputError(f"the audit record is not sound: {error}") from None
        first, log = head.size, None
        while rows := self._store.rows("record", start=log.size if log else 0, most=_PAGE):
            for index, _, entry, before in rows:
                if index >= head.size:
                    break
                peaks = [before[at : at + 32] for at in range(0, len(before), 32)]
                if log is None:
                    first, log = index, Frontier(index, peaks)
                if index != log.size:
                    raise InputError(f"the audit record lacks entry {log.size}")
                if peaks != log.peaks or len(peaks) != index.bit_count():
                    raise InputError(f"the audit record was altered at entry {max(index - 1, 0)}")
                log.append(entry)
            else:
                continue
            break
        if log and (log.size, log.root) != (signed.size, signed.root):
            raise InputError(f"the audit record was altered or cut at entry {log.size - 1}")
        return AuditResult(first, head.size, head.note, verifier_key(head.keeper))

    def _head(self) -> _SignedHead | None:
        stored = self._store.value("record")
        return json.decode(stored, type=_SignedHead) if stored else None
