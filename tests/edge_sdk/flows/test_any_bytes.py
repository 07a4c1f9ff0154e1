"""Whatever a file holds, a reader gives valid flows or one clear line."""

import json
import warnings

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from edge_sdk.errors import InputError
from edge_sdk.flows import read_flows
from edge_sdk.flows._text_reader import TextReader
from edge_sdk.flows.problems import Tally
from tests.edge_sdk.flows import samples
from tests.edge_sdk.flows.samples import ZEEK_HEADER, ethernet, pcap, pcapng, rows_of, zeek_rows

PACKETS = [
    ethernet(samples.tcp("10.0.0.1", 40000, "10.0.0.2", 80, samples.SYN)),
    ethernet(b"\0\1\x08\0" + samples.udp("10.0.0.2", 53, "10.0.0.1", 40000), b"\x81\0"),
    ethernet(bytes.fromhex("60000000 0010 2c40") + bytes(32) + b"\x3a" + bytes(15), b"\x86\xdd"),
]
EVE = {
    "event_type": "flow", "proto": "ICMP", "src_ip": "10.0.0.1", "dest_ip": "::1", "icmp_type": 8,
    "flow": {"start": "2024-01-31T12:00:00.5+0100", "end": "2024-01-31T12:00:01+0100"},
}  # fmt: skip
SEEDS = [
    pcap(enumerate(PACKETS), 1),
    pcapng([(0, n, packet) for n, packet in enumerate(PACKETS)], (1,)),
    (ZEEK_HEADER + zeek_rows(range(3))).encode(),
    f"{json.dumps(EVE)}\n".encode() * 2,
    b"ts,td,pr,sa,sp,da,dp,ipkt,ibyt\n2024-01-31 12:00:00,1,ICMP,::1,0,::2,3.1,1,40\n"
    b"2024-01-31 12:00:00,1,6,::2,80,::1,9,1,40\n",
    b'port;bytes;note;label\n80;1,5;"a;b";normal\n0x50;1.200;-;DoS\n',
]


def check(path):
    """Also the target of tests/edge_sdk/flows/fuzz.py."""
    said = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            batches = list(read_flows(path, on_problem=said.append))
        except InputError as error:
            batches, said = [], [error]
    assert all(str(line).isprintable() for line in said), said
    for batch in batches:
        assert len({len(column) for column in batch.values()}) == 1
        if "src_ip" in batch and "ts" in batch:
            assert np.isfinite(batch["ts"]).all()
            for name in "duration", "src_packets", "dst_packets", "src_bytes", "dst_bytes":
                assert (np.isfinite(batch[name]) & (batch[name] >= 0)).all(), name
            for name in "src_port", "dst_port":
                assert ((batch[name] >= 0) & (batch[name] <= 65535)).all()


@settings(max_examples=400)
@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 4), st.binary(max_size=4)), max_size=4),
)
@example(seed=SEEDS[3], edits=[(126, 0, b"0")])  # numpy once took this time's tail for a zone.
def test_a_mutated_file_never_crashes_a_reader(tmp_path_factory, seed, edits):
    data = bytearray(seed)
    for place, length, replacement in edits:
        data[place % len(seed) : place % len(seed) + length] = replacement
    path = tmp_path_factory.getbasetemp() / "mutated"
    path.write_bytes(data)
    check(path)


@given(st.sets(st.integers(1, 14)))
def test_flows_are_the_same_wherever_the_blocks_end(cuts):
    lines = (ZEEK_HEADER + zeek_rows(range(5)) + "broken\n\n" + zeek_rows(range(5))).splitlines(
        True
    )

    def fed(ends):
        tally = Tally("log", print)
        reader = TextReader(tally, None)
        texts = ["".join(lines[a:b]) for a, b in zip([0, *ends], [*ends, None], strict=True)]
        return rows_of(batch for text in texts for batch in reader.feed(text)), tally.first

    assert fed(sorted(cuts)) == fed([])
