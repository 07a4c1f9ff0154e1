"""`fedward fleet invite`, `gateway join` and `fleet confirm`, and what an invite cannot do."""

import shutil
import signal
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import time_machine
from msgspec.structs import astuple, replace

from bench.harness.simulated_fleet import SimulatedFleet
from coordinator.pki.enrolment import CertificateAuthority
from coordinator.service import Service
from coordinator.settings import load_settings
from coordinator.store import ledger_audit
from coordinator.store.ledger import Enrolment, Ledger
from coordinator.store.registry import Registry
from coordinator.store.schema import open_database, open_in_memory
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from coordinator.web.app import serving
from coordinator.web.client import ask
from edge_sdk import Gateway
from edge_sdk.errors import InputError
from edge_sdk.mqtt.broker import broker_of
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.member_state import MemberState, VolatileStore
from edge_sdk.service import gateway_settings, key_files
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.service.key_files import load_identity
from edge_sdk.storage import FileStore
from edge_sdk.trust.encoding import encode
from edge_sdk.trust.identity import (
    Authority,
    Identity,
    InviteSignature,
    Keys,
    Trust,
    readable_fingerprint,
)
from edge_sdk.trust.refusal import RefusedError
from edge_sdk.version import VERSION
from tests import fleets
from tests.brokers import find, free_ports, mosquitto, wait_until
from tests.commands import fleet, run
from tests.edge_sdk.protocol.fleets import task, worker
from tests.samples import TABLE

URL = "mqtt://127.0.0.1:1"
DAY_S = 86_400


@pytest.fixture(autouse=True)
def ward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fleet("create", "ward")


def join(name, *options, into=None):
    output = run("gateway", "join", f"{name}.invite", "--into", into or name, *options)
    return output, load_identity(Path(into or name, "keys"), "gateway")


def participant(name, **options):
    settings = gateway_settings.load_settings(f"{name}/gateway.toml").fleet
    identity = load_identity(settings.keys, "gateway")
    broker = broker_of(settings.broker, settings.keys, identity, **settings.tls_files)
    return Participant(identity, broker, **{"work": print, "on_release": len} | options)


def registry(database=None):
    identity = load_identity(Path("keys/coordinator"), "coordinator")
    return Registry(Ledger(database or open_in_memory(), identity), identity)


def export(*certificates):
    """The ledger of a coordinator that enrolled these without any check."""
    Path("forced.db").unlink(missing_ok=True)
    with closing(open_database(Path("forced.db"))) as database:
        identity = load_identity(Path("keys/coordinator"), "coordinator")
        Ledger(database, identity).append(*map(Enrolment, certificates))
    run("ledger", "export", "forced.db", "--out", "ledger.jsonl")
    return "ledger.jsonl"


def joined_twice(name):
    fleet("invite", name, "--broker", URL)
    shutil.copy(f"{name}.invite", "copy.invite")
    return join(name)[1], join("copy")[1]


@pytest.fixture
def running(require):
    """A coordinator on the generated mosquitto, and that broker."""
    require(find("mosquitto") and find("openssl"), "mosquitto or openssl is not installed")
    port, web = free_ports(2)
    fleet("mosquitto", "127.0.0.1", "--port", port)
    shutil.copy("broker/broker-ca.crt", "keys/coordinator")
    Path("coordinator.toml").write_text(
        f'web.port = {web}\nbroker.url = "mqtts://127.0.0.1:{port}"\n'
        "schedule.min_gateways = 999\nschedule.retry_s = 0.5"
    )
    with (
        mosquitto(Path("broker"), port) as broker,
        Service(load_settings(Path("coordinator.toml"))) as service,
        serving(service),
    ):
        yield service, broker


def test_200_gateways_join_after_one_reload_and_train(running):
    service, broker = running
    names = [f"site-{n:03}" for n in range(200)]
    fleet("invite", *names)
    broker.process.send_signal(signal.SIGHUP)
    assert len({join(name)[1].keys.secret for name in names}) == 200
    assert not list(Path().glob("*.invite"))
    sites = [fleets.site(300, seed) for seed in range(4)]
    with ExitStack() as stack:
        shared = {
            "executor": stack.enter_context(ThreadPoolExecutor(1)),
            "loop": stack.enter_context(EventLoop()),
        }
        for n, name in enumerate(names):
            stack.enter_context(participant(name, work=sites[n % 4].work, **shared))
        wait_until(lambda: len(service.presence.ready()) == 200, 120)
        results = []

        def run_round(task, invited, **options):
            results.append(service.rounds.run(task, invited, **options))
            return results[-1]

        federation = Federation(run_round, Plan(rounds=1, per_round=200))
        training = federation.begin(names, TABLE, fleets.CLASSES)
        before = training.weights.copy()
        federation.train(names, training)
    assert sorted(results[-1].participants) == names
    assert not np.array_equal(before, training.weights)


