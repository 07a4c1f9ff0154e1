"""An event as one line of Suricata EVE, OCSF or CEF."""

import hashlib
import socket
import struct
import zlib
from base64 import b64encode
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct, json, to_builtins

from edge_sdk.flows._direction import ICMP6_REQUESTS, ICMP_REQUESTS
from edge_sdk.flows.flow import Flow
from edge_sdk.incidents.events import Incident, Notice
from edge_sdk.text import format_utc, printable
from edge_sdk.version import VERSION


class Event(Struct, frozen=True, omit_defaults=True):
    """What a gateway reports, and one entry of its audit log.

    Attributes:
        is_first: The receiver may not have had the incident's earlier states.
    """

    time: float
    gateway: str
    about: Incident | Notice
    is_first: bool = False


class Level(NamedTuple):
    eve: int
    ocsf: int
    cef: int
    syslog: int


LEVELS = {
    "info": Level(4, 1, 1, 6),
    "low": Level(3, 2, 3, 5),
    "medium": Level(2, 3, 5, 4),
    "high": Level(1, 4, 8, 3),
    "critical": Level(1, 5, 10, 2),
}

# Suricata's own descriptions, which SIEMs already know.
_CATEGORIES = {
    "scan": "Detection of a Network Scan",
    "flood": "Attempted Denial of Service",
    "brute force": "Attempted User Privilege Gain",
    "beacon": "Malware Command and Control Activity Detected",
    "exfiltration": "Large Scale Information Leak",
}
_CREATE, _UPDATE, _CLOSE = 1, 2, 3
_ACTIVITIES = {"opened": _CREATE, "updated": _UPDATE, "closed": _CLOSE}
_PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "sctp": 132}
_ICMP6 = 58


def community_id(flow: Flow) -> str | None:
    """Community ID v1, by which other tools find the same flow. None for a rare protocol."""
    family = socket.AF_INET6 if ":" in flow.src_ip else socket.AF_INET
    protocol = _PROTOCOLS.get(str(flow.proto))
    if protocol is None or (":" in flow.src_ip) != (":" in flow.dst_ip):
        return None
    ends = [
        (socket.inet_pton(family, flow.src_ip), flow.src_port),
        (socket.inet_pton(family, flow.dst_ip), flow.dst_port),
    ]
    two_way = True
    if flow.proto == "icmp":
        # A canonical flow's ports are already the type, and its counterpart or else the code.
        replies = ICMP_REQUESTS if family == socket.AF_INET else ICMP6_REQUESTS
        two_way = flow.src_port in replies or flow.src_port in replies.values()
        protocol = protocol if family == socket.AF_INET else _ICMP6
    (low, low_port), (high, high_port) = sorted(ends) if two_way else ends
    packed = b"\0\0" + low + high + struct.pack(">BxHH", protocol, low_port, high_port)
    return "1:" + b64encode(hashlib.sha1(packed, usedforsecurity=False).digest()).decode()


def _rule(about: Incident | Notice) -> tuple[int, str]:
    """A number in Suricata's range for local rules, and a name, both the same for one kind."""
    if isinstance(about, Notice):
        name = f"fedward gateway: {about.kind}"
    else:
        name = f"fedward {about.action}: {about.class_}"
    return 1_900_000 + zlib.crc32(name.encode()) % 100_000, name


def utc(seconds: float) -> str:
    """An ISO 8601 time without a zone, which each format writes differently."""
    return format_utc(seconds, "%Y-%m-%dT%H:%M:%S.%f")


def _details(about: Incident | Notice) -> dict[str, Any]:
    """The whole incident or notice, with one type for each field, as typed indexes need."""
    details: dict[str, Any] = to_builtins(about)
    for reason in (reason for each in details.get("examples", ()) for reason in each["top"]):
        for key in "value", "usual":
            if isinstance(reason[key], str):
                reason[key], reason[f"{key}_text"] = None, reason[key]
            elif reason[key] is not None:
                reason[key] = float(reason[key])
    return details


def eve(event: Event) -> bytes:
    about = event.about
    number, name = _rule(about)
    line: dict[str, Any] = {"timestamp": utc(event.time) + "+0000", "event_type": "alert"}
    category = "Gateway health"
    if isinstance(about, Incident):
        flow = about.examples[0].flow
        category = _CATEGORIES.get(about.class_, "Potentially Bad Traffic")
        line |= {
            "flow_id": int(about.id, 16),
            "src_ip": flow.src_ip,
            "src_port": flow.src_port,
            "dest_ip": flow.dst_ip,
            "dest_port": flow.dst_port,
            "proto": str(flow.proto).upper(),
        }
        if shared_id := community_id(flow):
            line["community_id"] = shared_id
    # SIEMs show only alerts, so a gateway's problems are alerts. Routine notices are not.
    if about.severity == "info":
        line["event_type"] = "fedward"
    else:
        line["alert"] = {
            "action": "allowed",
            "gid": 1,
            "signature_id": number,
            "rev": 1,
            "signature": name,
            "category": category,
            "severity": LEVELS[about.severity].eve,
        }
    return json.encode(line | {"host": event.gateway, "fedward": _details(about)})


