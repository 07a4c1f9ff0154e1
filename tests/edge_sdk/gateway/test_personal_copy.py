"""A gateway's own copy of its release."""

import pytest

from bench.data.sensors import port_scan
from bench.ward import ward_flows, write_conn_log
from edge_sdk import Detector
from tests.gateways import START, Watched, configure, ordinary, until, ward_model, write_model

LABELLED = '[learning]\nlabelled = "labelled"'


def scans_convicted(gateway):
    flows = ward_flows(4000, seed=6)
    (detector,) = gateway._models.ensemble.detectors.values()
    actions = Detector(detector.scorer.model).score(flows).actions
    return (actions[flows["label"] == "scan"] == "intrusion").mean()


def test_a_personalised_copy_replaces_its_own_release_and_no_other(tmp_path):
    flows = ward_flows(8000, seed=5)
    flows["label"][flows["label"] == "scan"] = "benign"
    (tmp_path / "labelled").mkdir()
    write_conn_log(flows, tmp_path / "labelled/conn.log")
    settings = configure(tmp_path, LABELLED)
    with Watched(settings) as gateway:
        assert "fitted release 1 to 16,000" in gateway.notice("personalised").message
        assert (gateway.status().detectors, gateway.status().problems) == ({"personalised": 1}, [])
        assert gateway._models.model("fleet").graph == ward_model().graph
        assert scans_convicted(gateway) < 0.3
    with Watched(settings) as gateway:
        assert gateway.status().detectors == {"personalised": 1}
        gateway._trainer.learn_if_due()
        assert gateway._trainer._process is None

    (tmp_path / "labelled/conn.log").unlink()
    with Watched(settings) as gateway:
        until(lambda: gateway.status().detectors == {"fleet": 1})
        assert scans_convicted(gateway) > 0.8
    assert not list(tmp_path.glob("state/personal*"))


@pytest.mark.parametrize("change", ["release", "damage"])
def test_the_release_runs_where_the_copy_cannot(tmp_path, change):
    settings = configure(tmp_path, "[limits]\ntrains = false")
    with Watched(settings) as gateway:
        models = gateway._models
        assert not models.install_personal("another release", ward_model().encode())
        assert models.install_personal(models.release_digest, ward_model().encode())
    if change == "release":
        write_model(tmp_path / "model.fwb")
    else:
        next(tmp_path.glob("state/personal*")).write_bytes(b"damaged")
    with Watched(settings) as gateway:
        assert gateway.status().detectors == {"fleet": 1}


def test_a_benign_answer_alone_cannot_disable_the_release(tmp_path):
    with Watched(configure(tmp_path, "[limits]\nsample_flows = 24000")) as gateway:
        gateway.feed(ordinary())
        gateway.feed(port_scan(200, START))
        id_ = until(lambda: [it for it in gateway.incidents if it.host == "10.20.9.9"])[0].id
        gateway.ask("answer", id=id_, answer={"verdict": "benign"})
        gateway._trainer.learn_if_due()
        assert gateway._trainer._process.returncode == 0
        assert (gateway.status().detectors, gateway.status().problems) == ({"fleet": 1}, [])