def test_a_joined_gateway_runs_and_is_confirmed_and_then_revoked_with_its_login(running):
    service, broker = running
    fleet("request", "certified")
    fleet("certify", "keys")
    secret = key_files.load_fleet_secret(Path("keys/certified"))
    fleet("invite", "icu")
    assert Path("icu.invite").stat().st_mode & 0o077 == 0
    assert b64encode(secret) not in Path("icu.invite").read_bytes()
    broker.process.send_signal(signal.SIGHUP)
    printed, identity = join("icu", "--share", "pseudonymous")
    key = readable_fingerprint(identity.certificate.sign_key)
    assert "lacks the key that matches" in printed
    assert key in printed
    with Gateway.from_config("icu/gateway.toml"):
        wait_until(lambda: ask(service.settings, "GET", "status")["unconfirmed"] == ["icu"])
        assert ask(service.settings, "GET", "gateways")[0]["version"] == VERSION
    run("ledger", "export", service.settings.database, "--out", "ledger.jsonl")
    assert "Confirmed: icu" in fleet("confirm", "ledger.jsonl")
    assert f"{key}  joined" in fleet("list")
    assert b64encode(secret) not in Path("keys/coordinator/coordinator.certificate").read_bytes()
    with participant("icu", heartbeat_s=0.2) as icu:
        assert wait_until(lambda: icu.fleet_secret) == secret
        wait_until(lambda: not ask(service.settings, "GET", "status")["unconfirmed"])
        fleet("revoke", "icu")
        broker.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Not authorized" in icu.problem)
        wait_until(lambda: service.rounds.gateways()["icu"].revoked)


def test_the_ledger_pins_the_first_key_across_restarts():
    first, second = joined_twice("icu")
    with closing(open_in_memory()) as database:
        registry(database).enrol([first.certificate])
        with pytest.raises(RefusedError, match="another key has already used the invite of icu"):
            registry(database).enrol([second.certificate])
    with pytest.raises(InputError, match="entry 3 is bad: a second key has used the invite"):
        run("ledger", "verify", export(first.certificate, second.certificate))


def test_an_audit_exposes_a_key_that_a_gateway_was_shown_and_the_ledger_lacks():
    first, second = joined_twice("icu")
    audit = ledger_audit.verify(Path(export(first.certificate)), first.authority, {})
    for file, shown in ("honest.json", first), ("deceived.json", second):
        MemberState(first, FileStore(Path(file))).pin([shown.certificate])
    audit.check_pinned_keys(Path("honest.json"))
    with pytest.raises(InputError, match="a key for icu that is not in the ledger"):
        audit.check_pinned_keys(Path("deceived.json"))


def test_peers_refuse_a_second_key_that_a_dishonest_coordinator_admits():
    wired = SimulatedFleet({name: worker(name) for name in "ab"})
    invite, invite_keys = wired.authority.invite("c", int(time.time()) + DAY_S)
    results = []
    for keys in Keys(), Keys():
        certificate = invite.certify(invite_keys, keys)
        wired.identities["c"] = Identity(keys, certificate, wired.authority.public_key)
        wired.workers["c"], wired.stores["c"] = worker("c"), VolatileStore()
        wired.registry.gateways["c"] = certificate
        for name in "abc":
            wired.start_gateway(name)
        wired.wait(3)
        results.append(wired.run(task(3)))
    assert sorted(results[0].participants) == ["a", "b", "c"]
    assert not results[1].groups
    assert "a second key has used the invite of c" in results[1].left_out["a"]


def test_an_invite_certifies_only_a_gateway_of_its_own_name_and_fleet():
    authority = Authority.create("ward")
    trust, (invite, keys) = Trust(authority.public_key, "ward"), authority.invite("icu", 0)
    good = invite.certify(keys, Keys())
    trust.check(good, "gateway")
    foreign, foreign_keys = Authority.create("ward").invite("icu", 0)
    forged = [foreign.certify(foreign_keys, Keys()), invite.certify(Keys(), Keys())]
    for change, presented in (
        ({"name": "other"}, invite),
        ({"role": "coordinator"}, invite),
        ({"epoch": 2}, invite),
        ({"box_key": bytes(32)}, invite),
        ({}, replace(invite, expires=2**33)),
    ):
        draft = replace(good, **change)
        signature = keys.sign("join", "ward", encode(astuple(draft)[:-1]))
        forged.append(replace(draft, signature=InviteSignature(presented, signature)))
    for certificate in forged:
        with pytest.raises(RefusedError, match="not certified"):
            trust.check(certificate, certificate.role)


