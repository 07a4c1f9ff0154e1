from tests.commands import bench


def test_real_malware_is_detected_without_labels(shared):
    capture = shared / "data/iot-23/CTU-IoT-Malware-Capture-8-1.conn.log.labeled.csv.gz"
    table = shared / "data/cic-ddos2019"
    tables = ("--table", table / "train.csv.gz", table / "test.csv.gz")
    results = bench("unlabelled", capture, *tables)

    own = results["own"][str(capture)]
    assert (own["learned_from"], own["malicious_flows"]) == (1308, 8222)
    assert own["malicious_flagged"] >= 0.95
    assert own["first_flagged"] <= 3
    assert own["false_incidents"] == 0
    infected = results["already_infected"][str(capture)]
    assert infected["later_flagged_unscreened"] < 0.5 < infected["later_flagged_screened"]
    (novelty,) = results["novelty"].values()
    assert novelty["auc"] > novelty["isolation_forest_on_logs_auc"] > 0.5
