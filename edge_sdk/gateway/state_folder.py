"""The names of the files in a gateway's state folder, and how to erase them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from edge_sdk.service.key_files import BROKER_CA, BROKER_LOGIN, PRIVATE_KEY, REVOCATIONS, SHARING

if TYPE_CHECKING:  # the training process needs only the names, and has little memory
    from edge_sdk.service.gateway_settings import GatewaySettings

DATABASE = "gateway.db"
RELEASE, LAST_GOOD, OWN = "release.fwb", "last-good.fwb", "own.fwb"
OWN_KEY, FLEET_STATE = "own.key", "fleet.json"
FLEET_SETTINGS = "fleet-settings.bin"
PERSONAL = "personal-*.fwb"
"""Named by the digest of the release that it replaces."""
PRIVACY_MARK, SITE_PRIVACY_MARK = "privacy.begun", "site-privacy.begun"
"""If a mark exists and the database holds no privacy spending, the spending has been lost."""

# By name, since `state` may be set to a folder that holds other files too.
_STATE = [f"{DATABASE}*", RELEASE, LAST_GOOD, OWN, PERSONAL, OWN_KEY, FLEET_STATE, "eve.json*"]
_STATE += [FLEET_SETTINGS, PRIVACY_MARK, SITE_PRIVACY_MARK]
_KEYS = [PRIVATE_KEY, REVOCATIONS, BROKER_CA, BROKER_LOGIN, SHARING, "*.certificate", "*.request"]


def gateway_files(settings: "GatewaySettings") -> list[Path]:
    """Every file that the gateway has made, and its keys. Temporary files are included."""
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
