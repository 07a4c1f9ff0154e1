"""`fedward fleet`, and fleets that run from the folders that it writes."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from bench.fleet import LocalRounds
from edge_sdk.errors import InputError
from edge_sdk.mqtt.broker import broker_of
from edge_sdk.mqtt.connection import Connection
from edge_sdk.mqtt.participant import Participant
from edge_sdk.service import key_files
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.service.key_files import load_identity, load_revocations
from edge_sdk.storage import FileStore
from tests.brokers import find, free_ports, mosquitto, wait_until
from tests.commands import fleet
from tests.edge_sdk.protocol.fleets import assert_exact, task, worker
from tests.gateways import FEDWARD

KEYS = Path("keys")


@pytest.fixture(autouse=True)
def ward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fleet("create", "ward")
    fleet("request", "a", "b", "c")
    fleet("certify", "keys")


def test_three_commands_give_folders_that_load_and_keep_secrets_private():
    identities = [load_identity(KEYS / name, "gateway") for name in "abc"]
    assert [each.name for each in identities] == ["a", "b", "c"]
    for source in ("authority", "authority/authority.pub", "a", "a/a.certificate"):
        assert key_files.load_authority_key(KEYS / source) == identities[0].authority
    for path in KEYS.glob("*/*"):
        assert ("secret" in json.loads(path.read_text())) == (path.suffix == ".key")
        assert path.suffix != ".key" or path.stat().st_mode & 0o077 == 0


def test_only_requests_and_certificates_need_to_be_copied():
    fleet("request", "far", "--out", "gateway")
    fleet("request", "coordinator", "--out", "host")
    Path("inbox").mkdir()
    for request in ("gateway/far.request", "host/coordinator.request"):
        # As a Windows editor would save it.
        Path("inbox", Path(request).name).write_text(Path(request).read_text(), "utf-16")
    fleet("certify", "inbox")
    fleet("epoch", "--request", "inbox/coordinator.request")
    shutil.copy("inbox/far.certificate", "gateway")
    shutil.copy("inbox/coordinator.certificate", "host")
    assert load_identity(Path("gateway"), "gateway").name == "far"
    assert load_identity(Path("host"), "coordinator").epoch == 2


def test_repeating_a_step_changes_no_key():
    before = load_identity(KEYS / "a", "gateway").certificate
    fleet("request", "a")
    fleet("certify", "keys")
    assert load_identity(KEYS / "a", "gateway").certificate == before
    with pytest.raises(InputError, match="already holds an authority"):
        fleet("create", "ward")


def test_revoking_reaches_the_coordinators_folder_and_the_list():
    fleet("revoke", "b")
    revoked = load_identity(KEYS / "b", "gateway").certificate.fingerprint
    assert load_revocations(KEYS / "coordinator").fingerprints == (revoked,)
    fleet("certify", "keys")
    states = [line.split()[7] for line in fleet("list").splitlines()[2:]]
    assert states == ["certified", "revoked", "certified"]
    with pytest.raises(InputError, match="keys of b are revoked"):
        fleet("certify", "keys/b/b.request")


def test_a_name_in_use_is_replaced_only_on_request_and_nothing_is_half_done():
    fleet("request", "a", "--out", "new/a")
    fleet("request", "0", "--out", "new/0")
    with pytest.raises(InputError, match="another key is certified as a"):
        fleet("certify", "new")
    assert len(fleet("list").splitlines()) == 5
    fleet("certify", "new", "--replace")
    old, new = (load_identity(Path(root, "a"), "gateway") for root in ("keys", "new"))
    assert new.epoch > old.epoch
    assert load_revocations(Path("new/a")).fingerprints == (old.certificate.fingerprint,)


def test_a_new_epoch_revokes_the_old_key():
    old = load_identity(KEYS / "coordinator", "coordinator")
    assert "mosquitto" not in fleet("epoch")
    assert load_identity(KEYS / "coordinator", "coordinator").epoch == 2
    assert load_revocations(KEYS / "coordinator").fingerprints == (old.certificate.fingerprint,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["request", "../a"], "cannot be a name"),
        (["request", "authority"], "is the authority's folder"),
        (["request", "z", "--out", "keys/a"], "holds the keys of a"),
        (["certify", "keys/a/private.key"], "'fedward private key' file, not a 'fedward request'"),
        (["certify", "absent"], "absent: No such file"),
        (["certify", "keys/authority"], "holds no .request file"),
        (["revoke", "z"], "z has no certificate in force"),
        (["epoch", "--coordinator", "keys/a"], "not this fleet's coordinator's"),
        (["epoch", "--request", "keys/a/a.request"], "not from the coordinator"),
        (["create", "other", "--authority", "other"], "not this fleet's coordinator's"),
        (["list", "--authority", "absent"], "no authority here"),
        (["mosquitto", "host,DNS:other"], "neither a host name"),
    ],
)
def test_a_usage_mistake_gets_one_clear_line(arguments, message):
    with pytest.raises(InputError, match=message):
        fleet(*arguments)


def test_a_key_folder_that_cannot_be_used_says_why():
    def refusal(name, role="gateway"):
        with pytest.raises(InputError) as raised:
            load_identity(KEYS / name, role)
        return str(raised.value)

    assert "a is not a coordinator" in refusal("a", "coordinator")
    assert "fedward fleet request" in refusal("absent")
    fleet("request", "d")
    assert "no certificate here yet" in refusal("d")
    shutil.copy("keys/a/a.certificate", "keys/d")
    assert "certifies another key" in refusal("d")
    (KEYS / "a/private.key").write_bytes(b"")
    assert "private.key: not an intact" in refusal("a")
    fleet("create", "ward", "--authority", "other", "--coordinator", "others")
    fleet("revoke", "coordinator", "--authority", "other")
    shutil.copy("other/revocations", "keys/b")
    assert "revocations: the revocation list is not from this fleet" in refusal("b")


def test_a_failed_write_leaves_the_old_value(tmp_path, monkeypatch):
    store = FileStore(KEYS / "a/state")
    assert store.load() is None
    store.save(b"old")

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        store.save(b"new")
    assert store.load() == b"old"
    assert not list((KEYS / "a").glob(".*"))


@pytest.fixture
def secured(require):
    """The URLs of a mosquitto that runs the generated configuration."""
    require(find("mosquitto") and find("openssl"), "mosquitto or openssl is not installed")
    port, websocket_port = free_ports(2)
    fleet("request", "gone")
    fleet("certify", "keys")
    fleet("revoke", "gone")
    fleet("mosquitto", "127.0.0.1", "--port", port, "--websocket-port", websocket_port)
    for folder in KEYS.iterdir():
        shutil.copy("broker/broker-ca.crt", folder)
    with mosquitto(Path("broker"), port):
        yield {"mqtts": f"mqtts://127.0.0.1:{port}", "wss": f"wss://127.0.0.1:{websocket_port}"}


def party(name, url):
    identity = load_identity(KEYS / name, name if name == "coordinator" else "gateway")
    return identity, broker_of(url, KEYS / name, identity)


@pytest.mark.parametrize("scheme", ["mqtts", "wss"])
def test_a_fleet_runs_on_the_generated_mosquitto(secured, scheme):
    with ExitStack() as stack:
        rounds = stack.enter_context(LocalRounds(*party("coordinator", secured[scheme])))
        rounds.wait_for_broker(timeout_s=30)
        for name in "abc":
            store = FileStore(KEYS / name / "state")
            settings = {"work": worker(name), "on_release": print, "store": store}
            stack.enter_context(Participant(*party(name, secured[scheme]), **settings))
        assert rounds.wait_for_gateways("abc") == []
        assert_exact(rounds.run(task(3, bytes(65_000), 20_000), "abc", deadline_s=30).groups[0])


def test_the_generated_mosquitto_refuses_the_revoked_and_tls_refuses_another_broker(secured):
    identity, broker = party("a", secured["mqtts"])
    for credentials, problem in [
        (party("gone", secured["mqtts"]), "Not authorized"),
        ((identity, replace(broker, username=None)), "Not authorized"),
        ((identity, replace(broker, ca_file=None)), "certificate verify failed"),
    ]:
        with Participant(*credentials, work=print, on_release=print) as gateway:
            wait_until(lambda: problem in gateway.problem)  # noqa: B023
    identity, broker = party("coordinator", secured["mqtts"])
    with LocalRounds(identity, replace(broker, ca_file=None)) as rounds:
        wait_until(lambda: "copy the fleet's broker-ca.crt" in rounds.problem)


def test_each_change_of_keys_rewrites_the_brokers_logins_or_says_how_to(require):
    require(find("openssl"), "openssl is not installed")
    fleet("mosquitto", "127.0.0.1")
    fleet("request", "d")
    passwords = Path("broker/passwords")
    for change in ["certify", "keys"], ["invite", "e"], ["revoke", "a"], ["epoch"]:
        before = passwords.read_text()
        assert "reload mosquitto" in fleet(*change)
        assert passwords.read_text() != before
    shutil.rmtree("broker")
    assert "repeat `fedward fleet mosquitto`" in fleet("revoke", "b")


def test_mosquittos_options_are_remembered_and_its_secrets_are_not_world_readable(require):
    def files():
        return {path.name: path.read_text() for path in Path("elsewhere").iterdir()}

    require(find("openssl"), "openssl is not installed")
    options = "--listen", "127.0.0.2", "--port", 8884, "--websocket-port", 4443
    fleet("mosquitto", "localhost", "--out", "elsewhere", *options)
    first = files()
    Path("elsewhere/server.key").chmod(0o640)
    fleet("mosquitto")
    assert files() == first
    for secret in ("server.key", "passwords"):
        assert Path("elsewhere", secret).stat().st_mode & 0o777 == 0o640
    (KEYS / "authority/broker.json").unlink()  # as version 0.1.0 left the folder
    fleet("mosquitto", "localhost", "--out", "elsewhere")
    assert files()["mosquitto.conf"] == first["mosquitto.conf"]
    fleet("mosquitto", "--websocket-port", 0)
    assert re.findall("listener .*", files()["mosquitto.conf"]) == ["listener 8884 127.0.0.2"]


def test_the_generated_acl_confines_a_gateway_to_its_own_topics(secured):
    heard = {"coordinator": [], "a": []}
    with EventLoop() as loop, ExitStack() as stack:
        links = {}
        for name, inbox in heard.items():
            callbacks = {"on_connect": time.time, "on_tick": time.time, "on_message": inbox.append}
            link = links[name] = Connection(
                loop, party(name, secured["mqtts"])[1], name, ["#"], **callbacks
            )
            loop.call(link.open)
            stack.callback(loop.call, link.close)
        wait_until(lambda: all(link.connected for link in links.values()))
        for name, topic in [
            *(("a", topic) for topic in ("up/b", "down/a", "all", "up/a")),
            *(("coordinator", topic) for topic in ("down/b", "down/a")),
        ]:
            loop.call(
                lambda n=name, t=topic: links[n].send(f"fedward/ward/{t}", f"{n} {t}".encode())
            )
        wait_until(
            lambda: b"a up/a" in heard["coordinator"] and b"coordinator down/a" in heard["a"]
        )
    assert heard == {"coordinator": [b"a up/a"], "a": [b"coordinator down/a"]}


def test_the_password_is_never_sent_without_tls():
    (KEYS / "a/broker-ca.crt").touch()
    assert party("a", "mqtt://127.0.0.1")[1].password is None


def test_a_request_asks_what_to_share_only_on_a_terminal_and_only_once():
    def on_a_terminal(typed):
        ours, theirs = os.openpty()
        os.write(ours, typed)
        program = [FEDWARD, "fleet", "request", "d"]
        subprocess.run(program, stdin=theirs, stdout=theirs, stderr=theirs, timeout=60, check=True)
        shown = os.read(ours, 10_000).decode()
        os.close(ours)
        os.close(theirs)
        return "What may the fleet" in shown, key_files.load_sharing(KEYS / "d")

    assert key_files.load_sharing(KEYS / "a") == "counts"
    assert on_a_terminal(b"Pseudonymous\ny\n") == (True, "pseudonymous")
    assert on_a_terminal(b"") == (False, "pseudonymous")
    fleet("request", "d", "--share", "full")
    assert key_files.load_sharing(KEYS / "d") == "full"
    assert [key_files.load_sharing_file(KEYS / name).device_types for name in "ad"] == [False, True]
    fleet("request", "d", "--no-device-types")
    assert key_files.load_sharing_file(KEYS / "d") == key_files.SharingFile("full", False)


def test_gateways_have_a_secret_in_common_that_the_coordinator_lacks():
    a, b, none = (key_files.load_fleet_secret(KEYS / name) for name in ("a", "b", "coordinator"))
    assert (a, len(a), none) == (b, 32, b"")
