"""Which detector a fleet trains, and so which inputs it needs."""

from typing import Literal

from msgspec import Struct


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    name: Literal["compact"] = "compact"
