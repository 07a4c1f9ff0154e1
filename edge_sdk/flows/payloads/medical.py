"""Recognises HL7 and DICOM, and reads only the fields that name the sending software.

Both carry patients' data. Each field here is found from the start of its message, by position,
in a header that comes before any such data.
"""

import re
import struct
from collections.abc import Iterator

from edge_sdk.flows.announcements import Announcement, device_text

# MSH-1 is the field separator, and MSH-2 the other separators. Of MSH-3, the sending application,
# take the first component. It must end at a separator, so that it cannot run into a later field.
_MSH = re.compile(
    rb"\x0b?MSH([^\w\s])([^\w\s])(?:(?!\1)[^\w\s]){1,4}\1((?:(?!\1|\2)[^\0-\x1f]){1,96})(?:\1|\2)"
)

_REQUEST = 1
_ITEMS_AT, _APPLICATION_CONTEXT = 74, b"1.2.840.10008."
_USER_INFORMATION, _VERSION_NAME = 0x50, 0x55
_TITLE_BYTES = 16

_item = struct.Struct("!BxH").unpack_from


def hl7(ts: float, src_ip: str, payload: bytes) -> list[Announcement]:
    header = _MSH.match(payload)
    application = device_text(header[3]) if header else ""
    return [Announcement(ts, "hl7", src_ip, application=application)] if application else []


def dicom(ts: float, src_ip: str, payload: bytes) -> list[Announcement]:
    """The sender's AE title and version name, from an association's request or acceptance."""
    if not payload.startswith(_APPLICATION_CONTEXT, _ITEMS_AT + 4):
        return []
    title_at = 26 if payload[0] == _REQUEST else 10  # the calling title, or the called one
    title = device_text(payload[title_at : title_at + _TITLE_BYTES])
    user = dict(_items(payload[_ITEMS_AT:])).get(_USER_INFORMATION, b"")
    software = device_text(dict(_items(user)).get(_VERSION_NAME, b"")[:_TITLE_BYTES])
    return [Announcement(ts, "dicom", src_ip, software=software, application=title)]


def _items(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(data):
        kind, length = _item(data, at)
        at += 4 + length
        if at <= len(data):
            yield kind, data[at - length : at]
