"""The state folder: one gateway at a time, and erasing it."""

import os
from contextlib import suppress
from pathlib import Path

from edge_sdk.gateway.settings import GatewaySettings
from edge_sdk.service.key_files import BROKER_CA, PRIVATE_KEY, REVOCATIONS, SHARING

DATABASE = "gateway.db"
RELEASE, LAST_GOOD, OWN = "release.fwb", "last-good.fwb", "own.fwb"
OWN_KEY, FLEET_STATE = "own.key", "fleet.json"
PERSONAL = "personal-*.fwb"
"""Named by the digest of the release that it stands in for."""
PRIVACY_MARK, SITE_PRIVACY_MARK = "privacy.begun", "site-privacy.begun"
"""If one is there and the database holds no privacy spending, that has been lost."""

# By name, since a careless `state` may be a folder that holds other things too.
_STATE = [f"{DATABASE}*", RELEASE, LAST_GOOD, OWN, PERSONAL, OWN_KEY, FLEET_STATE, "eve.json*"]
_STATE += [PRIVACY_MARK, SITE_PRIVACY_MARK]
_KEYS = [PRIVATE_KEY, REVOCATIONS, BROKER_CA, SHARING, "*.certificate", "*.request"]


def gateway_files(settings: GatewaySettings) -> list[Path]:
    """Every file that the gateway has made, and its keys. Drafts left by a crash count."""
    places = [(settings.state, _STATE)]
    if settings.fleet:
        places.append((settings.fleet.keys, _KEYS))
    paths = {
        path
        for folder, names in places
        for name in names
        for pattern in (name, f".{name}.*")
        for path in folder.glob(pattern)
    }
    for sink in settings.sinks:
        if sink.file:
            paths |= {sink.file, sink.file.with_name(sink.file.name + ".1")}
    return sorted(path for path in paths if path.is_file() and not path.is_symlink())


def erase(path: Path) -> None:
    """Overwrite, then delete. Flash may still hold old blocks, out of any program's reach."""
    with suppress(OSError), path.open("r+b") as file:
        for _ in range(0, path.stat().st_size, 4096):
            file.write(bytes(4096))
        file.flush()
        os.fsync(file.fileno())
    path.unlink()
