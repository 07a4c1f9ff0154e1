"""The reasons for refusing a message."""

from typing import Literal

from edge_sdk.errors import ProtocolError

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


def require(condition: object, detail: str, reason: Reason = "forbidden") -> None:
    """Raise `RefusedError` with this detail and reason unless `condition` holds."""
    if not condition:
        raise RefusedError(reason, detail)
