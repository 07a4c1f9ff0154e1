"""Makes an `Incident` from a group of flows and changes, and the evidence on it."""

import hashlib
from typing import Literal

from msgspec.structs import replace

from edge_sdk.devices.addresses import network_of
from edge_sdk.devices.fleet_knowledge import Prevalence
from edge_sdk.flows.flow import Flow
from edge_sdk.incidents.changes import Change
from edge_sdk.incidents.events import (
    LISTED,
    LISTED_DEVICES,
    POSSIBLE_P,
    SEVERITIES,
    Example,
    Incident,
    IncidentKind,
    Severity,
)
from edge_sdk.incidents.evidence import Evidence
from edge_sdk.incidents.flow_group import FlowGroup
from edge_sdk.incidents.scope import AnswerScope
from edge_sdk.incidents.tally import ValueCounts
from edge_sdk.incidents.wording import is_telling, labelled, sentence, service_of, time_in_words
from edge_sdk.text import counted, format_bytes, in_prose

State = Literal["opened", "updated", "closed"]

VIOLATION = "violation"
"""The class of a flow that breaks a rule, and that the detector has not flagged."""

# What `p` counts as in the cost, where the detector has found little.
_LEAST_P: dict[IncidentKind, float] = {"takeover": 0.5, "violation": 0.5, "finding": 0.25}
_LEAST_CHANGE_P = 0.02
_CHANGES_IN_REASON = 4
_SUBNET_DEVICES = 3
_SAID_BY_CHANGES = {"standing", "novelty", "direction", "service", "naming", "period", "age"}
_UNCOMMON = "This model is common in the fleet, and this behaviour is not."
_COMMON = "This model does the same at other sites of the fleet, as after a vendor's update."


def outline(group: FlowGroup, evidence: Evidence) -> object:
    """An incident is reported again soon after this changes."""
    tally = group.main
    listed = (min(len(tally[column]), LISTED) for column in ("subject", "other", "dst_port"))
    devices = sum(min(len(change.devices), LISTED) for change in group.changes.values())
    if group.has_many_sources:
        return len(group.suspected["class"])
    return len(group.suspected["class"]), devices, len(evidence.remarks), *listed


def kind_of(group: FlowGroup) -> IncidentKind:
    if group.kind == "noise" or not group.suspected.flows:
        return group.kind
    return "violation" if set(group.suspected["class"]) == {VIOLATION} else "attack"


def severity_of(group: FlowGroup, evidence: Evidence) -> Severity:
    least = SEVERITIES[evidence.least_severity]
    return max(_severity_by_kind(group, evidence), least, key=SEVERITIES.index)


def _severity_by_kind(group: FlowGroup, evidence: Evidence) -> Severity:
    factor, kind = evidence.factor, kind_of(group)
    if kind == "noise":
        return "medium" if evidence.is_intrusion else "low"
    if evidence.is_intrusion or evidence.new_access:
        return "critical" if factor > 1 else "high" if factor == 1 else "medium"
    if kind == "takeover":
        return "high" if factor > 1 else "medium"
    suspicious = any(each.is_suspicious for each in group.changes.values())
    if kind == "violation":  # a rule can raise this, but a mild one must not hide a change
        return "high" if factor > 1 else "medium" if suspicious else "low"
    suspicious |= evidence.unusual
    if kind == "finding" and _prevalences(group) == {Prevalence.UNCOMMON}:
        return "medium"
    if kind == "change" and not suspicious and _prevalences(group) == {Prevalence.COMMON}:
        return "low" if factor > 1 else "info"
    return "medium" if factor > 1 or suspicious else "low"


def _prevalences(group: FlowGroup) -> set[Prevalence]:
    return {change.prevalence for change in group.changes.values()}


