"""A gateway's copy of the settings that its fleet's ledger names, fetched through heartbeats."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from edge_sdk.protocol.member_state import MemberState, StateStore
from edge_sdk.protocol.messages import (
    MAX_SETTINGS_BYTES,
    SETTINGS_PART_BYTES,
    EntryOffer,
    SettingsEntry,
    SettingsPart,
)
from edge_sdk.text import format_bytes
from edge_sdk.trust.merkle import Checkpoint
from edge_sdk.trust.refusal import require

_DAY_S = 86_400
_BYTES_A_DAY = 2 * MAX_SETTINGS_BYTES
_LEAST_BYTES = 50_000  # what a small version counts as, since each one recompiles the rules


class SettingsDownload:
    """The gateway asks for each part, so it sets the pace, and resumes after any outage.

    It never parses the settings. Any thread may read `content` and `waiting`.

    Args:
        store: Keeps the last complete settings.
        affords: Whether the link can spare this many bytes.
    """

    def __init__(
        self, state: MemberState, store: StateStore, affords: Callable[[int], bool]
    ) -> None:
        self._state, self._store, self._affords = state, store, affords
        self._received, self._obstacle, self._is_hopeless = b"", "", False
        self._allowance, self._allowance_at = float(_BYTES_A_DAY), 0.0
        self._unsaved = False
        try:
            held = store.load() or b""
        except OSError:
            held = b""  # it is fetched again, as a damaged file is
        self._held = sha256(held).hexdigest(), held

    @property
    def content(self) -> tuple[str, bytes] | None:
        """The hash and bytes in force: the ledger's latest, or until they arrive, the last."""
        stored, held = self._state.stored, self._held
        if not (stored.settings and stored.coordinator):
            return None
        is_current = held[0] in (stored.settings.sha256, stored.earlier_settings)
        return held if is_current and not self._state.trust.is_revoked(stored.coordinator) else None

    @property
    def waiting(self) -> str:
        """Why the ledger's latest settings are not being fetched, if they are not here."""
        return self._obstacle if self._missing else ""

    @property
    def _missing(self) -> SettingsEntry | None:
        entry = self._state.stored.settings if self._state.stored.settings_at else None
        return entry if entry and entry.sha256 != self._held[0] else None

    def accept(self, offer: EntryOffer, head: Checkpoint) -> None:
        in_force = self.content
        self._state.accept_settings(offer, head, in_force=in_force[0] if in_force else "")
        self._received, self._obstacle, self._is_hopeless = b"", "", False

    def next_offset(self, now: float) -> int | None:
        """Where the next part is to begin, or None if none is wanted now."""
        self._save()
        entry = self._missing
        if not entry or self._is_hopeless or self._state.stored.contradiction:
            return None
        earned = _BYTES_A_DAY * (now - self._allowance_at) / _DAY_S
        self._allowance, self._allowance_at = min(self._allowance + earned, _BYTES_A_DAY), now
        left = entry.size - len(self._received)
        if entry.size > MAX_SETTINGS_BYTES:
            self._obstacle = f"they are larger than {format_bytes(MAX_SETTINGS_BYTES)}"
        elif not self._affords(left):
            self._obstacle = f"the month's link budget cannot spare {format_bytes(left)}"
        elif not self._received and self._allowance < max(left, _LEAST_BYTES):
            self._obstacle = "they have changed too often today"
        else:
            self._obstacle = ""
        return None if self._obstacle else len(self._received)

    def add(self, received: SettingsPart, now: float) -> bool:
        """Take a part, and return whether another should be asked for."""
        entry, offset, part = self._missing, received.offset, received.content
        require(offset == self.next_offset(now), "settings that were not asked for", "stale")
        assert entry
        expected = min(SETTINGS_PART_BYTES, entry.size - offset)
        require(len(part) == expected, "a part of the settings with the wrong size", "malformed")
        if not offset:
            self._allowance -= max(entry.size, _LEAST_BYTES)
        self._received += part
        if len(self._received) < entry.size:
            return True
        content, self._received = self._received, b""
        if sha256(content).hexdigest() != entry.sha256:
            self._obstacle, self._is_hopeless = "they are not those that the ledger names", True
            return False
        self._held = entry.sha256, content
        self._unsaved = True
        self._save()
        return False

    def _save(self) -> None:
        """Store the settings, if that has yet to succeed. They apply meanwhile."""
        if self._unsaved:
            with suppress(OSError):  # a full disk is reported when the fleet state is saved
                self._store.save(self._held[1])
                self._unsaved = False
