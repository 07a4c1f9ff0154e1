from tests.commands import bench


def test_real_devices_are_quiet_and_attacks_on_them_are_caught(shared):
    learn = shared / "field/lsif/learn"
    days = learn / "2019-07-03.pcap.gz", learn / "2019-07-04.pcap.gz"
    results = bench("field", *days)

    ours = results["fedward"]
    assert (len(ours["by_device"]), results["standing_findings"]) == (5, 0)
    assert ours["false_incidents_per_device_day"] < 1  # after only a day of learning
    assert ours["attacks_medium_or_above"] >= 0.95
    for other in "detector_alone", "baseline_alone", "isolation_forest":
        assert results[other]["attacks_as_intrusions"] < ours["attacks_as_intrusions"] - 0.2
