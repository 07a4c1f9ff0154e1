"""Writes a mosquitto configuration with TLS, and ACLs that limit each member to its topics."""

import logging
import os
import re
import subprocess
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path

from msgspec.structs import replace

from coordinator.pki.enrolment import CertificateAuthority
from edge_sdk.errors import InputError
from edge_sdk.mqtt.broker import Address
from edge_sdk.mqtt.connection import MAX_PACKET_BYTES, down_topic, up_topic
from edge_sdk.service import key_files
from edge_sdk.service.key_files import BROKER_CA
from edge_sdk.storage import read_text, write_atomically
from edge_sdk.trust.identity import COORDINATOR

log = logging.getLogger(__name__)

_TEN_YEARS = "3653"
_OPTIONS = "broker.json"


class BrokerOptions(key_files.KeyFile, frozen=True, tag="fedward broker options"):
    """Stored in the authority's folder. A `websocket_port` of 0 means no such listener."""

    out: str = "broker"
    hosts: tuple[str, ...] = ()
    listen: str = "127.0.0.1"
    port: int = 8883
    websocket_port: int = 0

    @property
    def url(self) -> str:
        return str(Address("mqtts", self.hosts[0], self.port))


def stored_options(ca: CertificateAuthority, out: Path | None = None) -> BrokerOptions:
    """The options last used, with no `hosts` if none are stored."""
    if (ca.folder / _OPTIONS).exists():
        return key_files.read(ca.folder / _OPTIONS, BrokerOptions)
    # Version 0.1.0 stored no options, but its listeners are in the configuration that it wrote.
    options = BrokerOptions()
    if (path := (out or Path(options.out)) / "mosquitto.conf").exists():
        listeners = r"^listener (\d+) (\S+)\nprotocol (\w+)"
        for port, listen, protocol in re.findall(listeners, read_text(path), re.M):
            key = "port" if protocol == "mqtt" else "websocket_port"
            options = replace(options, listen=listen, **{key: int(port)})
    return options


def configure(ca: CertificateAuthority, options: BrokerOptions) -> Path:
    """Write mosquitto.conf and the files that it names, store the options, and return its path.

    The TLS authority stays in the fleet authority's folder and is made only once, so running
    this again changes nothing on the gateways.
    """
    if not options.hosts:
        raise InputError(
            "give the HOST names or addresses under which the fleet reaches the broker"
        )
    if not _is_address(options.listen):
        raise InputError(f"cannot listen on {options.listen!r}: give an IP address")
    folder = Path(options.out).resolve()
    if not str(folder).isprintable():
        raise InputError(f"{folder!r}: mosquitto cannot name a folder with such characters")
    folder.mkdir(parents=True, exist_ok=True)
    if options.hosts != stored_options(ca).hosts or not (folder / "server.crt").exists():
        _certify_server(ca, folder, options.hosts)
    fleet = ca.authority.fleet
    lines = [
        "allow_anonymous false",
        f"password_file {folder / 'passwords'}",
        f"acl_file {folder / 'acl'}",
        "set_tcp_nodelay true",
        f"max_packet_size {MAX_PACKET_BYTES}",
        "# Every gateway of a round answers the coordinator at once.",
        "max_inflight_messages 200",
        "max_queued_messages 100000",
        "max_queued_bytes 200000000",
    ]
    for protocol, number in (("mqtt", options.port), ("websockets", options.websocket_port)):
        if number:
            lines += [
                "",
                f"listener {number} {options.listen}",
                f"protocol {protocol}",
                f"certfile {folder / 'server.crt'}",
                f"keyfile {folder / 'server.key'}",
                "# So that no gateway can take over another's connection.",
                "use_username_as_clientid true",
            ]
    acl = [
        f"user {COORDINATOR}",
        f"topic read {up_topic(fleet, '+')}",
        f"topic write {down_topic(fleet, '+')}",
        f"topic write {down_topic(fleet)}",
        "",
        f"pattern write {up_topic(fleet, '%u')}",
        f"pattern read {down_topic(fleet, '%u')}",
        f"pattern read {down_topic(fleet)}",
    ]
    for name, content in (("acl", acl), ("mosquitto.conf", lines)):
        write_atomically(folder / name, "\n".join([*content, ""]).encode(), mode=0o644)
    write_logins(ca, folder)
    key_files.write(ca.folder / _OPTIONS, replace(options, out=str(folder)))
    return folder / "mosquitto.conf"


def write_logins(ca: CertificateAuthority, folder: Path) -> Path:
    """Write the password file for the owner and group of server.key, which mosquitto can read."""
    path, key = folder / "passwords", (folder / "server.key").stat()
    logins = "".join(f"{name}:{login}\n" for name, login in ca.logins().items())
    write_atomically(path, logins.encode(), mode=0o600 | key.st_mode & 0o040)
    try:
        os.chown(path, key.st_uid, key.st_gid)
    except PermissionError:
        log.warning("%s: give it the owner of server.key, or mosquitto cannot read it", path)
    return path


def _certify_server(ca: CertificateAuthority, folder: Path, hosts: Sequence[str]) -> None:
    for host in hosts:
        if not (_is_address(host) or re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", host)):
            raise InputError(f"{host!r} is neither a host name nor an IP address")
    ca_key, ca_file = (ca.folder / "broker-ca.key").resolve(), (ca.folder / BROKER_CA).resolve()
    if not ca_file.exists():
        extensions = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]
        _issue(f"{ca.authority.fleet} broker CA", ca_key, ca_file, extensions)
    names = ",".join(f"{'IP' if _is_address(host) else 'DNS'}:{host}" for host in hosts)
    extensions = [
        "basicConstraints=critical,CA:FALSE",
        "extendedKeyUsage=serverAuth",
        f"subjectAltName={names}",
    ]
    signer = "-CA", str(ca_file), "-CAkey", str(ca_key)
    _issue("broker", folder / "server.key", folder / "server.crt", extensions, *signer)
    write_atomically(folder / BROKER_CA, ca_file.read_bytes(), mode=0o644)


def _issue(name: str, key: Path, certificate: Path, extensions: list[str], *signer: str) -> None:
    command = [
        *("openssl", "req", "-x509", "-nodes", "-days", _TEN_YEARS, "-subj", f"/CN={name}"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-keyout", str(key), "-out", str(certificate), *signer),
        *(word for extension in extensions for word in ("-addext", extension)),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise InputError("this command needs the openssl program, version 3 or later") from error
    except subprocess.CalledProcessError as error:
        cause = " ".join(error.stderr.split())[:200]
        raise InputError(f"openssl, which must be version 3 or later, failed: {cause}") from error


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return "%" not in host
