"""What a site tells its fleet of each type of device: public peers and well-known services."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from edge_sdk.devices import services
from edge_sdk.devices.addresses import Scope, provider_of
from edge_sdk.devices.behaviours import UPKEEP, Behaviour, Naming, Repertoire, Standing
from edge_sdk.devices.description import Description, maker_prefix
from edge_sdk.devices.identity import KnownDevice
from edge_sdk.devices.measures import envelope_levels

if TYPE_CHECKING:
    from edge_sdk.devices.catalogue import Catalogue

ANY_PEER, USES_NAMES = "any", "names"
MOST_LEVELS = 12

_PRIVATE_DOMAINS = ("local", "lan", "internal", "corp", "home", "arpa")


def site_facts(catalogue: Catalogue, clock: float, own_domains: Collection[str]) -> set[str]:
    """Of the devices that have been learned. Workstations and routers are no type of device."""
    facts = set()
    for device in catalogue.devices.by_slot.values():
        if (types := types_of(device)) and not catalogue.is_learning(device, clock):
            own = {*_device_facts(catalogue, device, own_domains)}
            facts |= {fact_of(type_, each) for type_ in types for each in own}
    return facts


def fact_of(type_: str, what: str = "") -> str:
    """With nothing more, the fact that the site has such a device."""
    return f"{type_}\n{what}"


def types_of(device: KnownDevice) -> list[str]:
    """The types that name its model, or else those that name only its maker."""
    if device.general_purpose or device.is_router:
        return []
    said = (device.description or Description()).types(device.mac)
    every = [each.casefold() for each in (device.stated.type, *said) if each]
    return [each for each in every if names_a_model(each, device)] or every


def names_a_model(type_: str, device: KnownDevice) -> bool:
    """A MAC prefix and DHCP options may be a network module's, which many products have."""
    return not type_.startswith(maker_prefix(device.mac) or "dhcp-")


def service_of(behaviour: Behaviour) -> str:
    """A port that is not well known may be the site's own, so it is left out."""
    port = "*" if services.is_unassigned(behaviour.proto, behaviour.port) else behaviour.port
    return f"{'in ' * behaviour.inbound}{behaviour.proto}/{port}"


def peer_of(behaviour: Behaviour, own_domains: Collection[str]) -> str:
    """A name, a provider's network or `ANY_PEER`. It is empty if the behaviour is not shared."""
    is_remote = behaviour.scope is Scope.INTERNET
    if behaviour.peer in ("", UPKEEP) or behaviour.scope is Scope.GROUP:
        return ""
    if services.kind_of(behaviour.proto, behaviour.port) in ("names", "time"):
        return ANY_PEER  # each site has its own resolvers and time servers
    if behaviour.inbound or not is_remote:
        return "" if services.is_unassigned(behaviour.proto, behaviour.port) else ANY_PEER
    if not behaviour.is_named:
        return provider_of(behaviour.peer)
    domains = (f".{each.lower().strip('*.')}" for each in (*_PRIVATE_DOMAINS, *own_domains))
    is_own = "." not in behaviour.peer or f".{behaviour.peer}".endswith(tuple(domains))
    return "" if is_own else behaviour.peer


def action_of(behaviour: Behaviour, peer: str) -> str:
    """The behaviour in words that are the same at every site."""
    is_local = behaviour.scope is Scope.LOCAL
    is_local &= services.kind_of(behaviour.proto, behaviour.port) not in ("names", "time")
    return f"{service_of(behaviour)} {'local' if is_local else peer}"


def level_of(action: str, index: int, level: int) -> str:
    """The fact that one of the envelope's nine totals reaches this level."""
    return f"{action} {index} {level}"


def _device_facts(
    catalogue: Catalogue, device: KnownDevice, own_domains: Collection[str]
) -> Iterator[str]:
    profile, repertoire = catalogue.profiles[device], catalogue.repertoire(device)
    providers = defaultdict(set)
    for network, name in profile.networks.items():
        providers[name].add(provider_of(network))
    rows = catalogue.table.rows.take(list(profile.slots.values()))
    # An unanswered change counts, or a vendor's update would take a month to become common.
    is_change = np.isin(rows["standing"], (Standing.NEW, Standing.ROAMING))
    is_change &= ~rows["convicted"] & (rows["naming"] < Naming.UNNAMED)
    is_known = rows["standing"] == Standing.KNOWN
    # So does one that was only uncommon, or the second site to have it could never agree.
    is_known |= (rows["standing"] == Standing.FINDING) & rows["reported"] & ~rows["convicted"]
    levels = envelope_levels(rows["peaks"]).reshape(-1, 9).clip(max=MOST_LEVELS)

    for row, behaviour in enumerate(profile.slots):
        if not (is_known[row] or is_change[row]) or not (peer := peer_of(behaviour, own_domains)):
            continue
        yield ""
        if _roams_by_address(behaviour, repertoire):
            peer = ANY_PEER  # such peers may be people's homes
        elif behaviour.is_named and peer != ANY_PEER:
            yield USES_NAMES
            yield from (action_of(behaviour, each) for each in providers[peer])
        yield (action := action_of(behaviour, peer))
        for index, top in enumerate(levels[row].tolist() if is_known[row] else ()):
            yield from (level_of(action, index, level) for level in range(1, top + 1))


def _roams_by_address(behaviour: Behaviour, repertoire: Repertoire) -> bool:
    if behaviour.is_named or behaviour.scope is not Scope.INTERNET:
        return False
    ports_roam = (behaviour.proto, "") in repertoire.roaming_ports
    ports_roam &= services.is_unassigned(behaviour.proto, behaviour.port)
    return ports_roam or behaviour.service in repertoire.unnamed_services
