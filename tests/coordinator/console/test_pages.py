import html
import json
import re
from contextlib import ExitStack

import numpy as np
from msgspec.structs import replace

from bench.data import history
from bench.demo import synthetic_coordinator
from coordinator.pki.enrolment import CertificateAuthority
from coordinator.review.cases import Filed
from coordinator.service import Service
from coordinator.store.records import Observation
from coordinator.web.app import make_app
from coordinator.web.console import rendering
from edge_sdk.detect.bundle import LOGITS
from edge_sdk.detect.costs import Costs
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.messages import HeartbeatStatus
from edge_sdk.text import format_utc
from tests.consoles import Client
from tests.gateways import until


def test_every_page_of_a_new_fleet_has_an_empty_state(client):
    for path, text in {
        "/": "No gateway is enrolled",
        "/review": "Nothing is waiting",
        "/training": "Nothing has been released",
        "/explanations": "No alert has been explained",
        "/drift": "Nothing has been observed",
        "/policy": "No release to estimate from",
        "/ledger": "The key of the coordinator was admitted",
        "/review/case?case=7": "There is no case 7",
        "/?sort=colour": "Invalid enum value 'colour'",
        "/policy?rho=nan": "`rho`",
    }.items():
        assert text in client.words(path)


def test_gateways_with_problems_are_listed_first(fresh, client, tmp_path):
    fresh.policy.pause(True)
    authority = CertificateAuthority.load(tmp_path / "authority").authority
    with ExitStack() as stack:
        for name, status in {
            "a": HeartbeatStatus(9, 1, "", 10),
            "c": HeartbeatStatus(declines=("trial",), devices=7),
            "b": HeartbeatStatus(4, 2, "<b>disk", 2500),
        }.items():
            identity = authority.enrol(name)
            gateway = Participant(identity, fresh.broker, work=id, on_release=id, heartbeat_s=0.5)
            stack.enter_context(gateway).report(status)
        totals = "3 of 3 gateways online, watching 7 devices. Since they started: 2,510 flows"
        until(lambda: f"{totals} scored, and 3 incidents" in client.words("/"))

        def listed(path):
            return re.sub(r"fedward \S+ ", "", client.words(path))

        assert "1 gateway needs attention" in listed("/")
        assert re.search("b problem <b>disk .* 4 µs .* c pinned .* a healthy .* 9 µs", listed("/"))
        assert re.search("a healthy .* b problem", listed("/?sort=latency_us"))
        assert "a healthy" not in listed("/?find=PROBLEM&page=9") + listed("/?health=pinned")


def test_a_case_lists_each_incident_with_who_where_and_when(fresh, client):
    pumps = [history.incident(n, host=f"pump {n}", start=1.78e9 + n) for n in range(58)]
    fresh.cases.add(Filed(f"ward-{n}", it) for n, it in enumerate(pumps))
    text = client.words("/review/case?case=1") + client.words("/review/case?case=1&page=2")
    for n, it in enumerate(pumps):
        where = f"ward-{n} 93.184.216.34 tcp 443 1 flow {format_utc(it.first, '%H:%M:%S')} UTC"
        assert f"pump {n} 192.168.7.23 Incident {it.id} {where}" in text

    devices = [f"monitor {n}" for n in range(40)]
    fresh.cases.add([Filed("icu", history.incident(99, port=22, devices=devices))])
    assert f"All 40 devices {', '.join(devices)}" in client.words("/review/case?case=2")


def test_releases_are_approved_and_rolled_back_under_the_users_name(service, client):
    client.act("/training/approval", on=True)
    with service.database.change() as changes:
        live = service.database.release("live")
        candidate = replace(live, number=3, model_of=3, state="waiting")
        changes.release(candidate, service.database.model(live))
    assert "Roll back to 2" not in client.words("/training")
    assert "release 2 is not waiting" in client.act("/training/approve", number=2)
    assert "Roll back to 2" in client.act("/training/approve", number=3)
    assert "is live, as release 4" in client.act("/training/roll-back", number=1)
    assert service.database.release("live").model_of == 1

    decisions = client.words("/ledger?show=decisions")
    assert re.search("to release 1. Night shift .* 3 was approved. Night shift", decisions)
    assert "(train)" not in decisions


