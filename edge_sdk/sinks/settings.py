"""A sink, as a daemon's TOML file gives it."""

import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from msgspec import Struct

if TYPE_CHECKING:
    import ssl

_PORTS = {"udp": 514, "tcp": 514, "tls": 6514, "https": 443}
_TLS = "tls", "https"
# The kinds of sink that take each optional key.
_SCHEMES_OF_KEYS = {
    "framing": ("tcp", "tls"),
    "ca_file": _TLS,
    "cert_file": _TLS,
    "key_file": _TLS,
    "token_file": ("https",),
    "token_type": ("https",),
}


class Sink(Struct, frozen=True, forbid_unknown_fields=True):
    """docs/reference.md explains each key."""

    file: Path | None = None
    syslog: str = ""
    url: str = ""
    format: Literal["eve", "ocsf", "cef"] | None = None
    framing: Literal["line", "length"] | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    token_file: Path | None = None
    token_type: str = ""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.file, self.syslog, self.url))) != 1:
            raise ValueError("a sink needs one of `file`, `syslog` and `url`")
        scheme = "file" if self.file else self.server[0]
        for key, schemes in _SCHEMES_OF_KEYS.items():
            if getattr(self, key) and scheme not in schemes:
                raise ValueError(f"`{key}` is only for {':// and '.join(schemes)}://")
        for key, needed in ("key_file", "cert_file"), ("token_type", "token_file"):
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"`{key}` needs `{needed}`")
        if not re.fullmatch(r"[A-Za-z0-9_-]*", self.token_type):
            raise ValueError("`token_type` is one word, such as Bearer")

    @property
    def server(self) -> tuple[str, str, int]:
        """The scheme, host and port of a sink that is not a file."""
        parts = urlsplit(self.syslog or self.url)
        if self.url and not (parts.scheme == "https" and parts.hostname):
            raise ValueError("`url` is not https://HOST[:PORT]/PATH")
        if self.url and not (re.fullmatch(r"[!-~]+", self.url) and parts.username is None):
            raise ValueError("`url` must be ASCII, with no spaces and no login: use `token_file`")
        if not parts.hostname or (self.syslog and parts.scheme not in ("udp", "tcp", "tls")):
            raise ValueError(f"{self.syslog!r} is not udp://, tcp:// or tls://HOST:PORT")
        return parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]

    def tls_context(self) -> "ssl.SSLContext":
        """The files are read at each call, so renewed ones need no reload. Raises `OSError`."""
        import ssl  # imported late to save a megabyte without TLS

        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                # With no password given, OpenSSL would ask the terminal for an encrypted key's.
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            files = " or ".join(
                map(str, filter(None, (self.ca_file, self.cert_file, self.key_file)))
            )
            raise OSError(f"{files} cannot be used: {error.strerror}") from None
        return context

    def __str__(self) -> str:
        """Its name in notices, and the key under which its position is stored."""
        place = str(self.file or self.syslog)
        if self.url:
            # A webhook's path is often its secret.
            place = f"https://{urlsplit(self.url).netloc}/...{zlib.crc32(self.url.encode()):08x}"
        return place + (f" ({self.format})" if self.format else "")
