"""Where the broker is, and how to log in to it."""

import ssl
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from edge_sdk.errors import InputError
from edge_sdk.service.key_files import BROKER_CA, BROKER_LOGIN, BrokerLoginFile, read
from edge_sdk.trust.identity import Identity, Keys

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    path: str = "/mqtt"  # for WebSockets

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def is_tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")


@dataclass(frozen=True)
class Broker:
    """How to reach a broker, or any node of a cluster. The protocol trusts no broker.

    Attributes:
        ca_file: Certificates to trust for TLS, in place of the system's.
        cert_file: This client's TLS certificate, with its key unless `key_file` has that.
    """

    addresses: tuple[Address, ...]
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None

    @classmethod
    def parse(cls, urls: str, **options: Any) -> "Broker":
        """Read `mqtt://[USER:PASSWORD@]HOST[:PORT]`, or `mqtts`, `ws` or `wss` likewise.

        Commas separate the nodes of a cluster. `options` set the other attributes.

        Raises:
            InputError: An address cannot be read, or TLS files are given where TLS is off.
        """
        addresses = []
        for url in urls.split(","):
            try:
                parts = urlsplit(url.strip())
                port = parts.port or _DEFAULT_PORTS[parts.scheme]
                if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
                    raise ValueError
            except (KeyError, ValueError):
                # A comma in a password would leave the start of it in `url`.
                shown = urls.rpartition("@")[2] if "@" in urls else url
                raise InputError(
                    f"{shown!r} is not a broker's address: write"
                    " mqtt://HOST:PORT, or mqtts://, ws:// or wss://, and percent-encode a password"
                ) from None
            addresses.append(Address(parts.scheme, parts.hostname, port, parts.path or "/mqtt"))
            for key, value in (("username", parts.username), ("password", parts.password)):
                if value and not options.get(key):
                    options[key] = unquote(value)
        broker = cls(tuple(addresses), **options)
        if (broker.ca_file or broker.cert_file) and not all(each.is_tls for each in addresses):
            raise InputError(f"{broker} has TLS files but no TLS: write mqtts:// or wss://")
        return broker

    def __str__(self) -> str:
        return ",".join(map(str, self.addresses))

    def tls(self) -> ssl.SSLContext | None:
        """Load the TLS files, or raise `InputError`. None if no address uses TLS."""
        if not any(address.is_tls for address in self.addresses):
            return None
        path = self.ca_file
        try:
            context = ssl.create_default_context(cafile=path)
            if path := self.cert_file:
                context.load_cert_chain(path, self.key_file)
        except OSError as error:
            raise InputError(f"{path}: cannot be used for TLS: {error.strerror}") from error
        return context


def broker_password(keys: Keys) -> str:
    """The password of a party, or of an invite, at a broker from `fedward fleet mosquitto`."""
    return sha256(b"fedward broker password\0" + keys.secret).hexdigest()


def broker_of(urls: str, keys: Path, identity: Identity, **tls_files: Path | None) -> Broker:
    """A daemon's configured broker. `tls_files` are `Broker`'s attributes of those names.

    If the key folder holds the CA from `fedward fleet mosquitto`, the CA and the login are added
    where none are configured. The password is never added where it would travel without TLS.

    Raises:
        InputError: The address or the TLS files cannot be used.
    """
    broker = Broker.parse(urls, **tls_files)
    if (keys / BROKER_CA).exists() and all(each.is_tls for each in broker.addresses):
        broker = replace(broker, ca_file=broker.ca_file or keys / BROKER_CA)
        if not broker.username:
            password = broker_password(identity.keys)
            if identity.certificate.invite:
                password = read(keys / BROKER_LOGIN, BrokerLoginFile).secret
            broker = replace(broker, username=identity.name, password=password)
    broker.tls()
    return broker
