"""Tells a file's type from its first bytes."""

import struct

PCAP_MAGICS = {
    struct.pack(f"{order}I", magic): (order, ticks_per_microsecond)
    for order in "<>"
    for magic, ticks_per_microsecond in ((0xA1B2C3D4, 1), (0xA1B23C4D, 1000))
}
SECTION = b"\x0a\x0d\x0d\x0a"
BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}

UNSUPPORTED = {
    (b"\x0c\xa5", b"\xa5\x0c"): "is a binary nfdump file: convert it with nfdump -r FILE -o csv",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or a zip file: save or unpack it as CSV",
    (b"\xfd7zXZ", b"BZh91AY", b"\x28\xb5\x2f\xfd"): "is compressed, but not by gzip: unpack it",
    (b"PAR1",): "is a Parquet file: save it as CSV",
}


def is_capture(start: bytes) -> bool:
    return start[:4] in PCAP_MAGICS or (start[:4] == SECTION and start[8:12] in BYTE_ORDERS)
