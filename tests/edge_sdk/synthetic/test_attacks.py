import numpy as np
import pytest

from bench.ward import ward_flows, with_attacks
from edge_sdk.errors import InputError
from edge_sdk.synthetic.attacks import ATTACKS, attack_flows


def site(ts, hosts=("10.0.0.1", "10.0.0.2"), peer="10.0.0.9"):
    return {
        "ts": np.array(ts, dtype=float),
        "src_ip": np.resize(np.array(hosts, dtype=object), len(ts)),
        "dst_ip": np.full(len(ts), peer, dtype=object),
        "proto": np.full(len(ts), "tcp", dtype=object),
        "dst_port": np.full(len(ts), 4242),
    }


DAY = site(np.linspace(1e9, 1e9 + 86_400, 500))


@pytest.fixture(scope="module")
def attacks():
    return attack_flows(DAY, flows=30_000)


def family(attacks, label):
    return {name: column[attacks["label"] == label] for name, column in attacks.items()}


def test_a_seed_fixes_the_flows():
    first, again, other = (attack_flows(DAY, flows=500, seed=seed) for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not np.array_equal(first["ts"], other["ts"])


@pytest.mark.parametrize("flows", [5, 6, 77, 3000])
@pytest.mark.parametrize("ts", [[5.0], [5.0, 5.0], [9.0, np.nan, 7.0], [1e9, 1e9 + 1e7]])
def test_any_site_gets_the_flows_asked_for_within_its_span(ts, flows):
    attacks = attack_flows(site(ts), flows=flows)
    assert {len(column) for column in attacks.values()} == {flows}
    assert set(attacks["label"]) == set(ATTACKS)
    assert np.nanmin(ts) <= attacks["ts"][0] <= attacks["ts"][-1] <= np.nanmax(ts)
    assert (np.diff(attacks["ts"]) >= 0).all()


def test_counts_are_possible_on_a_wire(attacks):
    smallest = np.where(attacks["proto"] == "tcp", 40, 28)
    for side in ("src", "dst"):
        packets, size = attacks[f"{side}_packets"], attacks[f"{side}_bytes"]
        assert (packets * smallest <= size).all()
        assert (size <= packets * 1500 + 12).all()
        assert attacks[f"{side}_port"].min() >= 0
        assert attacks[f"{side}_port"].max() <= 65535
    assert attacks["src_packets"].min() == 1
    lone = attacks["src_packets"] + attacks["dst_packets"] == 1
    assert (attacks["duration"][lone] == 0).all()
    assert (attacks["duration"][~lone] > 0).all()


def test_only_floods_forge_their_source(attacks):
    own = np.isin(attacks["src_ip"], DAY["src_ip"][:2])
    assert set(attacks["label"][~own]) == {"flood"}
    assert set(attacks["label"][own]) == set(ATTACKS)


def test_scans_are_answered_refused_and_ignored_on_every_protocol(attacks):
    scans = family(attacks, "scan")
    assert set(scans["proto"]) == {"tcp", "udp", "icmp"}
    replies = scans["dst_bytes"][scans["proto"] == "tcp"]
    assert min((replies == 0).mean(), (replies == 40).mean(), (replies > 40).mean()) > 0.05
    assert len(set(scans["dst_ip"])) > 500
    assert len(set(scans["dst_port"])) > 500


def test_beacons_reach_or_only_retry_servers_on_many_ports(attacks):
    beacons = family(attacks, "beacon")
    assert 0.2 < (beacons["dst_packets"] == 0).mean() < 0.8
    assert len(set(beacons["dst_port"])) > 100


def test_every_family_sometimes_uses_the_sites_own_port(attacks):
    familiar = attacks["dst_port"] == 4242
    assert set(attacks["label"][familiar]) == set(ATTACKS)
    assert 0.1 < familiar.mean() < 0.4


def test_an_ipv6_host_attacks_ipv6_peers_with_longer_headers():
    attacks = attack_flows(site([0, 9000], hosts=["fd00::1"], peer="fd00::2"), flows=2000)
    assert all(":" in address for address in {*attacks["src_ip"], *attacks["dst_ip"]})
    assert (attacks["src_bytes"] >= 48 * attacks["src_packets"]).all()
    assert set(attacks["dst_port"][attacks["proto"] == "icmp"]) == {129}


def test_merging_keeps_every_ordinary_flow_and_calls_it_benign():
    ordinary = ward_flows(1000)
    merged = with_attacks(ordinary, flows=300)
    benign = family(merged, "benign")
    assert len(merged["ts"]) == 1300
    assert (np.diff(merged["ts"]) >= 0).all()
    assert all(np.array_equal(benign[name], ordinary[name]) for name in set(ordinary) - {"label"})


def test_no_traffic_or_too_few_flows_is_refused():
    with pytest.raises(InputError, match="no ordinary flows"):
        attack_flows(site([]), flows=100)
    with pytest.raises(InputError, match="at least 5 attack flows, got 4"):
        attack_flows(DAY, flows=4)
