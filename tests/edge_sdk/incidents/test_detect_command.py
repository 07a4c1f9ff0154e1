import json

import numpy as np

from bench.data.dataset import Dataset
from bench.data.sensors import WRITERS, port_scan
from bench.simulation import Setup, federate
from bench.ward import WARD_BUNDLE, write_conn_log
from coordinator.training.plan import Plan
from edge_sdk import Detector, read_flows
from edge_sdk.flows import FLOWS, read_labelled
from edge_sdk.incidents.in_files import incidents_in
from edge_sdk.incidents.triage import SitePolicy, Triage
from tests.edge_sdk.incidents.scripted import calls, merged
from tests.gateways import START, configure, write_model
from tests.samples import TABLE, table, train


def test_detect_prints_one_eve_line_per_incident(fedward, tmp_path):
    write_conn_log(port_scan(300, START), tmp_path / "conn.log")
    result = fedward("detect", tmp_path / "conn.log", "--model", write_model(tmp_path / "m.fwb"))
    (line,) = map(json.loads, result.stdout.splitlines())
    assert line["timestamp"].startswith("2026-05-28T20:26:40.0")
    assert (line["event_type"], line["src_ip"]) == ("alert", "10.20.9.9")
    assert line["alert"]["signature"] == "fedward intrusion: scan"
    assert line["fedward"]["reason"].startswith(
        "10.20.9.9 opened 300 flagged flows to 10.20.0.13 on 300 "
    )
    assert result.stderr == "1 incident in 300 flows\n  10.20.9.9  high      scan\n"

    settings = configure(tmp_path, '[[allow]]\nreason = "audit"\nhost = "10.20.9.9"')
    arguments = "--model", tmp_path / "m.fwb", "--settings", settings
    result = fedward("detect", tmp_path / "conn.log", *arguments)
    assert not result.stdout
    assert f"{line['fedward']['flows']} flagged flows not reported: audit" in result.stderr


def test_detect_refuses_a_detector_of_tables(fedward, tmp_path):
    model = write_model(tmp_path / "m.fwb", train(TABLE, table(), steps=1)[0])
    assert "fedward score" in fedward("detect", "-", "--model", model, status=1, input="").stderr


def test_a_federated_detector_acts_alike_on_every_sensors_format(shared, tmp_path):
    files = sorted((shared / "data/iot-23").glob("*.gz"))
    bundle = federate(Dataset.read(files, None), Plan(rounds=3), Setup(gateways=3)).bundle
    _, flows = read_labelled([next(file for file in files if "34-1" in file.name)])
    flows = {name: column[:6000] for name, column in flows.items()}
    outcomes = []
    for write in WRITERS.values():
        write(flows, log := tmp_path / "log")
        detector = Detector.from_bytes(bundle)
        actions = np.concatenate([detector.score(each).actions for each in read_flows(log, FLOWS)])
        found = incidents_in([log], detector, Triage(SitePolicy()))
        outcomes.append((actions.tolist(), {(i.host, i.action) for i in found}))
    assert {"benign", "intrusion"} <= set(outcomes[0][0])
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_detect_keeps_its_baseline_and_ends_with_the_worst_device(fedward, tmp_path):
    def detect(*batches, status=0):
        write_conn_log(merged(*batches), tmp_path / "conn.log")
        options = "--model", WARD_BUNDLE, "--baseline", tmp_path / "baseline"
        return fedward("detect", tmp_path / "conn.log", *options, status=status).stderr

    assert detect(calls(120, START - 110_000, 900)) == "0 incidents in 120 flows\n"
    change, scan = calls(1, START, dst_port=443), port_scan(300, START + 9)
    assert detect(change, scan).splitlines()[1:] == [
        "  10.20.9.9  high      scan",
        "  10.20.1.1  low       change",
    ]
    assert detect(calls(1, START + 900, dst_port=443)).startswith("0 incidents")
    (tmp_path / "baseline").write_bytes(b"?")
    assert "baseline is damaged" in detect(change, status=1)