def make_incident(group: FlowGroup, evidence: Evidence, state: State, miss: float) -> Incident:
    """`miss` is the cost of a miss on a device of normal criticality."""
    tally, kind, changes = group.main, kind_of(group), list(group.changes.values())
    anonymous = group.has_many_sources
    devices = {name: address for change in changes for name, address in change.devices.items()}
    if group.suspected.flows or not devices:
        names, addresses = (tally.listed(each, LISTED_DEVICES) for each in ("subject", "address"))
        host = tally.main("host")
    else:
        names, addresses = list(devices), list(filter(None, devices.values()))
        if kind == "new device":  # the others may only have called it
            names, addresses = list(changes[0].devices), list(changes[0].devices.values())
        host = names[0]
    times = [change.ts for change in changes]
    first = min(group.suspected.first, group.unsuspected.first, *times)
    sentences = [change.sentence(_period(group, change)) for change in changes]
    key = f"{host} {kind} {next(iter(tally['other']), '')} {tally.listed('dst_port', 1)} {first}"
    is_attack = bool(group.suspected.flows) and kind != "violation"
    p = evidence.p if is_attack else max(evidence.p, _LEAST_P.get(kind, _LEAST_CHANGE_P))
    p = max(p, _LEAST_P["violation"] * (evidence.new_access or evidence.least_severity > 0))
    previous = evidence.reported
    return Incident(
        id=previous.id if previous else hashlib.sha256(key.encode()).hexdigest()[:12],
        state=state,
        action="intrusion" if evidence.is_intrusion else "refer",
        class_=_attack_class(group) if is_attack else kind,
        classes=dict(group.suspected["class"]),
        severity=severity_of(group, evidence),
        host="" if anonymous else host,
        sources=tally.listed("src_ip") or addresses[:LISTED],
        peers=tally.listed("dst_ip"),
        ports=tally.listed("dst_port"),
        first=first,
        last=max(group.suspected.last, group.unsuspected.last, *times),
        flows=group.flows,
        p=round(evidence.p, 6),
        cost=round(p * miss * evidence.factor, 4),
        novel=evidence.novel,
        reason=" ".join(filter(None, _reason(group, evidence, sentences))),
        examples=evidence.examples or [_example_without_packets(first, addresses)],
        kind=kind,
        devices=[] if anonymous else names[:LISTED_DEVICES],
        addresses=[] if anonymous else addresses[:LISTED_DEVICES],
        names=tally.listed("name"),
        target=_target(tally, evidence.examples) if evidence.examples else "",
        changes=sentences,
        unknown_source=group.unknown_source,
        scope=_scope(group),
    )


def _attack_class(group: FlowGroup) -> str:
    classes = group.suspected["class"]
    return str(max(classes, key=lambda name: (name != VIOLATION, classes[name])))


def _scope(group: FlowGroup) -> AnswerScope:
    scope = group.main.scope(
        with_classes=bool(group.suspected.flows), with_hosts=not group.has_many_sources
    )
    return replace(scope, events=tuple(group.events[:LISTED_DEVICES]))


def _example_without_packets(ts: float, addresses: list[str]) -> Example:
    address = addresses[0] if addresses else "0.0.0.0"
    nowhere = "::" if ":" in address else "0.0.0.0"
    return Example(Flow(ts, 0, "ip", address, 0, nowhere, 0, 0, 0, 0, 0), 0, [], 0)


def _period(group: FlowGroup, change: Change) -> float:
    tally = group.main
    return tally.period if list(tally["other"]) == [change.other] else 0


