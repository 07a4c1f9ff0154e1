"""Zeek's conventions for ports and direction, which canonical flows follow for every sensor."""

# The ports of the protocols that Zeek analyses by default, which it takes for a server's.
SERVER_PORTS = {
    "tcp": frozenset({
        21, 22, 25, 53, 80, 81, 88, 135, 139, 389, 443, 445, 502, 563, 585, 587, 614, 631, 636,
        989, 990, 992, 993, 995, 1080, 1434, 1883, 2811, 3128, 3268, 3306, 3389, 5222, 5223,
        5269, 5432, 6379, 6666, 6667, 6668, 6669, 8000, 8080, 8888, 20000,
        # DICOM, HL7 and MQTT over TLS, which Zeek does not list.
        104, 2575, 2762, 8883, 11112,
    }),
    "udp": frozenset({
        53, 67, 88, 123, 137, 161, 162, 389, 443, 514, 1812, 2123, 2152, 3389, 3544, 4011, 4789,
        5060, 5072, 5353, 5355, 6081, 20000,
    }),
}  # fmt: skip

# An ICMP flow's ports are its type, then the type that answers it or, if none does, its code.
ICMP_REQUESTS = {8: 0, 10: 9, 13: 14, 15: 16, 17: 18}
ICMP6_REQUESTS = {128: 129, 130: 131, 133: 134, 135: 136, 139: 140, 144: 145}
ICMP_COUNTERPARTS = {
    one: other
    for pair in (ICMP_REQUESTS | ICMP6_REQUESTS).items()
    for one, other in (pair, pair[::-1])
}


def sent_by_server(proto: str, src_port: int, dst_port: int) -> bool:
    """Whether the ports alone say that the first packet seen was a reply."""
    servers = SERVER_PORTS.get(proto, ())
    return src_port in servers and dst_port not in servers
