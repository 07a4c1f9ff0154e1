import json
import shutil
import subprocess
from importlib.metadata import files
from importlib.util import find_spec

import pytest

from edge_sdk.errors import InputError
from edge_sdk.incidents.mud import MudProfile
from edge_sdk.incidents.mud_export import mud_files
from tests.edge_sdk.devices.feeds import OTHER, PUMP, SERVER, flow, said, watch
from tests.edge_sdk.incidents.rule_checks import rulings, site_of

A, B, BROKER, RESOLVER = "10.1.0.5", "10.1.0.6", "10.9.0.2", "10.1.0.1"
URL = "https://maker.example/pump"
LOOK_UP = flow(1, A, to=RESOLVER, port=53, proto="udp", query="cloud.maker.example")
CLOUD = {"dst_name": "cloud.maker.example", "named_by": "dns"}


def profile(from_device, to_device=()):
    def policy(name):
        return {"access-lists": {"access-list": [{"name": name}]}}

    def acl(name, entries):
        aces = [
            {"name": str(n), "matches": matches, "actions": {"forwarding": action}}
            for n, (action, matches) in enumerate(entries)
        ]
        return {"name": name, "type": "ipv4-acl-type", "aces": {"ace": aces}}

    mud = {"mud-url": URL, "from-device-policy": policy("from"), "to-device-policy": policy("to")}
    acls = {"acl": [acl("from", from_device), acl("to", to_device)]}
    return json.dumps({"ietf-mud:mud": mud, "ietf-access-control-list:acls": acls})


def tcp(initiated, **ports):
    ports = {name.replace("_", "-"): {"operator": "eq", "port": n} for name, n in ports.items()}
    return {"tcp": ports | {"ietf-mud:direction-initiated": initiated}}


PROFILE = profile(
    [
        ("drop", {"ipv4": {"destination-ipv4-network": "10.9.9.0/24"}}),
        ("accept", {"eth": {"ethertype": "0x888e"}}),
        (
            "accept",
            {"ipv4": {"ietf-acldns:dst-dnsname": "cloud.maker.example"}}
            | tcp("from-device", destination_port=443),
        ),
        ("accept", {"ietf-mud:mud": {"local-networks": [None]}} | tcp("to-device", source_port=80)),
        (
            "accept",
            {
                "ietf-mud:mud": {"local-networks": [None]},
                "udp": {"destination-port": {"lower-port": 5000, "upper-port": 5010}},
            },
        ),
        ("accept", {"ietf-mud:mud": {"same-manufacturer": [None]}, "icmp": {"type": 8}}),
    ],
    [
        (
            "accept",
            {"ietf-mud:mud": {"my-controller": [None]}} | tcp("to-device", destination_port=80),
        ),
        ("accept", tcp("from-device", source_port=443)),
    ],
)


def held_to(folder, text, hosts=f'["{A}", "10.1.0.8"]'):
    (folder / "pump.json").write_text(text)
    return site_of(folder, f'[mud]\nfile = "pump.json"\nhosts = {hosts}\ncontrollers = "{BROKER}"')


@pytest.mark.parametrize(
    ("record", "permitted"),
    [
        (flow(2, A, port=443, **CLOUD), True),
        (flow(2, A, port=444, **CLOUD), False),
        (flow(2, A, port=443), False),
        (flow(2, A, port=443, dst_name="cloud.maker.example", named_by="tls"), False),
        (flow(2, A, port=443, dst_name="other.example", named_by="dns"), False),
        (flow(2, A, to=B, port=5010, proto="udp"), True),
        (flow(2, A, to=B, port=5011, proto="udp"), False),
        (flow(2, A, to="10.9.9.9", port=5010, proto="udp"), False),
        (flow(2, A, port=5010, proto="udp"), False),
        (flow(2, A, to=RESOLVER, port=123, proto="udp"), True),
        (flow(2, A, port=53, proto="udp"), False),
        (flow(2, A, to=B, src_port=80, port=22), False),
        (flow(2, A, to=B, src_port=8, port=0, proto="icmp"), False),
        (flow(2, BROKER, to=A, port=80), True),
        (flow(2, B, to=A, port=80), False),
        (flow(2, B, to=A, src_port=443, port=22), False),
        (flow(2, B, port=22), True),
    ],
)
def test_a_device_is_held_to_its_profile_while_it_is_still_learned(tmp_path, record, permitted):
    found = rulings(held_to(tmp_path, PROFILE), [LOOK_UP, record])
    assert found == ["", "" if permitted else "pump.json"]


