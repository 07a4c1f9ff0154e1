"""Counts and logs the messages that a party has refused."""

import logging
from collections import Counter

from edge_sdk.text import one_line
from edge_sdk.trust.refusal import Reason, RefusedError

log = logging.getLogger(__name__)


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
