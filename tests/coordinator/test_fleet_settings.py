"""Settings for the whole fleet, from the operator's command to a real gateway's incidents."""

import shutil

import pytest
from msgspec import json

from coordinator.backup import back_up, restore
from coordinator.store.ledger_audit import export, verify
from coordinator.web.client import ask
from edge_sdk.errors import InputError
from edge_sdk.service.key_files import load_identity
from edge_sdk.trust.bundle_file import sign_release
from tests.coordinator.services import Fleet
from tests.edge_sdk.incidents.scripted import calls
from tests.gateways import START, Watched, configure, until, ward_model

SETTINGS = """
[[forbid]]
reason = "no Telnet"
ports = [23]
[[forbid]]
reason = "isolated"
from = "pumps"
[[blocklist]]
file = "bad.txt"
[[allow]]
reason = "a backup"
port = 873
[[maintenance]]
reason = "an update"
hosts = "10.30.0.0/16"
start = 2030-03-01T02:00:00Z
end = 2030-03-01T04:00:00Z
"""
MANY = "".join(f"198.{18 + n % 2}.{n * 7 % 251}.{n % 256}\n" for n in range(20_000))


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.start().post("pause")
        yield fleet


def gateway(fleet, name, more="", limits=""):
    text = f'[fleet]\nbroker = "{fleet.service.broker}"\nkeys = "../keys/{name}"\n{more}\n'
    path = configure(fleet.folder / name, f"{text}[limits]\nheartbeat_s = 0.5\n{limits}")
    signer = load_identity(fleet.folder / "keys/coordinator", "coordinator")
    path.with_name("model.fwb").write_bytes(sign_release(signer, 1, ward_model().encode()))
    return Watched(path)


def publish(fleet, **settings):
    return ask(fleet.service.settings, "POST", "settings", json.encode(settings))


def in_force(gateway):
    return gateway.status().fleet_settings


def protocol_state(gateway):
    return json.decode((gateway._path.parent / "state/fleet.json").read_bytes())


def test_settings_reach_gateways_and_outlast_restarts_and_a_restore(fleet, tmp_path, fedward):
    (tmp_path / "bad.txt").write_text(f"203.0.113.9\nnonsense\n{MANY}")
    (tmp_path / "fleet.toml").write_text(SETTINGS)
    assert fleet.get("settings") is None
    with gateway(fleet, "a") as a, gateway(fleet, "c", "settings = false") as c:
        said = fedward("coordinator", "publish", fleet.toml, tmp_path / "fleet.toml").stderr
        assert "left out 1 line" in said
        assert "no zone or device 'pumps'" in said
        id_ = until(lambda: in_force(a).id)
        assert in_force(a).applied == {"forbid": 1, "blocklist": 1}
        assert "allow: declined 1 (not in `fleet.accept`)" in a.notice("fleet settings").message
        assert "blocklist: applied 1" in fedward("gateway", "status", a._path).stdout

        fleet.start()
        with gateway(fleet, "b", 'accept = ["allow", "maintenance"]'):
            declined = {"a": ["allow", "maintenance", "forbid"], "b": ["forbid"]}
            until(lambda: fleet.get("settings")["declined"] == declined)
        assert (fleet.get("settings")["lacking"], in_force(c).id) == (["c"], "")
    shown = fedward("coordinator", "settings", fleet.toml).stdout
    assert all(text in shown for text in (id_, "20,001 entries", "maintenance at a"))

    back_up(fleet.toml, tmp_path / "backup.zip")
    fleet.coordinator.close()
    with gateway(fleet, "a") as a:  # with no coordinator
        assert in_force(a).id == id_
        a.feed(calls(1, START, dst_ip="203.0.113.9"))
        assert 'the fleet\'s blocklist "bad.txt"' in until(lambda: a.incidents)[0].reason

        before = protocol_state(a)["coordinator"]
        shutil.rmtree(tmp_path / "state")
        restore(fleet.toml, tmp_path / "backup.zip", replace=True)
        fedward("fleet", "epoch", "--request", "keys/coordinator/coordinator.request", cwd=tmp_path)
        fleet.start()
        until(lambda: (now := protocol_state(a))["settings_at"] and now["coordinator"] != before)
        until(lambda: in_force(a).id == id_ and "a" in fleet.get("settings")["declined"])
        assert fleet.get("status")["epoch"] == 2

        assert publish(fleet)["settings"]["blocklist"] == []
        until(lambda: in_force(a).id != id_)
        assert in_force(a).applied == {}
    (tmp_path / "ledger").write_bytes(b"".join(export(fleet.service.settings.database)))
    audit = verify(tmp_path / "ledger", fleet.service.identity.authority, {})
    assert audit.entries["settings"] == 2


def test_a_metered_gateway_waits_and_a_hostile_file_stops_none(fleet):
    with gateway(fleet, "a") as a:
        fleet.service.rounds.registry.set_settings(b"not what a coordinator would publish")
        until(lambda: "cannot be used" in " ".join(a.status().problems))
    with gateway(fleet, "a") as a:
        assert "cannot be used" in a.status().problems[0]
        publish(fleet, blocklist=[{"reason": "a feed", "text": MANY}])
        until(lambda: in_force(a).applied and not a.status().problems)
    with gateway(fleet, "b", limits="link_mb_a_month = 0.1") as b:
        until(lambda: "link budget cannot spare" in " ".join(b.status().problems))
        assert not in_force(b).id


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"assets": "assets.csv"}, "unknown field `assets`"),
        ({"forbid": [{"reason": "r", "ports": [23]}] * 51}, "more than 50 entries"),
        ({"blocklist": [{"reason": "r", "text": "<html>\n<p>"}]}, "holds no address"),
    ],
)
def test_wrong_settings_are_not_published(fleet, settings, cause):
    with pytest.raises(InputError, match=cause):
        publish(fleet, **settings)
    assert fleet.get("settings") is None
