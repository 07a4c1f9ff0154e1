"""What a device has said of itself, and the type that follows from it."""

import re
from zlib import crc32

from msgspec import Struct

from edge_sdk.flows.announcements import Announcement

_MAX_CHARS, _MAX_MODELS = 128, 4
# UPnP's device types, which products of every kind announce.
_GENERIC_MODEL = r"(?i)(urn:)?schemas-(upnp|wifialliance)-org\b|(basic|wfadevice)$"
# DHCP clients and operating systems, which say nothing of the product that runs them.
_GENERIC_CLASS = r"(?i)udhcp|dhcpcd|msft|android|linux|busybox|pxeclient|lwip"
# A UUID, a MAC, a run of digits too long for a model's number, or a marked serial number.
_SERIAL = (
    r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|([0-9a-f]{2}[-:]){5}[0-9a-f]{2}"
    r"|\b[0-9a-f]{12,}\b|\d{7,}|\b(s/?n|serial)[\s:=#_-]*[a-z]*\d[a-z\d-]*"
)
# IEEE divides these prefixes among small makers, in blocks of 36 bits.
_SHARED_PREFIXES = ("00:1b:c5", "00:50:c2", "40:d8:55", "70:b3:d5", "8c:1f:64")


class Description(Struct, frozen=True, omit_defaults=True, gc=False):
    """An intruder controls these texts, so whatever a type rests on is never overwritten.

    Attributes:
        models: From mDNS. `upnp_models` are from SSDP, and are less specific.
    """

    host_name: str = ""
    application: str = ""
    software: str = ""
    mud_url: str = ""
    vendor_class: str = ""
    dhcp_options: str = ""
    models: tuple[str, ...] = ()
    upnp_models: tuple[str, ...] = ()

    def after(self, said: Announcement, mac: str) -> "Description":
        """With what this announcement adds."""
        models, upnp_models = self.models, self.upnp_models
        model = _without_serials(said.model, mac)
        if model and not re.match(_GENERIC_MODEL, model):
            if said.source == "ssdp":
                upnp_models = _with(upnp_models, model)
            else:
                models = _with(models, model)
        return Description(
            host_name=said.host_name[:_MAX_CHARS] or self.host_name,
            application=self.application or said.application[:_MAX_CHARS],
            software=self.software or said.software[:_MAX_CHARS],
            mud_url=self.mud_url or _without_serials(said.mud_url.partition("?")[0], mac),
            vendor_class=self.vendor_class or _without_serials(said.vendor_class, mac),
            dhcp_options=self.dhcp_options or said.dhcp_options[:_MAX_CHARS],
            models=models,
            upnp_models=upnp_models,
        )

    def types(self, mac: str) -> list[str]:
        """Every type that the device has had, the most specific first."""
        types, prefix = [*self.models, self.mud_url, *self.upnp_models], maker_prefix(mac)
        if self.vendor_class and not re.match(_GENERIC_CLASS, self.vendor_class):
            types.append(self.vendor_class)
        if self.dhcp_options:
            client = crc32(f"{self.dhcp_options} {self.vendor_class}".encode())
            types.append(f"{prefix} dhcp-{client:08x}".strip())
        return [each for each in (*types, prefix) if each]


def maker_prefix(mac: str) -> str:
    """The part of a MAC that IEEE assigned, which a random or locally set one lacks."""
    if not mac or int(mac[:2], 16) & 2:
        return ""
    return mac[:13] if mac.startswith(_SHARED_PREFIXES) else mac[:8]


def _with(models: tuple[str, ...], model: str) -> tuple[str, ...]:
    """Sorted, so that two devices agree whichever model each announced first."""
    return tuple(sorted({*models, model})) if len(models) < _MAX_MODELS else models


def _without_serials(text: str, mac: str) -> str:
    if not text:
        return ""
    text, digits = re.sub(_SERIAL, "", text[:_MAX_CHARS]), mac.replace(":", "")
    if digits:  # many makers end a name with part of the MAC
        text = re.sub(rf"{digits[-6:]}|(?<=[-_ (\[]){digits[-4:]}\b", "", text, flags=re.I)
    return " ".join(re.sub(r"\(\)|\[]", "", text).split()).strip(" -_:,/")
