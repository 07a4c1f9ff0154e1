import pytest

from bench.benchmarks.sites import FleetStudy
from bench.harness.captures import Capture
from bench.ward import WARD_BUNDLE
from edge_sdk import Detector, InputError


@pytest.fixture(scope="module")
def days(shared):
    return [Capture.read(shared / f"field/lsif/learn/2019-07-0{day}.pcap.gz") for day in (3, 4)]


@pytest.fixture(autouse=True)
def ready_made_release(monkeypatch):
    """Training one would take many times as long as the rest."""
    model = Detector.load(WARD_BUNDLE).scorer.model
    monkeypatch.setattr(FleetStudy, "_others_release", lambda *_: model)


def test_the_fleets_sketch_guards_a_real_device_on_its_first_day(days):
    earlier, later = days
    for device in "192.168.1.102", "192.168.1.106":
        later = later.of(device, present=False)
    study = FleetStudy(earlier, later, seed=0)
    known, unknown = map(study.run, ("new_device", "new_device_without_sketch"))
    assert known["first_days"] == unknown["first_days"] == 3
    assert known["attacks_medium_or_above"] > unknown["attacks_medium_or_above"] + 0.3


def test_too_few_devices_or_too_short_a_capture_is_named(days):
    earlier, later = days
    with pytest.raises(InputError, match="a fleet needs"):
        FleetStudy(earlier, later.of("192.168.1.102"), seed=0)
    with pytest.raises(InputError, match="a whole day"):
        FleetStudy(earlier, later.periods(2)[0], seed=0).run("new_device")
