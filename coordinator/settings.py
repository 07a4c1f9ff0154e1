"""The coordinator's settings, read from its TOML file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from coordinator.training.plan import Plan
from edge_sdk.detect.costs import Costs
from edge_sdk.errors import InputError
from edge_sdk.flows.layout import BENIGN
from edge_sdk.learn.queries import MAX_CLASSES
from edge_sdk.learn.unlabelled import CLASSES
from edge_sdk.mqtt.broker import Address
from edge_sdk.service.config import default_state, load_toml
from edge_sdk.sinks.settings import Sink
from edge_sdk.storage import read_text

Role = Literal["viewer", "analyst", "operator"]

_Amount = Annotated[float, Meta(gt=0, le=100_000)]
_Port = Annotated[int, Meta(ge=1, le=65_535)]
_Host = Annotated[str, Meta(min_length=1)]  # an empty one would mean every interface


class ProxySettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Sign-in through a proxy. `role` is for people with no account, who are otherwise refused."""

    secret_file: Path
    user_header: Annotated[str, Meta(pattern="^[A-Za-z0-9-]+$")] = "X-Forwarded-User"
    role: Role | None = None


class WebSettings(Struct, frozen=True, forbid_unknown_fields=True):
    listen: _Host = "127.0.0.1"
    port: _Port = 8470
    proxy: ProxySettings | None = None

    @property
    def host(self) -> str:
        """Where a client on this machine finds it."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.listen, self.listen)

    @property
    def url(self) -> str:
        return str(Address("http", self.host, self.port))


class BrokerSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The broker at `url`, or without one, the embedded broker on `listen` and `port`."""

    url: str = ""
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    listen: _Host = "127.0.0.1"
    port: _Port = 1883

    def __post_init__(self) -> None:
        if not self.url and (self.ca_file or self.cert_file or self.key_file):
            raise ValueError("the embedded broker has no TLS: give the `url` of one that has")


class Schedule(Struct, frozen=True, forbid_unknown_fields=True):
    """When the fleet works. docs/reference.md explains each key."""

    min_gateways: Annotated[int, Meta(ge=2)] = 3
    rest_hours: _Amount = 6
    refresh_days: _Amount = 7
    observe_hours: _Amount = 24
    deadline_s: _Amount = 600
    stage_deadline_s: _Amount = 30
    retry_s: _Amount = 5


class ReleaseSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """What a candidate must pass. docs/reference.md explains each key."""

    approval: bool = False
    trusted: Path | None = None
    canary_from: Annotated[int, Meta(ge=2)] = 50
    canary_share: Annotated[float, Meta(gt=0, le=0.5)] = 0.1
    canary_hours: _Amount = 6


class CoordinatorSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The whole file. An empty one suits the folders that `fedward fleet create` makes."""

    keys: Path = Path("keys/coordinator")
    state: Path = Path("state/coordinator")
    classes: Annotated[tuple[str, ...], Meta(min_length=2, max_length=MAX_CLASSES)] = CLASSES
    web: WebSettings = WebSettings()
    broker: BrokerSettings = BrokerSettings()
    schedule: Schedule = Schedule()
    training: Plan = Plan()
    costs: Costs = Costs()
    release: ReleaseSettings = ReleaseSettings()
    sink: tuple[Sink, ...] | None = None

    def __post_init__(self) -> None:
        if self.classes[0] != BENIGN or len(set(self.classes)) < len(self.classes):
            raise ValueError(f"`classes` must begin with {BENIGN!r}, and name each class once")
        if len(set(map(str, self.sinks))) < len(self.sinks):
            raise ValueError("the same sink is given twice")

    @property
    def sinks(self) -> tuple[Sink, ...]:
        return (Sink(self.state / "eve.json"),) if self.sink is None else self.sink

    @property
    def database(self) -> Path:
        return self.state / "coordinator.db"

    @property
    def token_file(self) -> Path:
        return self.state / "token"


def load_settings(path: Path) -> CoordinatorSettings:
    """Read a TOML file. Paths in it, and the default ones, are relative to its folder.

    Raises:
        InputError: It cannot be read, or a key or value is wrong.
    """

    def add_folders(table: dict[str, Any]) -> None:
        table.setdefault("keys", str(CoordinatorSettings().keys))
        table.setdefault("state", str(default_state(str(CoordinatorSettings().state))))

    return load_toml(path, CoordinatorSettings, add_folders)


def read_token(path: Path) -> str:
    token = read_text(path).strip()
    if not re.fullmatch(r"[\w.~+/=-]{16,256}", token, re.ASCII):
        raise InputError(
            f"{path}: a token has 16 to 256 letters, digits and ._~+/=-: if it is the"
            " coordinator's own, delete the file, and the coordinator makes one as it starts"
        )
    return token
