"""Why a message was dropped."""

from typing import Literal

from edge_sdk.errors import ProtocolError

Reason = Literal[
    "oversized",  # larger than any honest party sends
    "version",  # of another protocol version
    "malformed",  # cannot be parsed or decrypted
    "stranger",  # from nobody whom the authority certified for that role
    "revoked",
    "signature",
    "misaddressed",  # meant for another party
    "stale",  # a repeat, or from an earlier epoch, round, stage or release
    "forbidden",  # well formed and signed, but against the rules
]


class RefusedError(ProtocolError):
    """A message that changes nothing. `reason` is the counter that it goes under."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason: Reason = reason


def demand(condition: object, otherwise: str, reason: Reason = "forbidden") -> None:
    """Refuse the message in hand unless `condition` holds."""
    if not condition:
        raise RefusedError(reason, otherwise)
