"""Writes invite files, each with the broker's address and CA."""

import time
from collections.abc import Iterable
from math import isfinite
from pathlib import Path

from coordinator.pki.enrolment import CertificateAuthority
from coordinator.pki.mosquitto import stored_options
from edge_sdk.errors import InputError
from edge_sdk.mqtt.broker import Broker
from edge_sdk.service import key_files
from edge_sdk.storage import read_text
from edge_sdk.trust.identity import Invite


def write_invites(
    ca: CertificateAuthority,
    names: Iterable[str],
    out: Path,
    *,
    url: str | None,
    ca_file: Path | None,
    days: float,
    replace: bool,
) -> dict[Path, Invite]:
    """Write NAME.invite in `out` for all the names or none.

    Without `url` or `ca_file`, those of `fedward fleet mosquitto` are used.
    """
    if not isfinite(days):
        raise InputError(f"an invite cannot last {days} days")
    options, own_ca = stored_options(ca), ca.folder / key_files.BROKER_CA
    if not (url := url or (options.url if options.hosts else None)):
        raise InputError("give the address at which gateways reach the broker, as --broker URL")
    broker = Broker.parse(url, ca_file=ca_file)
    broker.tls()
    for each in broker.addresses:
        is_own = each.host in map(str.lower, options.hosts)
        if is_own and not each.is_tls and each.port in (options.port, options.websocket_port):
            raise InputError(f"{each}: the fleet's broker uses TLS there: write {each.scheme}s://")
    has_login = not ca_file and own_ca.exists() and all(it.is_tls for it in broker.addresses)
    if has_login:
        ca_file, certified = own_ca, [host.lower() for host in options.hosts]
        if certified and (
            others := [it.host for it in broker.addresses if it.host not in certified]
        ):
            raise InputError(
                f"the broker's certificate is for {', '.join(certified)}, not for {others[0]}: add"
                " it with `fedward fleet mosquitto`, or give another broker's CA as --ca"
            )
    pem = read_text(ca_file) if ca_file else ""
    if "PRIVATE KEY-----" in pem:
        raise InputError(f"{ca_file}: holds a private key: give a file of certificates alone")
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    authority, written = ca.authority, {}
    for invite, keys in ca.invite(names, round(time.time() + days * 86_400), replace=replace):
        path = out / f"{invite.name}.invite"
        content = key_files.InviteFile(
            authority.public_key, invite, authority.revocations, keys.secret, url, pem, has_login
        )
        key_files.write(path, content)
        written[path] = invite
    return written
