"""What a device says of itself. Readers give these records beside the flows."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

AnnouncementSource = Literal["arp", "nd", "dhcp", "mdns", "ssdp", "hl7", "dicom"]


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
