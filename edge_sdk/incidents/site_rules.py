"""What a site states about its network, as its settings give it. docs/devices.md explains it."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from edge_sdk.flows.flow import PROTOCOLS
from edge_sdk.incidents.devices import Device, Text, as_network
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.selectors import KEYWORDS

Hosts = Text | Annotated[tuple[Text, ...], Meta(min_length=1)]
"""One word or several, as `Selectors` reads them."""

RuleSeverity = Literal["low", "medium", "high", "critical"]

Quieting = Literal["zone", "device", "home_networks", "allow", "maintenance"]
"""The keys that can quiet alerts. A fleet's apply only at a site that accepts them."""


def words(hosts: str | tuple[str, ...]) -> tuple[str, ...]:
    return (hosts,) if isinstance(hosts, str) else hosts


class Zone(Struct, frozen=True, forbid_unknown_fields=True):
    name: Text
    members: Hosts

    def __post_init__(self) -> None:
        if self.name.lower() in KEYWORDS:
            raise ValueError(f"{self.name!r} has a meaning already, so it cannot name a zone")


class Forbid(Struct, frozen=True, forbid_unknown_fields=True):
    """Flows that must not be opened. `except_` spares a flow with such a host at either end."""

    reason: Text
    from_: Hosts = field(default="any", name="from")
    to: Hosts = "any"
    except_: Text | tuple[Text, ...] = field(default=(), name="except")
    proto: str = ""
    ports: tuple[Annotated[int, Meta(ge=0, le=65535)], ...] = ()
    severity: RuleSeverity = "high"

    def __post_init__(self) -> None:
        if self.from_ == self.to == "any" and not (self.proto or self.ports or self.except_):
            raise ValueError("it would forbid every flow: give `from`, `to`, `proto` or `ports`")
        if self.proto and self.proto.lower() not in PROTOCOLS.values():
            known = ", ".join(sorted(set(PROTOCOLS.values())))
            raise ValueError(f"there is no protocol {self.proto!r}: give one of {known}")


class BlocklistFile(Struct, frozen=True, forbid_unknown_fields=True):
    file: Path
    reason: str = ""
    severity: RuleSeverity = "high"


class MudFile(Struct, frozen=True, forbid_unknown_fields=True):
    """A maker's profile. It binds `hosts`, and any device that announces the profile's URL.

    Attributes:
        controllers: The hosts that the profile calls controllers. By default, any local host.
    """

    file: Path
    hosts: Text | tuple[Text, ...] = ()
    controllers: Hosts = "local"
    severity: RuleSeverity = "high"


class Maintenance(Struct, frozen=True, forbid_unknown_fields=True):
    """A time in which nothing is reported of these hosts, but for contact with a listed address.

    A time with no offset is the gateway's local time.
    """

    reason: Text
    hosts: Hosts
    start: datetime
    end: datetime

    def __post_init__(self) -> None:
        if self.end.timestamp() <= self.start.timestamp():
            raise ValueError("`end` must come after `start`")


class SiteRules(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All that `LoadedSite` is made from. Another one can replace it while a gateway runs.

    Attributes:
        home_networks: By default, the private ranges and the links that the traffic shows.
        assets: The hospital's asset list.
    """

    home_networks: Text | tuple[Text, ...] = ()
    assets: Path | None = None
    device: tuple[Device, ...] = ()
    allow: tuple[Rule, ...] = ()
    zone: tuple[Zone, ...] = ()
    forbid: tuple[Forbid, ...] = ()
    blocklist: tuple[BlocklistFile, ...] = ()
    mud: tuple[MudFile, ...] = ()
    maintenance: tuple[Maintenance, ...] = ()

    def __post_init__(self) -> None:
        for noun, names in (
            ("devices", [each.name for each in self.device]),
            ("zones", [each.name.lower() for each in self.zone]),
        ):
            for name, count in Counter(names).items():
                if count > 1:
                    raise ValueError(f"{count} {noun} are called {name!r}")
        for network in words(self.home_networks):
            if not as_network(network):
                raise ValueError(f"home_networks: {network!r} is not an IP network")

    @property
    def files(self) -> list[Path]:
        listed = [each.file for each in self.blocklist] + [each.file for each in self.mud]
        return [self.assets, *listed] if self.assets else listed
