"""The reasons for refusing a message, and the counter of refusals."""

import logging
from collections import Counter
from typing import Literal

from edge_sdk.errors import ProtocolError
from edge_sdk.text import one_line

log = logging.getLogger(__name__)


Reason = Literal[
    "oversized",  # larger than any honest party sends
    "version",  # of another protocol version
    "malformed",  # cannot be parsed or decrypted
    "stranger",  # the authority did not certify the sender for that role
    "revoked",
    "invite",  # it had expired, or another key has used it
    "signature",
    "misaddressed",  # meant for another party
    "stale",  # a repeat, or from an earlier epoch, round, stage or release
    "forbidden",  # well formed and signed, but against the rules
    "unsaved",  # it could not be stored, so it was not acted on
]


class RefusedError(ProtocolError):
    """A message was refused and changed nothing. It is counted under `reason`."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason: Reason = reason


class Refusals(Counter[Reason]):
    """Counts by reason. Only the first of each is a warning, so a flood cannot fill a log."""

    def __init__(self, party: str) -> None:
        super().__init__()
        self._party = party

    def add(self, error: RefusedError) -> None:
        routine = self[error.reason] or error.reason == "stale"
        self[error.reason] += 1
        level = logging.DEBUG if routine else logging.WARNING
        log.log(level, "%s refused a message: %s", self._party, one_line(str(error)))


def require(condition: object, detail: str, reason: Reason = "forbidden") -> None:
    """Raise `RefusedError` with this detail and reason unless `condition` holds."""
    if not condition:
        raise RefusedError(reason, detail)