def test_an_expired_invite_is_refused_and_revoked_but_a_gateway_that_used_one_stays():
    fleet("invite", "early", "late", "unused", "--broker", URL, "--days", 2)
    early, late = (join(name)[1].certificate for name in ("early", "late"))
    with closing(open_in_memory()) as database, closing(open_in_memory()) as emptied:
        registry(database).enrol([early])
        assert "revoked: none" in fleet("confirm", export(early))
        with time_machine.travel(time.time() + 3 * DAY_S):
            registry(database).enrol([early])
            with pytest.raises(RefusedError, match="the invite of late expired"):
                registry(database).enrol([late])
            with pytest.raises(InputError, match="expired at"):
                join("unused")
            assert "revoked: none" in fleet("confirm", "ledger.jsonl")  # exported before the expiry
            assert "revoked: late, unused" in fleet("confirm", export(early))
            fleet("epoch")
            restored = registry(emptied)
            restored.confirm(key_files.load_confirmations(Path("keys/coordinator")))
            restored.enrol([early])
    assert list(restored.gateways) == ["early"]
    assert late.fingerprint in key_files.load_revocations(Path("keys/coordinator")).fingerprints


def test_the_secret_goes_to_one_key_per_invite_and_only_from_the_authority():
    first, second = joined_twice("icu")
    fleet("confirm", export(first.certificate))
    with pytest.raises(InputError, match="its invite was used twice"):
        fleet("confirm", export(second.certificate))
    (genuine,) = CertificateAuthority.load(Path("keys/authority")).confirmations.values()
    substitute = Authority.create("ward").seal_fleet_secret(first.certificate)
    with pytest.raises(RefusedError, match="not from this fleet's authority"):
        MemberState(first, VolatileStore()).confirm(replace(genuine, for_gateways=substitute))
    fleet("epoch")
    with pytest.raises(InputError, match="its coordinator's key is revoked"):
        fleet("confirm", "ledger.jsonl")


@pytest.mark.parametrize(
    ("url", "cause"),
    [("mqtt://127.0.0.1:8883", "write mqtts://"), ("mqtts://localhost", "not for localhost")],
)
def test_an_invite_that_could_never_reach_the_fleets_broker_is_refused(require, url, cause):
    require(find("openssl"), "openssl is not installed")
    fleet("mosquitto", "127.0.0.1")
    with pytest.raises(InputError, match=cause):
        fleet("invite", "icu", "--broker", url)
    assert "icu" not in fleet("list")


def test_joining_keeps_a_sites_settings_and_a_retry_keeps_its_keys():
    Path("icu").mkdir()
    Path("icu/gateway.toml").write_text('state = "here"  # a comment\n[limits]\nkeep_days = 5')
    fleet("invite", "icu", "--broker", URL)
    shutil.copy("icu.invite", "copy.invite")
    log = Path('a "quoted" \\ name.log').absolute()
    first = join("icu", "--log", log)[1]
    assert join("copy", "--log", log, into="icu")[1].certificate == first.certificate
    with pytest.raises(InputError, match="icu already has a certificate or an invite"):
        fleet("invite", "new", "icu", "--broker", URL)
    assert "new" not in fleet("list")
    fleet("invite", "icu", "--broker", URL, "--replace")
    assert join("icu")[1].keys.secret != first.keys.secret
    assert (
        first.certificate.fingerprint in key_files.load_revocations(Path("icu/keys")).fingerprints
    )
    settings = gateway_settings.load_settings("icu/gateway.toml")
    assert ([it.log for it in settings.input], settings.limits.keep_days) == ([log], 5)
    fleet("invite", "other", "--broker", URL)
    with pytest.raises(InputError, match="holds the keys of icu"):
        join("other", into="icu")
    assert Path("other.invite").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "as --broker URL"),
        (["a", "--broker", "host"], "not a broker's address"),
        (["a", "../b", "--broker", URL], "cannot be a name"),
        (["Coordinator", "--broker", URL], "cannot be called"),
        (["a", "--broker", "mqtts://localhost", "--ca", "absent"], "cannot be used for TLS"),
    ],
)
def test_a_mistake_writes_no_invite(arguments, message):
    with pytest.raises(InputError, match=message):
        fleet("invite", *arguments)
    assert not list(Path().glob("*.invite"))
