"""Who IEEE assigned a MAC to, from the system's copy of its registry."""

import re
from collections.abc import Iterable
from pathlib import Path

from edge_sdk.devices.description import maker_prefix

# Debian's ieee-data, and the hwdata of Fedora and others.
REGISTRIES = (Path("/usr/share/ieee-data"), Path("/usr/share/hwdata"))

# A block of 24 bits; or, with the second line's range, a part of one.
_BLOCK = re.compile(
    r"^([0-9A-F-]{8}) +\(hex\).*\n([0-9A-F]{6})(?:-([0-9A-F]{6}))? +\(base 16\)[ \t]*(.*)", re.M
)
_FILES = ("oui.txt", "mam.txt", "oui36.txt", "iab.txt")  # the smaller blocks come later


def has_registry() -> bool:
    return any((folder / _FILES[0]).is_file() for folder in REGISTRIES)


def vendors_of(macs: Iterable[str]) -> dict[str, str]:
    """For those that are in the registry. It reads several megabytes, so ask for all at once."""
    wanted: dict[str, list[str]] = {}
    for mac in filter(maker_prefix, macs):
        wanted.setdefault(mac[:8].upper().replace(":", "-"), []).append(mac)
    vendors = {}
    paths = [folder / name for name in _FILES for folder in reversed(REGISTRIES)]
    for path in filter(Path.is_file, paths) if wanted else ():
        for block in _BLOCK.finditer(path.read_text("utf-8", "replace")):
            prefix, low, high, vendor = block.groups()
            for mac in wanted.get(prefix, ()):
                if not high or low <= mac[9:].upper().replace(":", "") <= high:
                    vendors[mac] = vendor.strip()
    return vendors
