"""A real `Service` on its embedded broker, with gateways that are threads."""

from contextlib import ExitStack
from functools import cache

import numpy as np
from msgspec.structs import replace

from bench.ward import ward_flows
from coordinator.pki.enrolment import CertificateAuthority, read_requests, write_request
from coordinator.service import Service
from coordinator.settings import load_settings
from coordinator.store.records import ReleaseRecord
from coordinator.web.app import serving
from coordinator.web.client import ask
from edge_sdk.detect.bundle import Model
from edge_sdk.devices import sketch
from edge_sdk.features.extract import Extractor
from edge_sdk.flows import FLOWS
from edge_sdk.learn.observation import Unobserved
from edge_sdk.learn.site import Site
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.messages import LABELS
from edge_sdk.protocol.tasks import Contribution
from edge_sdk.service.key_files import load_identity
from edge_sdk.storage import FileStore
from edge_sdk.trust.bundle_file import open_release
from tests.brokers import free_ports, wait_until

THREE = ("a", "b", "c")


@cache
def rows(seed):
    ward = ward_flows(3000, seed)
    return Extractor(FLOWS).extract(ward).cells, ward["label"]


class ThreadGateway:
    """Stands in for a gateway. `answer` may be replaced."""

    def __init__(self, fleet, name, **options):
        self.answer = Site(FLOWS, *rows(ord(name)), **options).work
        self.unobserved, self.releases, self.labels_mark = Unobserved(), [], 0
        self.facts = []
        identity = load_identity(fleet.folder / "keys" / name, "gateway")
        self.participant = Participant(
            identity,
            fleet.service.broker,
            work=self._work,
            on_release=lambda bundle: self.releases.append(
                open_release(bundle, identity.authority)
            ),
            store=FileStore(fleet.folder / f"{name}.json"),
            heartbeat_s=0.5,
        )
        self.running = ExitStack()

    def _work(self, task):
        if task.kind == sketch.SKETCH:
            return Contribution(sketch.marks_of(self.facts, b""))
        if task.kind == LABELS:
            return Contribution(np.array([self.labels_mark]))
        return (self.unobserved.work if task.kind == "observe" else self.answer)(task)

    @property
    def release(self):
        return self.releases[-1].id if self.releases else None


class Fleet(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.gateways, self._ports = folder, {}, free_ports(2)
        self.coordinator = self.enter_context(ExitStack())
        if not (folder / "keys").exists():
            authority = CertificateAuthority.create("test", folder / "keys/authority")
            authority.open_epoch(folder / "keys/coordinator")
            asked = [write_request(name, folder / "keys" / name)[0] for name in "abcdef"]
            authority.certify(read_requests(asked, authority.authority), "gateway", replace=False)

    def start(self, *, schedule="", more="", rounds=4, steps=60):
        """Start the coordinator, or start it again."""
        self.coordinator.close()
        self.toml = self.folder / "coordinator.toml"
        self.toml.write_text(
            f"[web]\nport = {self._ports[0]}\n[broker]\nport = {self._ports[1]}\n"
            f"[schedule]\nretry_s = 0.3\n{schedule}\n"
            f"[training]\nrounds = {rounds}\nlocal.steps = {steps}\n{more}"
        )
        self.service = self.coordinator.enter_context(Service(load_settings(self.toml)))
        self.coordinator.enter_context(serving(self.service))
        return self

    def join(self, names=THREE, *, answer=None, **options):
        for name in names:
            gateway = self.gateways[name] = ThreadGateway(self, name, **options)
            gateway.answer = answer or gateway.answer
            self.enter_context(gateway.running).enter_context(gateway.participant)
        self.until(lambda: set(names) <= set(self.service.presence.ready()))
        return self

    def get(self, path):
        return ask(self.service.settings, "GET", path)

    def post(self, path):
        return ask(self.service.settings, "POST", path)

    def until(self, condition):
        try:
            return wait_until(condition, 120)
        except AssertionError:
            raise AssertionError(f"waited in vain: {self.get('status')}") from None

    def all_run(self, number, epoch=1):
        self.until(lambda: {it.release for it in self.gateways.values()} == {(epoch, number)})
        self.until(lambda: not self.get("status")["behind"])

    def offer(self):
        """A candidate that has passed the gate, with other bytes than any before."""
        state, rollout = self.service.database, self.service.rollout
        live, number = state.release("live"), state.next_id(ReleaseRecord)
        model = Model.decode(state.model(live))
        model = replace(model, faithfulness_floor=number / 1000)
        with rollout.lock, state.change() as changes:
            candidate = replace(live, number=number, model_of=number, state="waiting")
            rollout.offer(changes, candidate, model.encode())
