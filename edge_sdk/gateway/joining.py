"""Turns an invite into a gateway's key folder and settings. It needs no network."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from edge_sdk.errors import InputError, describe_error
from edge_sdk.gateway.state_folder import erase
from edge_sdk.mqtt.broker import Broker, broker_password
from edge_sdk.service import key_files
from edge_sdk.service.gateway_settings import GatewaySettings, load_settings
from edge_sdk.service.key_files import CertificateFile, InviteFile, Sharing
from edge_sdk.storage import read_text, write_atomically
from edge_sdk.trust.identity import Keys

log = logging.getLogger(__name__)

_KEYS, _OTHER_CA = "keys", "ca.crt"


def read_invite(path: Path) -> InviteFile:
    """Raises `InputError` for an invite that is damaged or has expired."""
    content = key_files.read(path, InviteFile)
    invite, key = content.invite, Keys(content.secret).sign_key
    if key != invite.sign_key or not invite.is_from(content.authority):
        raise InputError(f"{path}: is damaged: its signature does not match")
    if time.time() > invite.expires:
        raise InputError(
            f"{path}: expired at {invite.expiry}, by this device's clock: if that is right, ask"
            f" for `fedward fleet invite {invite.name} --replace`"
        )
    Broker.parse(content.broker)
    return content


def join_fleet(
    invite_path: Path,
    content: InviteFile,
    folder: Path,
    share: Sharing | None,
    inputs: Sequence[tuple[str, str]],
    device_types: bool | None,
) -> tuple[Path, GatewaySettings]:
    """Write the keys and gateway.toml, and erase the invite last, so a failure can be retried.

    An existing gateway.toml keeps its text. It gains the `inputs`, which are pairs of a key and
    a value, and a `[fleet]` section if it has none.
    """
    path = folder / "gateway.toml"
    before = load_settings(path) if path.exists() else None
    if before and before.fleet and before.fleet.broker != content.broker:
        log.warning("%s keeps its own `broker`, which differs from the invite's", path)
    keys = before.fleet.keys if before and before.fleet else folder / _KEYS
    folder.mkdir(parents=True, exist_ok=True)
    _write_keys(content, keys)
    key_files.save_sharing(keys, share, device_types)

    text = read_text(path) if before else _first_lines(content.invite.name, folder)
    known = set(map(str, before.input if before else ()))
    for key, value in dict.fromkeys(inputs):
        if value not in known:
            text += f"\n[[input]]\n{_setting(key, value)}"
    if not (before and before.fleet):
        text += f"\n[fleet]\n{_setting('broker', content.broker)}{_setting('keys', _KEYS)}"
        if content.broker_ca and not content.has_login:
            text += _setting("ca_file", f"{_KEYS}/{_OTHER_CA}")
    has_password = Broker.parse(content.broker).password
    mode = path.stat().st_mode & 0o777 if before else 0o644
    write_atomically(path, text.encode(), mode=0o600 if has_password else mode)
    settings = load_settings(path)
    try:
        erase(invite_path)
    except OSError as error:
        log.warning("delete the invite yourself, as it is a secret: %s", describe_error(error))
    return path, settings


def _write_keys(content: InviteFile, folder: Path) -> None:
    """Keys made for this invite are kept, and those of an earlier one for the name are replaced."""
    invite, keys = content.invite, Keys()
    path = folder / f"{invite.name}.certificate"
    found = {*folder.glob("[!.]*.certificate"), *folder.glob("[!.]*.request")}
    if others := found - {path, path.with_suffix(".request")}:
        raise InputError(f"{folder}: holds the keys of {min(others).stem}: choose another folder")
    if path.exists():
        held = key_files.read(path, CertificateFile)
        if held.authority != content.authority or held.certificate.epoch > invite.epoch:
            raise InputError(
                f"{folder}: holds keys from another fleet or a later invite: choose another"
                " folder, or erase them with `fedward gateway reset`"
            )
        if held.certificate.invite == invite and (folder / key_files.PRIVATE_KEY).exists():
            keys = key_files.load_keys(folder)
    invite_keys = Keys(content.secret)
    key_files.save_keys(folder, keys)
    if content.broker_ca:
        name = key_files.BROKER_CA if content.has_login else _OTHER_CA
        write_atomically(folder / name, content.broker_ca.encode(), mode=0o644)
    login = key_files.BrokerLoginFile(broker_password(invite_keys))
    key_files.write(folder / key_files.BROKER_LOGIN, login)
    certificate = invite.certify(invite_keys, keys)
    key_files.write(path, CertificateFile(content.authority, certificate, content.revocations))


def _first_lines(name: str, folder: Path) -> str:
    # The systemd unit supplies the state folder, and cannot write under /etc.
    in_etc = folder.resolve().is_relative_to("/etc")
    return _setting("name", name) + ("" if in_etc else _setting("state", "state"))


def _setting(key: str, value: str) -> str:
    """A line of TOML, whose basic strings take JSON's escapes."""
    return f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