def _reason(group: FlowGroup, evidence: Evidence, sentences: list[str]) -> list[str]:
    changes, tally = list(group.changes.values()), group.main
    listed, parts, previous = changes[:_CHANGES_IN_REASON], [], None
    if group.suspected.flows or group.has_many_sources or not changes:
        # A beacon's change already says all that its traffic would.
        said = [n for n, each in enumerate(changes) if list(tally["other"]) == [each.other]]
        if len(said) == 1 and said[0] < len(listed) and not group.has_many_sources:
            parts.append(sentences[said[0]])
            previous = listed.pop(said[0])
        else:
            parts.append(_traffic(group, evidence))
    parts += evidence.remarks
    if evidence.new_access:
        parts.append("It is a first session with this login or file sharing service.")
    is_detected = evidence.p >= POSSIBLE_P or not (evidence.new_access or evidence.remarks)
    if evidence.examples and (top := evidence.examples[0].top) and is_detected:
        # The example's kind of service says nothing of an incident with many ports.
        left_out = set() if tally.is_mostly_one("dst_port") else {"service"}
        if changes and not group.has_many_sources:
            left_out |= _SAID_BY_CHANGES
        reasons = [each for each in top if each.feature not in left_out and is_telling(each)]
        if reasons or not changes:
            parts.append(sentence(reasons))
    if group.kind == "noise":
        return [*parts, "They are reported together, since there were too many to list."]
    if group.has_many_sources:
        return parts
    more = len(sentences) - _CHANGES_IN_REASON
    if group.class_ == "scan":  # its first probes were each taken for a change
        listed, more = [each for each in listed if each.kind != "change"], 0
    for change in listed:
        parts.append(change.sentence(_period(group, change), previous))
        previous = change
    if more > 0:
        parts.append(f"It lists {counted(more, 'more change')}.")
    if Prevalence.UNCOMMON in _prevalences(group):
        parts.append(_UNCOMMON)
    elif _prevalences(group) == {Prevalence.COMMON}:
        parts.append(_COMMON)
    for change in changes:
        if change.kind == "silent" and len(change.devices) >= _SUBNET_DEVICES:
            subnet = network_of(next(iter(change.devices.values())))
            parts.append(f"They are all in {subnet}, so the fault may be that network's.")
    if len(group.subjects) == 1:
        parts.append((changes[0].background if changes else evidence.background or str)())
    elif group.kind == "outage" and (clients := group.unsuspected.listed("host")):
        parts.append(f"It was retried by {in_prose(clients, 3)}.")
    return parts


def _traffic(group: FlowGroup, evidence: Evidence) -> str:
    tally, flow = group.main, evidence.examples[0].flow
    if group.has_many_sources:
        source = _several(tally, "host", "unknown source").capitalize()
    elif len(tally["host"]) == 1:
        source = labelled(tally.main("host"), tally.main("src_ip"))
    else:
        source = in_prose(tally.listed("host", len(tally["host"])), 3)
    if tally.flows == 1:
        sizes = format_bytes(flow.src_bytes), format_bytes(flow.dst_bytes)
        remark = ", sending {} and receiving {}".format(*sizes)
    else:
        remark = f", every {time_in_words(tally.period)}" if tally.period else ""
        remark = remark or f", within {time_in_words(max(tally.last - tally.first, 1))}"
    flows = counted(tally.flows, "flagged flow" if group.suspected.flows else "flow")
    return f"{source} opened {flows} to {_target(tally, evidence.examples)}{remark}."


def _target(tally: ValueCounts, examples: list[Example]) -> str:
    """The main peer and port, or else how many there were."""
    if tally.is_mostly_one("party"):
        party = tally.main("party")
        name = party if party in tally["name"] else ""
        if len(tally["party"]) == 1:
            name = next(iter(tally.listed("name", 1)), "")
        is_one_address = tally.is_mostly_one("dst_ip") or not name
        peer = labelled(name, tally.main("dst_ip")) if is_one_address else name
        if others := len(tally["party"]) - 1:
            many = "party" in tally.is_partial
            peer += f" and {'many other hosts' if many else counted(others, 'other host')}"
    else:
        peer = _several(tally, "party", "host")
    if not tally.is_mostly_one("dst_port"):
        return f"{peer} on {_several(tally, 'dst_port', 'port')}"
    port = tally.main("dst_port")
    flow = next((each.flow for each in examples if each.flow.dst_port == port), None)
    service = service_of(str(flow.proto), port) if flow else f"port {port}"
    return f"{peer} {'on' if len(tally['dst_port']) == 1 else 'mostly on'} {service}"


def _several(tally: ValueCounts, column: str, noun: str) -> str:
    if column in tally.is_partial:
        return f"over 1,000 {noun}s"
    return counted(len(tally[column]), noun)
