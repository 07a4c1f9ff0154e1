"""Synthetic payloads."""

import socket
import struct

MAC = "02:00:00:00:00:05"
PACKED_MAC = bytes.fromhex(MAC.replace(":", ""))


def dns_name(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


def dns_record(name, kind, data):
    return name + struct.pack("!HHIH", kind, 1, 60, len(data)) + data


def dns_query(name, flags=0x0100, answers=0):
    return struct.pack("!6H", 7, flags, 1, answers, 0, 0) + dns_name(name) + b"\0\1\0\1"


def dns_response(name, *addresses):
    """The addresses are at the end of a CNAME."""
    target = dns_name("edge.cdn.example")
    records = [dns_record(b"\xc0\x0c", 5, target)]
    for address in addresses:
        family, kind = (socket.AF_INET6, 28) if ":" in address else (socket.AF_INET, 1)
        records.append(dns_record(target, kind, socket.inet_pton(family, address)))
    return dns_query(name, 0x8180, len(records)) + b"".join(records)


def mdns(host_name, address, *texts):
    data = b"".join(bytes([len(text)]) + text for text in texts)
    return (
        struct.pack("!6H", 0, 0x8400, 0, 1, 0, 1)
        + dns_record(dns_name("x._ipp._tcp.local"), 16, data)
        + dns_record(dns_name(f"{host_name}.local"), 1, socket.inet_aton(address))
    )


def dhcp(operation, options, leased="0.0.0.0"):
    head = struct.pack("!BBB13x4s8x6s", operation, 1, 6, socket.inet_aton(leased), PACKED_MAC)
    body = b"".join(bytes([code, len(value)]) + value for code, value in options.items())
    return head.ljust(236, b"\0") + b"\x63\x82\x53\x63" + body + b"\xff"


def arp(address):
    return b"\0\1\x08\0\6\4\0\1" + PACKED_MAC + socket.inet_aton(address) + bytes(10)


def router_advertisement(prefix):
    packed = socket.inet_pton(socket.AF_INET6, prefix)
    return b"\x86" + bytes(15) + b"\1\1" + PACKED_MAC + b"\3\4\x40\xc0" + bytes(12) + packed


def dicom_association(kind):
    def item(code, data):
        return struct.pack("!BxH", code, len(data)) + data

    user = item(0x55, b"SCANNER_3.1") + item(0x58, b"\2\0\0\3ana\0\6sesame")
    body = b"\0\1\0\0" + b"ARCHIVE".ljust(16) + b"CT_2".ljust(16) + bytes(32)
    body += item(0x10, b"1.2.840.10008.3.1.1.1") + item(0x50, user)
    return struct.pack("!BxI", kind, len(body)) + body


HL7 = b"\x0bMSH|^~\\&|PUMP_GW^1.2.3^ISO|ICU|||20240301||ORU^R01\rPID|1||77||DOE^JANE\r\x1c\r"
SSDP = (
    b"NOTIFY * HTTP/1.1\r\nLOCATION: http://10.0.0.5/private.xml\r\nUSN: uuid:1\r\n"
    b"Server: Linux/4 UPnP/1.0 http://maker.example/x\r\nNT: urn:maker:device:Monitor:1\r\n\r\n"
)
HTTP = b"GET /patients/77 HTTP/1.1\r\nhOsT: Api.Vendor.Example:8080\r\n\r\nHost: body.example\r\n"