def test_the_ledgers_pages_leave_no_entry_out(service, client):
    until(lambda: service.rounds.registry.last_release[1] == 2)
    first = client.send("GET", "/ledger").text
    second = client.send("GET", re.search('href="([^"]*)">Older', first)[1]).text
    numbers = re.findall(r'<th scope="row"[^>]*>(\d+)', first + second)
    assert list(map(int, numbers)) == list(range(service.rounds.ledger.head.size, 0, -1))


def test_the_rank_histogram_is_of_real_alerts_in_one_observation_or_in_all(service, client):
    def first_reasons(path):
        drawn = re.search('data-figure="([^"]*)', client.send("GET", path).text)[1]
        figure = json.loads(html.unescape(drawn))
        return figure["layout"]["yaxis"]["ticktext"][0], figure["data"][0]["x"][0]

    (last,) = service.database.latest(Observation)
    with service.database.change() as changes:
        changes.observation(replace(last, ranks={"dst_bytes": [9000, 0, 0, 0, 0]}))
    earlier = [it.ranks for it in service.database.latest(Observation, 3, before=last.id)]
    assert first_reasons(f"/explanations?at={last.time}") == ("Bytes received", 9000)
    total = 9000 + sum(ranks["dst_bytes"][0] for ranks in earlier)
    assert first_reasons("/explanations") == ("Bytes received", total)
    assert (
        "Bytes received" not in client.words("/explanations?held_out=true").partition("Samples")[2]
    )
    assert "Test flows explained" in client.words("/explanations?held_out=true")


def test_a_policy_is_previewed_from_the_fleets_own_counts(service, client):
    benign, attack = np.array(service.database.release("live").evaluation.outputs)
    rows = (benign + attack).sum()
    calibration = service.database.release("live").evaluation.calibration
    p = calibration.probability(LOGITS)
    referred = 1000 * (benign + attack)[(p > 0.25 / 2) & (p < 0.75)].sum() / rows
    outside = sum(case.cost for case in service.cases.queue()[4:])
    text = client.words("/policy?rho=2&budget=4")
    assert f"Referrals {referred:.3g} In 1,000 test flows; now" in text
    assert "4 would be inside it" in text
    assert f"would cost {outside:.2f} per day" in text
    assert service.policy.budget == 20

    at_one, under_one = (
        re.search("Expected cost [0-9].*False alerts [0-9.]+", client.words(f"/policy?rho={rho}"))[
            0
        ]
        for rho in (1, 0.1)
    )
    assert under_one == at_one

    assert "not done" in client.act("/policy/apply", rho=0, budget=4)
    client.act("/policy/apply", rho=2, budget=4)
    assert client.words("/review").count("over budget") == 2


def test_an_applied_policy_lasts_until_the_settings_file_changes(tmp_path):
    with synthetic_coordinator(tmp_path) as service:
        (client := Client(service.settings.web.url)).log_in(service.token)
        client.act("/policy/apply", rho=8, budget=0)
    with Service(service.settings) as again:
        assert (again.policy.controls.costs, again.policy.budget) == (Costs(miss=8), 0)
    with Service(replace(service.settings, costs=Costs(miss=3))) as edited:
        assert edited.policy.controls.costs == Costs(miss=3)


def test_no_request_waits_for_a_template_to_compile(service, monkeypatch):
    rendering._PAGES.cache.clear()
    make_app(service)
    monkeypatch.setattr(rendering._PAGES, "compile", None)
    client = Client(service.settings.web.url)
    client.log_in(service.token)
    for path in "/", "/review/case?case=1", "/training", "/ledger":
        assert client.send("GET", path).status == 200