def ocsf(event: Event) -> bytes:
    """A Detection Finding."""
    about = event.about
    number, name = _rule(about)
    info: dict[str, Any] = {"analytic": {"type_id": 4, "uid": str(number), "name": name}}
    more: dict[str, Any] = {}
    if isinstance(about, Notice):
        activity, device = _CREATE, {"name": event.gateway}
        info |= {"uid": f"{event.gateway}-{about.kind}-{event.time}", "title": name}
        message = about.message
    else:
        activity = _CREATE if event.is_first else _ACTIVITIES[about.state]
        message, flow = about.reason, about.examples[0].flow
        # When the sources are many and unknown, the affected device is their target.
        device = {"name": about.host, "ip": flow.src_ip} if about.host else {"ip": flow.dst_ip}
        if about.host and flow.src_mac:
            device["mac"] = flow.src_mac
        info |= {"uid": about.id, "title": about.title, "types": [about.class_]}
        info |= {"first_seen_time": _ms(about.first), "last_seen_time": _ms(about.last)}
        connection = {"direction_id": 0, "protocol_name": flow.proto}
        if shared_id := community_id(flow):
            connection["community_uid"] = shared_id
        evidence = {
            "src_endpoint": {"ip": flow.src_ip, "port": flow.src_port, "name": about.host},
            "dst_endpoint": {"ip": flow.dst_ip, "port": flow.dst_port},
            "connection_info": connection,
        }
        more = {"count": about.flows, "confidence_score": round(100 * about.p)}
        more |= {"start_time": _ms(about.first), "end_time": _ms(about.last)}
        more["evidences"] = [evidence]
    product = {"name": "fedward", "vendor_name": "fedward", "version": VERSION}
    return json.encode(
        {
            "class_uid": 2004,
            "category_uid": 2,
            "activity_id": activity,
            "type_uid": 200_400 + activity,
            "time": _ms(event.time),
            "severity_id": LEVELS[about.severity].ocsf,
            "is_alert": activity != _CLOSE and about.severity != "info",
            "message": message,
            "finding_info": info | {"desc": message},
            "metadata": {
                "version": "1.8.0",
                "product": product,
                "loggers": [{"name": event.gateway}],
            },
            "device": {"type_id": 0, **device},
            **more,
            "unmapped": _details(about),
        }
    )


def cef(event: Event) -> bytes:
    about = event.about
    number, name = _rule(about)
    values: dict[str, object] = {"rt": _ms(event.time), "dvchost": event.gateway}
    if isinstance(about, Notice):
        values |= {"cat": about.kind, "cnt": about.count or None, "msg": about.message}
    else:
        flow = about.examples[0].flow
        # CEF's src and dst hold only IPv4.
        values["c6a2" if ":" in flow.src_ip else "src"] = flow.src_ip
        values["c6a3" if ":" in flow.dst_ip else "dst"] = flow.dst_ip
        values |= {"spt": flow.src_port, "dpt": flow.dst_port, "proto": str(flow.proto).upper()}
        values |= {"externalId": about.id, "cat": about.class_, "act": about.action}
        values |= {"cnt": about.flows, "start": _ms(about.first), "end": _ms(about.last)}
        values |= {"shost": about.host or None, "cfp1Label": "p", "cfp1": about.p}
        values |= {"cs1Label": "state", "cs1": about.state}
        values |= {"cs2Label": "communityId", "cs2": community_id(flow), "msg": about.reason}
    header = ("fedward", "fedward", VERSION, number, name, LEVELS[about.severity].cef)
    extension = " ".join(
        f"{key}={_escaped(value, '=')}" for key, value in values.items() if value is not None
    )
    return "|".join(["CEF:0", *(_escaped(part, "|") for part in header), extension]).encode()


def text(event: Event) -> bytes:
    """For a person at a terminal."""
    about, when = event.about, format_utc(event.time)
    if isinstance(about, Notice):
        return f"{when}Z  {about}".encode()
    heading = f"{when}Z  {printable(about.title)}: {about.measures}"
    return f"{heading}\n    {printable(about.reason)}".encode()


def _escaped(value: object, special: str) -> str:
    # Of the control characters, CEF can spell only line breaks, and only in a value.
    spelt = {"\\": "\\\\", special: f"\\{special}"}
    if special == "=":
        spelt |= {"\n": "\\n", "\r": "\\r"}
    return "".join(spelt.get(c, c if c.isprintable() else " ") for c in str(value))


def _ms(seconds: float) -> int:
    return round(1000 * seconds)


FORMATS: dict[str, Callable[[Event], bytes]] = {"eve": eve, "ocsf": ocsf, "cef": cef}
