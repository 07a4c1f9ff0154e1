"""Decides whether an answer to one incident covers another, or a later state of the same one."""

from msgspec.structs import replace

from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.rulings import scope_of
from edge_sdk.incidents.scope import GROWTH, AnswerScope


def scope_shown(incident: Incident) -> AnswerScope:
    """A scope that was too long to share, or is from version 0.1, is made from the lists."""
    scope = scope_of(incident)
    return incident.scope or replace(scope, hosts=tuple(incident.devices) or scope.hosts)


def extent_of(incident: Incident) -> AnswerScope:
    """Its scope, with all of its classes, so that one that it gains can be noticed."""
    return replace(scope_shown(incident), classes=tuple({incident.class_: 0, **incident.classes}))


def excess(seen: AnswerScope, now: AnswerScope, *, attack: bool = False) -> str:
    """What `now` has that an answer to `seen` does not cover, in words that name no device.

    An attack stays an attack on other ports and at any volume.
    """
    if not set(now.hosts) <= set(seen.hosts) or bool(now.hosts) != bool(seen.hosts):
        return "a new device"
    if _exceeds((*seen.peers, *seen.networks), (*now.peers, *now.networks)):
        return "a different peer"
    if not set(now.events) <= set(seen.events) or (now.flows and not seen.flows):
        return "another event"
    if attack:
        return ""
    if not set(now.classes) <= set(seen.classes):
        return "flows of another class"
    if _exceeds(seen.ports, now.ports):
        return "another port"
    most_flows, most_bytes = seen.hourly_limits
    if now.flows and (now.flows >= most_flows or now.bytes >= most_bytes):
        return f"{GROWTH} times the volume"
    return ""


def _exceeds(seen: tuple[object, ...], now: tuple[object, ...]) -> bool:
    """An empty list stands for any."""
    return bool(seen) and not (now and set(now) <= set(seen))
