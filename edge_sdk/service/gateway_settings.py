"""A gateway's settings, as its TOML file gives them."""

import os
import socket
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

import firmware_profiles
from edge_sdk.incidents.site_rules import Quieting
from edge_sdk.incidents.triage import SitePolicy
from edge_sdk.protocol.messages import Cohort, Terms
from edge_sdk.service.config import default_state, load_toml
from edge_sdk.service.control_client import SOCKET
from edge_sdk.service.key_files import Sharing, load_authority_key
from edge_sdk.sinks.settings import Sink

MB = 1_000_000

_Count = Annotated[int, Meta(ge=1, le=10_000_000)]
_Amount = Annotated[float, Meta(gt=0, le=1e9)]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """Limits that depend on the hardware. The device's profile gives their defaults.

    docs/reference.md says what happens at each limit."""

    batch_flows: _Count = 1024
    queue_flows: _Count = 16_384
    capture_mb: Annotated[int, Meta(ge=1, le=1024)] = 32  # per interface
    open_incidents: Annotated[int, Meta(ge=8, le=100_000)] = 512
    explanations: Annotated[int, Meta(ge=1, le=8)] = 3  # per incident
    sample_flows: Annotated[int, Meta(ge=0, le=10_000_000)] = 48_000
    trains: bool = True
    training_threads: Annotated[int, Meta(ge=1, le=256)] = 1
    training_mb: Annotated[int, Meta(ge=16, le=10_000_000)] = 512
    store_mb: _Amount = 32
    keep_days: _Amount = 90
    flash_mb_a_day: _Amount = 10
    link_mb_a_month: _Amount | None = None
    heartbeat_s: Annotated[float, Meta(gt=0, le=86_400)] = 60


class Input(Struct, frozen=True, forbid_unknown_fields=True):
    """A log to follow, or an interface to capture from."""

    log: Path | None = None
    interface: str = ""
    link_bytes: Annotated[int, Meta(ge=0, le=64)] | None = None

    def __post_init__(self) -> None:
        if bool(self.log) == bool(self.interface):
            raise ValueError("an input needs either `log` or `interface`")

    def __str__(self) -> str:
        return str(self.log or self.interface)


class Learning(Struct, frozen=True, forbid_unknown_fields=True):
    """What the gateway learns from.

    Attributes:
        own: Whether it learns a detector of its own, once it has watched for `hours`.
        labelled: A folder of labelled flow files, for the fleet's training.
    """

    own: bool = True
    hours: _Amount = 24
    labelled: Path | None = None

    @property
    def period_s(self) -> float:
        return 3600 * self.hours


class FleetSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Membership of a fleet. The coordinator can change none of these."""

    broker: str
    keys: Path
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    pin: _Count | None = None
    min_cohort: Cohort = 3
    min_rows: _Count = 100
    epsilon: _Amount | None = None
    site_epsilon: _Amount | None = None
    share: Sharing | None = None
    share_inventory: bool = False
    device_types: bool | None = None
    own_domains: tuple[str, ...] = ()
    settings: bool = True
    accept: tuple[Quieting, ...] = ()

    @property
    def tls_files(self) -> dict[str, Path | None]:
        return {"ca_file": self.ca_file, "cert_file": self.cert_file, "key_file": self.key_file}


class GatewaySettings(SitePolicy, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The whole file. docs/reference.md explains each key.

    Attributes:
        left_to_fleet: The keys that a fleet's terms may set: those that the file leaves out.
    """

    name: Annotated[str, Meta(min_length=1, max_length=255)] = field(
        default_factory=socket.gethostname
    )
    profile: str = field(default_factory=firmware_profiles.recognise)
    state: Path = field(default_factory=default_state)
    model: Path | None = None
    model_authority: Path | None = None
    socket: Path | None = None
    leases: Path | None = None
    silence_minutes: _Amount = 15
    payloads: bool = True
    input: tuple[Input, ...] = ()
    sink: tuple[Sink, ...] | None = None
    learning: Learning = Learning()
    fleet: FleetSettings | None = None
    limits: Limits = Limits()
    left_to_fleet: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_authority and self.fleet:
            raise ValueError("leave out `model_authority`: in a fleet, its authority signs `model`")
        for kind, entries in ("input", self.input), ("sink", self.sinks):
            if len(set(map(str, entries))) < len(entries):
                raise ValueError(f"the same {kind} is given twice")

    @property
    def socket_path(self) -> Path:
        return self.socket or self.state / SOCKET

    @property
    def sinks(self) -> tuple[Sink, ...]:
        return (Sink(self.state / "eve.json"),) if self.sink is None else self.sink

    def load_authority(self) -> bytes | None:
        """The key that must have certified the signer of `model`, and of any release."""
        path = self.fleet.keys if self.fleet else self.model_authority
        return load_authority_key(path) if path else None

    def under(self, terms: Terms | None) -> "GatewaySettings":
        """With the fleet's terms wherever the site has none of its own."""
        if not terms:
            return self
        costs = replace(self.costs, miss=terms.rho * self.costs.false_alarm)
        offered = {"costs": costs, "referrals_a_day": terms.referrals_a_day}
        return replace(self, **{key: offered[key] for key in self.left_to_fleet})

    def reloaded(self, new: "GatewaySettings") -> tuple["GatewaySettings", list[str]]:
        """With what a running gateway can take from `new`, and the keys that need a restart."""
        settings = replace(self, **{key: getattr(new, key) for key in _RELOADABLE})
        keys = self.__struct_fields__
        return settings, [key for key in keys if getattr(settings, key) != getattr(new, key)]


_RELOADABLE = (*SitePolicy.__struct_fields__, "left_to_fleet", "sink", "leases")


def load_settings(path: str | os.PathLike[str]) -> GatewaySettings:
    """Read a TOML file. Paths in it are relative to its folder.

    Raises:
        InputError: It cannot be read, or a key or value is wrong.
    """
    return load_toml(Path(path), GatewaySettings, _complete)


def _complete(table: dict[str, Any]) -> None:
    table["left_to_fleet"] = [key for key in ("costs", "referrals_a_day") if key not in table]
    profile = firmware_profiles.load(str(table.get("profile") or firmware_profiles.recognise()))
    if isinstance(own := table.setdefault("limits", {}), dict):
        table["limits"] = profile.limits | own