def test_a_feed_with_no_names_is_held_to_the_ports(tmp_path):
    records = [flow(1, A, port=443), flow(2, A, port=444)]
    assert rulings(held_to(tmp_path, PROFILE), records) == ["", "pump.json"]


def test_a_missed_look_up_is_no_violation_at_the_same_server(tmp_path):
    records = [LOOK_UP, flow(2, A, port=443, **CLOUD), flow(3, A, port=443)]
    assert rulings(held_to(tmp_path, PROFILE), records) == ["", "", ""]


def test_a_device_that_announces_the_url_is_bound_but_is_no_peer_of_that_maker(tmp_path):
    text = profile([("accept", {"ietf-mud:mud": {"same-manufacturer": [None]}})], [("accept", {})])
    records = [said(0, "dhcp", B, OTHER, mud_url=URL), flow(1, B), flow(2, A, to=B)]
    found = rulings(held_to(tmp_path, text), [*records, flow(3, A, to="10.1.0.8")])
    assert found == ["pump.json", "pump.json", ""]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"a":' * 100_000,
        PROFILE.replace('"name": "to", ', '"name": "other", '),
        PROFILE.replace("10.9.9.0/24", "10.9.9"),
        PROFILE.replace('"eq"', '"near"'),
        PROFILE.replace("my-controller", "my-friend"),
    ],
    ids=range(7),
)
def test_what_is_no_profile_is_refused(text):
    with pytest.raises(InputError, match=r"pump\.json: is not a MUD file"):
        MudProfile(text, "pump.json")


def test_published_profiles_load_and_forbid_telnet(shared, tmp_path):
    paths = sorted((shared / "field/mud").glob("*.json"))
    assert len(paths) == 29
    for path in paths:
        records = [LOOK_UP, flow(2, A, port=23)]
        assert rulings(held_to(tmp_path, path.read_text()), records) == ["", "pump.json"], path


def pump_traffic(address, mac):
    return [
        said(0, "dhcp", address, mac, vendor_class="../Pump X2", dhcp_options="1,3,6"),
        flow(1, address, mac, to=RESOLVER, port=53, proto="udp", query="cloud.maker.example"),
        flow(2, address, mac, port=443, **CLOUD),
        flow(3, address, mac, to="192.0.2.4", port=443, dst_name="7.eu.example", named_by="dns"),
        flow(4, address, mac, to="198.51.100.3", port=123, proto="udp"),
        flow(5, address, mac, to=BROKER),
        flow(6, address, mac, to=BROKER, src_port=8, port=0, proto="icmp"),
        flow(7, BROKER, to=address, port=8080),
        flow(8, "fd00::" + address[-1], mac, to="2001:db8::1", port=8883),
    ]


@pytest.fixture(scope="module")
def exported():
    change = flow(5000, A, PUMP, port=23)
    idle = [flow(at, BROKER, port=80) for at in range(100, 5000, 100)]
    return mud_files(watch([*pump_traffic(A, PUMP), *pump_traffic(B, OTHER), *idle, change])[0])


def test_a_type_has_one_profile_which_permits_what_was_learned_and_no_change(exported, tmp_path):
    assert set(exported) == {"pump-x2.json", "10-1-0-1.json", "10-9-0-2.json"}
    site = held_to(tmp_path, json.dumps(exported["pump-x2.json"]), '"type:*pump x2"')
    others = [flow(20, A, PUMP, port=23), flow(21, A, PUMP, to=B), flow(22, SERVER, to=A, port=80)]
    assert rulings(site, pump_traffic(A, PUMP) + others) == [""] * 8 + ["pump.json"] * 3


def validate(path):
    ietf = next(each for each in files("pyang") if each.name == "ietf-mud.yang").locate().parent
    modules = [ietf / f"ietf-{name}.yang" for name in ("access-control-list", "acldns", "mud")]
    command = ["yanglint", "-p", ietf, "-p", ietf.parent / "iana", "-t", "config", *modules, path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_profiles_follow_the_yang_modules_of_the_rfc(exported, tmp_path, require):
    require(shutil.which("yanglint") and find_spec("pyang"), "no yanglint, or no pyang")
    for name, document in exported.items():
        (path := tmp_path / name).write_text(json.dumps(document))
        result = validate(path)
        assert result.returncode == 0, result.stderr
    path.write_text(json.dumps(document).replace('"protocol"', '"proto"'))
    assert validate(path).returncode != 0
