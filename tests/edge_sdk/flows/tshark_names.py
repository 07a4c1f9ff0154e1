"""Compares the names of captures' flows with those that follow from tshark's dissection.

    python -m tests.edge_sdk.flows.tshark_names CAPTURE...

The captures are one stream, in the order given.
"""

import subprocess
import sys
from collections import Counter, defaultdict

from edge_sdk.flows import NameTable
from tests.edge_sdk.flows.samples import read

FIELDS = (
    "frame.time_epoch ip.src ip.dst udp.srcport tcp.srcport dns.flags.response dns.qry.name dns.a "
    "tls.handshake.extensions_server_name http.host"
)
FILTER = (
    "ip && !icmp && (udp.port == 53 || tls.handshake.extensions_server_name || (tcp && http.host))"
)


def compare(captures):
    """For `dst_name` and `query`: how many flows tshark can name, and how many of those agree."""
    answers, sent, table, counts = defaultdict(list), defaultdict(list), NameTable(), Counter()
    for capture in captures:
        command = ["tshark", "-nr", capture, "-Y", FILTER, "-T", "fields"]
        command += [f"-e{field}" for field in FIELDS.split()]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for line in output.lower().splitlines():
            ts, src, dst, udp, tcp, response, query, addresses, sni, host = line.split("\t")
            if response in ("1", "true"):
                for address in addresses.split(","):
                    answers[dst, address].append((float(ts), query))
            elif (name := query or sni or host.partition(":")[0]).strip("0123456789."):
                sent[src, int(udp or tcp), dst, bool(query)].append((float(ts), name))
        for flow in read(capture, names=table)[0]:
            start, stop = flow["ts"] - 1e-3, flow["ts"] + flow["duration"] + 1e-3
            src, dst, is_query = flow["src_ip"], flow["dst_ip"], flow["dst_port"] == 53
            held = [name for ts, name in answers[src, dst] if ts <= start + 2e-3][-1:]
            own = [n for ts, n in sent[src, flow["src_port"], dst, is_query] if start <= ts <= stop]
            expected = {"dst_name": held or ([] if is_query else own), "query": own * is_query}
            for field, names in expected.items():
                if names:
                    counts[field] += 1
                    counts[f"equal {field}"] += flow.get(field) == names[0]
    return counts


if __name__ == "__main__":
    print(dict(compare(sys.argv[1:])))
