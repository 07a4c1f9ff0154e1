"""Watches a real coordinator's memory over many rounds."""

from contextlib import ExitStack

from bench.harness.memory_limit import megabytes
from bench.ward import ward_flows
from edge_sdk.features.extract import Extractor
from edge_sdk.flows import FLOWS
from edge_sdk.learn.site import Site
from edge_sdk.mqtt.broker import Broker
from edge_sdk.mqtt.participant import Participant
from edge_sdk.service.key_files import load_identity
from tests.faults.processes import ProcessFleet


def memory_over(fleet: ProcessFleet, rounds: int) -> dict[str, float]:
    """The coordinator's resident megabytes after each fifth of a run, with gateways as threads."""
    fleet.configure(
        f"[schedule]\nretry_s = 0.5\n[training]\nrounds = {2 * rounds}\nlocal.steps = 1"
    )
    fleet.start("broker", "coordinator")
    broker, resident = Broker.parse(f"mqtt://127.0.0.1:{fleet.port}"), {}
    with ExitStack() as stack:
        for seed, name in enumerate(fleet.gateways):
            ward = ward_flows(2000, seed)
            site = Site(FLOWS, Extractor(FLOWS).extract(ward).cells, ward["label"])
            identity = load_identity(fleet.folder / "keys" / name, "gateway")
            stack.enter_context(
                Participant(identity, broker, work=site.work, on_release=lambda _: None)
            )
        for fifth in range(1, 6):
            _wait_for_round(fleet, done := rounds * fifth // 5)
            pid = fleet.processes["coordinator"].pid
            resident[f"after_{done}_rounds"] = megabytes(pid, "VmRSS")
    return resident


def _wait_for_round(fleet: ProcessFleet, number: int) -> None:
    fleet.until(f"round {number}", lambda: fleet.api(f"rounds/{number + 1}"), 60 + number)
