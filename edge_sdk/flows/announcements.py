"""What a device says of itself. Readers give these records beside the flows."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from edge_sdk.flows.limits import MAX_ANNOUNCEMENTS_PER_MINUTE, MAX_DEVICE_TEXT_CHARS, MAX_URL_CHARS

AnnouncementSource = Literal["arp", "nd", "dhcp", "mdns", "ssdp", "hl7", "dicom"]

REPEAT_S = 600
"""The same words are passed on again after this long, as a sign that the device is still there."""

_REMEMBERED = 16_384
_URL = re.compile(r"\S*://\S*")
_MUD_URL = re.compile(r"https://[!-~]+")


class Announcement(Struct, frozen=True, omit_defaults=True, tag="announcement"):
    """Its texts come from the network, so an intruder controls them. Empty means not said.

    Attributes:
        address: The device's own address: the one that it claims, or that a lease gives it.
        network: The on-link network, from a lease's subnet mask or a router advertisement.
        dhcp_options: The options that it asks for, in its order, as in `1,3,6,15`.
        model: From mDNS or SSDP.
        software: SSDP's server line, or DICOM's implementation version name.
        application: HL7's sending application, or its own DICOM AE title.
    """

    ts: float
    source: AnnouncementSource
    address: str = ""
    mac: str = ""
    network: str = ""
    host_name: str = ""
    vendor_class: str = ""
    dhcp_options: str = ""
    mud_url: str = ""
    model: str = ""
    software: str = ""
    application: str = ""


OnAnnouncement = Callable[[Announcement], object]
"""Called before the batch that holds the flows of the same time is returned."""


class Announcer:
    """Passes announcements on, without repeats and at a bounded rate.

    Attributes:
        shed: How many were over the rate. Whoever reports them sets it back to 0.
    """

    def __init__(self, on_announcement: OnAnnouncement) -> None:
        self.shed = 0
        self._on_announcement = on_announcement
        self._said: dict[int, tuple[float, str]] = {}
        self._minute, self._count = 0.0, 0

    def __call__(self, announcement: Announcement) -> None:
        # The MAC is no part of the key, so an address that changes hands is never a repeat.
        ts, source, address, mac, *texts = astuple(announcement)
        key = hash((source, address or mac, *texts))
        last = self._said.get(key)
        if last and last[1] == mac and abs(ts - last[0]) < REPEAT_S:
            return
        if abs(ts - self._minute) >= 60:
            self._minute, self._count = ts, 0
        if self._count >= MAX_ANNOUNCEMENTS_PER_MINUTE:
            self.shed += 1
            return
        self._count += 1
        if len(self._said) >= _REMEMBERED:
            self._said = dict(islice(self._said.items(), _REMEMBERED // 2, None))
        self._said[key] = ts, mac
        self._on_announcement(announcement)


def device_text(said: str | bytes) -> str:
    """A device's words as one short, printable line, with no URL in it."""
    said = said[: 4 * MAX_DEVICE_TEXT_CHARS]
    text = said if isinstance(said, str) else said.decode("utf-8", "replace")
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " for c in text)
    if "://" in text:
        text = _URL.sub("", text)
    return " ".join(text.split())[:MAX_DEVICE_TEXT_CHARS].rstrip()


def mud_url(said: str) -> str:
    """The URL, if it is one that RFC 8520 allows."""
    return said if len(said) <= MAX_URL_CHARS and _MUD_URL.fullmatch(said) else ""
