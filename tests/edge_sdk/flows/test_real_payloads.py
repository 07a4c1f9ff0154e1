import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

from edge_sdk.flows import Flow
from edge_sdk.flows.submitted import parse_record
from tests.edge_sdk.flows import messages as made
from tests.edge_sdk.flows.samples import ACK, ip, pcap, pick, read, tcp
from tests.edge_sdk.flows.tshark_names import compare
from tests.gateways import Watched, configure, query, write_model


def test_names_agree_with_tshark_on_a_day_of_real_devices(shared, require):
    require(shutil.which("tshark"), "no tshark")
    counts = compare([shared / "field/lsif/learn/2019-07-01.pcap.gz"])
    for field in "dst_name", "query":
        assert counts[f"equal {field}"] >= 0.99 * counts[field] > 100


def test_a_real_camera_describes_itself_and_that_reads_back(shared, fedward, saved):
    capture, said, said_again = shared / "field/setups/D-LinkCam-1.pcap.gz", [], []
    flows, _ = read(capture, on_announcement=said.append)
    assert ("dhcp", "b0:c5:54:25:5b:0e", "DCS-935L", "udhcp 1.22.1") in {
        (each.source, each.mac, each.host_name, each.vendor_class) for each in said
    }
    assert ("mdns", "DCS-935L") in {(each.source, each.model) for each in said}
    assert {"arp", "ssdp"} < {each.source for each in said}

    printed = fedward("flows", capture).stdout
    again, problems = read(saved(printed), on_announcement=said_again.append)
    assert (said_again, problems) == (said, [])
    assert [Flow(**without_row(each)) for each in again] == [
        Flow(**without_row(each)) for each in flows
    ]
    assert "://" not in printed
    rows, _ = read(capture, payloads=False, on_announcement=pytest.fail)
    assert pick(rows, "ts src_bytes") == pick(flows, "ts src_bytes")
    assert not any("dst_name" in row or "query" in row for row in rows)


def test_printed_flows_give_the_incidents_of_their_capture(shared, fedward, saved, tmp_path):
    def incidents(*arguments):
        return fedward("detect", *arguments, "--model", model).stdout

    model, capture = write_model(tmp_path / "m.fwb"), shared / "field/setups/D-LinkCam-1.pcap.gz"
    scan = shared / "field/plug-scan.pcap.gz"
    printed = saved(fedward("flows", capture, scan).stdout)
    found = incidents(capture, scan)
    assert incidents(printed) == found
    assert "dst_name" in found
    assert "dst_name" not in incidents(capture, scan, "--no-payloads")


def without_row(row):
    return {name: value for name, value in row.items() if name != "row"}


def dicom_with_a_patient():
    """The public DICOM captures end before any patient's data."""
    data = b"\4\0\0\0\0\x20\0\0\0\x1c\1\2" + b"\x10\0\x10\0PN\x12\0QUIGGLEY^ZEBEDIAH "
    segment = tcp("10.0.0.5", 40000, "10.0.0.9", 104, ACK)[20:]
    payloads = made.dicom_association(1), data
    return pcap([(1e9, ip("10.0.0.5", "10.0.0.9", 6, segment + each)) for each in payloads])


def test_no_patient_field_reaches_an_output_or_the_disk(shared, fedward, saved, tmp_path):
    captures = [*shared.glob("field/medical/HL7*"), *shared.glob("sensors/pcap/HL7*")]
    segments = re.findall(
        rb"\r(?:PID|NK1|PV1|AL1|OB[RX]|ORC)\|[ -~]*", b"".join(map(Path.read_bytes, captures))
    )
    fields = set(re.findall(rb"[A-Z][A-Za-z]{4,}|\d{8,}|[\w.]+@[\w.]+", b"|".join(segments)))
    assert {b"MOUSE", b"19281118", b"Penicillin", b"ohtoodles@notdisney.com"} < fields
    fields |= {b"QUIGGLEY", b"ZEBEDIAH", b"sesame"}
    captures += [*shared.glob("sensors/pcap/dicom*"), saved(dicom_with_a_patient())]

    printed = fedward("flows", *captures).stdout
    records = list(map(parse_record, printed.splitlines()))
    applications = {getattr(each, "application", "") for each in records}
    assert {"SENDING_APPLICATION", "SendingApp", "testclient", "CT_2"} < applications
    assert "GODICOM_1_1" in printed

    folder = tmp_path / "gateway"
    with Watched(configure(folder)) as gateway:
        assert all(map(gateway.submit, records))
    detected = fedward("detect", *captures, "--model", folder / "model.fwb")
    outputs = [(printed + detected.stdout + detected.stderr).encode()]
    outputs += [msgspec.json.encode([gateway.incidents, gateway.notices])]
    outputs += [path.read_bytes() for path in (folder / "state").rglob("*") if path.is_file()]
    for (value,) in query(folder, "SELECT value FROM state"):
        outputs += unpacked(value) if isinstance(value, bytes) else []
    assert any(b"CT_2" in each for each in outputs[2:]), "the stored baseline was not searched"
    assert [field for field in fields if any(field in each for each in outputs)] == []


def unpacked(value):
    """Every zlib stream in a stored value."""
    for start in re.finditer(b"\x78", value):
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(value[start.start() :])
