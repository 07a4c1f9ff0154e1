"""Parses what devices advertise by mDNS and SSDP."""

import re

from edge_sdk.flows.announcements import Announcement, device_text
from edge_sdk.flows.payloads import dns

_MODEL_KEYS = (b"model", b"md", b"model_number", b"modelid", b"usb_mdl", b"ty", b"am")
"""Keys of TXT records that name a model, best first."""

_SSDP_STARTS = (b"NOTIFY ", b"HTTP/1.1 200")
_SSDP_HEADER = re.compile(rb"\n(server|nt|st|usn):([^\r\n]*)(?=[\r\n])", re.IGNORECASE)
_DEVICE_TYPE = re.compile(rb"\s*urn:([^:]+:)device:([^:]+)")


def mdns(ts: float, src_ip: str, message: bytes) -> list[Announcement]:
    """The sender's own host name and model, from a response (RFC 6762 and 6763)."""
    owners: dict[str, int] = {}
    values: dict[bytes, bytes] = {}
    for name_at, kind, data in dns.response_records(message):
        if address := dns.address(kind, data):
            owners[address] = name_at
        elif kind == dns.TXT:
            values = _txt_values(data) | values
    # A reflector or a sleep proxy repeats the records of other hosts.
    if owners and src_ip not in owners:
        return []
    host_name = device_text(dns.labels(message, owners[src_ip])[0]) if owners else ""
    model = next((device_text(values[key]) for key in _MODEL_KEYS if values.get(key)), "")
    if not (host_name or model):
        return []
    return [Announcement(ts, "mdns", src_ip, host_name=host_name, model=model)]


def ssdp(ts: float, src_ip: str, message: bytes) -> list[Announcement]:
    """The server line and the UPnP device type, from a notice or from the reply to a search."""
    if not message.startswith(_SSDP_STARTS):
        return []
    headers = {name.lower(): value for name, value in _SSDP_HEADER.findall(message)}
    device_type = _DEVICE_TYPE.match(headers.get(b"nt") or headers.get(b"st", b""))
    model = device_text(device_type[1] + device_type[2]) if device_type else ""
    software = device_text(headers.get(b"server", b""))
    if b"usn" not in headers or not (model or software):
        return []
    return [Announcement(ts, "ssdp", src_ip, model=model, software=software)]


def _txt_values(data: bytes) -> dict[bytes, bytes]:
    values, at = {}, 0
    while at < len(data):
        key, _, value = data[at + 1 : at + 1 + data[at]].partition(b"=")
        values[key.lower()] = value
        at += 1 + data[at]
    return values
