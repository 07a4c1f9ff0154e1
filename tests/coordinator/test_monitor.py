from bench.data import history
from bench.demo import synthetic_coordinator
from coordinator.fleet.presence import PresenceTable
from coordinator.fleet.sessions import Presence
from coordinator.releases.monitor import FleetMonitor
from coordinator.service import Service
from coordinator.store.records import Roll
from edge_sdk.protocol.messages import HeartbeatStatus
from tests.gateways import until


def test_incidents_and_device_time_count_per_release_and_outlast_a_restart(tmp_path):
    with synthetic_coordinator(tmp_path) as service:
        history.add_training(service, rounds=1, releases=2, observations=0)
        table = PresenceTable(0, Roll())
        monitor = FleetMonitor(table, service.database, 0)
        # The gateway restarts after 20 s, and is offline from 30 s.
        for now, incidents, online in (0, 50, True), (10, 53, True), (20, 1, True), (30, 1, False):
            status = HeartbeatStatus(incidents=incidents, devices=7)
            table.update({"icu": Presence((1, 2), False, online, 0, (1, 2), status=status)}, now)
            monitor.count()
        counted = monitor.record
        assert (counted.release, counted.incidents, counted.device_seconds) == (2, 4, 140)
        service.monitor = FleetMonitor(service.presence, service.database, 0)
        service.monitor.record = counted

    with Service(service.settings) as again:
        assert again.monitor.record == counted
        again.rollout.roll_back()
        until(lambda: again.monitor.record.release == 3)
        assert again.monitor.record.incidents == 0
