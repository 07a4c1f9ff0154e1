import random
import re
import time
from contextlib import closing
from datetime import date, timedelta

import pytest
from msgspec import json
from msgspec.structs import replace

from bench.data.history import START, incident
from coordinator.review import filing
from coordinator.review.cases import Answer, Cases, Filed
from coordinator.review.coverage import scope_shown
from coordinator.store.ledger import Ledger
from coordinator.store.run_time import RunTime
from coordinator.store.schema import open_database
from edge_sdk.errors import InputError
from edge_sdk.protocol.messages import SiteOutcome
from edge_sdk.trust.identity import Authority

UPDATES = "outside network 1111"
DAY_S = 86_400


@pytest.fixture
def opened(tmp_path):
    """The cases and their ledger."""
    with closing(open_database(path := tmp_path / "coordinator.db")) as database:
        ledger = Ledger(database, Authority.create("ward").enrol("coordinator", "coordinator"))
        with closing(Cases(ledger, path, lambda: 3)) as cases:
            yield cases, ledger


@pytest.fixture
def cases(opened):
    return opened[0]


def verdicts(cases, gateway):
    """Fetched and settled."""
    fetched = cases.answers_for(gateway)
    cases.acknowledge(gateway, [each.token for each in fetched])
    return ["undone" if it.undone else json.decode(it.answer)["verdict"] for it in fetched]


def test_an_update_at_2000_gateways_is_one_case_and_an_attack_during_it_is_another(cases):
    rng = random.Random(0)
    sizes = [rng.randint(6_000_000, 14_000_000) for _ in range(2000)]
    cases.add(
        Filed(f"gateway{n}", incident(received=it), b"", UPDATES) for n, it in enumerate(sizes)
    )
    upload = incident(2, sent=9_000_000, received=4000, cost=9.0)
    cases.add([Filed("gateway7", upload, b"", UPDATES)])
    cases.add([Filed("gateway8", incident(3), b"", "outside network 2222")])

    update, attack, mimic = cases.queue()
    assert (update.gateways, update.incidents, update.flows, update.cost) == (2000,) * 3 + (8000,)
    assert [(it.gateway, it.about) for it in attack.examples] == [("gateway7", upload)]
    assert attack.summary == (
        "exfiltration to outside network 1111 on tcp port 443,"
        " about 9 MB sent and 4 kB received per flow"
    )
    assert cases.queue(count=1, offset=2) == [mimic]

    cases.answer(update.id, Answer("benign", "ana"))
    assert len(cases.take_gateways_to_notify()) == 2000
    assert len(cases.answers_for("gateway7")) == 1
    assert cases.queue() == [attack, mimic]
    assert counts(cases) == (2, 1, 0, 2002)
    assert not any(each.over_budget for each in cases.queue())


def test_repeats_and_earlier_states_change_nothing(cases):
    grown = incident(flows=30, cost=9.0, action="intrusion", state="updated")
    for each in incident(), incident(), grown, incident(), grown:
        cases.add([Filed("a", each)])
    (case,) = cases.queue()
    assert (case.gateways, case.incidents, case.intrusions, case.flows) == (1, 1, 1, 30)
    assert case.cost == 9


def counts(cases):
    return *map(cases.count, ("waiting", "answered", "closed")), cases.count_incidents()


def story(cases, id_):
    return [f"{it.by} {it.what}" for it in reversed(cases.history(id_))]


def test_an_answer_covers_repeats_until_its_last_day_or_its_undoing(opened):
    cases, ledger = opened
    cases.add([Filed("a", incident())])
    tomorrow = date.today() + timedelta(1)
    assert cases.answer(1, Answer("allow", "ana", until=tomorrow, note="a test")).answer.by == "ana"
    cases.add([Filed("a", incident(2, flows=9))])
    cases.add([Filed("a", incident(3))], now=time.time() + 3 * DAY_S)
    assert verdicts(cases, "a") == ["allow", "allow"]
    assert [it.id for it in cases.queue()] == [2]
    assert cases.undo(1, "ben").answer is None
    assert verdicts(cases, "a") == ["undone", "undone"]
    changes = [f"answered allow until {tomorrow}", "undid the answer"]
    assert [json.decode(entry)["change"] for entry, _ in ledger.entries("case", 0)] == changes
    assert story(cases, 1)[1:] == [f"ana {changes[0]}", f"ben {changes[1]}"]
    assert cases.history(1)[1].note == "a test"


@pytest.mark.parametrize(
    ("verdict", "gateway", "changes", "why"),
    [
        *(
            (verdict, *each)
            for verdict in ("benign", "attack")
            for each in [
                ("b", {}, "this site"),
                ("a", {"host": "pump 2"}, "a new device"),
                ("a", {"host": "", "devices": ["pump 2"]}, ""),
                ("a", {"peer": "93.184.216.35"}, "a different peer"),
            ]
        ),
        ("benign", "a", {"flows": 10}, "10 times the volume"),
    ],
)
def test_what_an_answer_did_not_show_reaches_an_analyst(cases, verdict, gateway, changes, why):
    cases.add([Filed("a", incident())])
    cases.answer(1, Answer(verdict))
    verdicts(cases, "a")
    cases.add([Filed(gateway, incident(2, **changes))])
    assert (verdicts(cases, gateway), [it.id for it in cases.queue()]) == ([], [2])
    assert story(cases, 2)[0].endswith(why)


@pytest.mark.parametrize(
    ("verdict", "changes", "then", "why"),
    [
        ("benign", {"classes": {"exfiltration": 1, "scan": 1}}, ["undone"], "another class"),
        ("benign", {"ports": [22, 443]}, ["undone"], "another port"),
        ("attack", {"peers": ["93.184.216.34", "10.0.0.9"]}, [], "a different peer"),
        ("attack", {"ports": [22, 443], "class_": "scan"}, [], ""),
    ],
)
def test_an_incident_that_outgrows_its_answer_reopens_its_case(cases, verdict, changes, then, why):
    cases.add([Filed("a", incident()), Filed("b", incident())])
    cases.answer(1, Answer(verdict, "ana"))
    assert verdicts(cases, "a") == verdicts(cases, "b") == [verdict]
    cases.add([Filed("a", incident(flows=2, **changes))])
    assert {json.decode(it.answer)["by"] for it in cases.answers_for("a")} <= {"the coordinator"}
    assert (verdicts(cases, "a"), verdicts(cases, "b")) == (then, [])
    case = cases.get(1)
    assert (case.state, case.answer.by, case.incidents) == (
        "waiting" if why else "answered",
        "ana",
        2,
    )
    if why:
        assert re.match(f"the coordinator reopened it, because .* {why}", story(cases, 1)[-1])
        assert [(it.gateway, it.waits) for it in cases.incidents(1)] == [("a", True), ("b", False)]
        assert cases.answer(1, Answer("attack", "ben")).state == "answered"


def test_an_answer_leaves_out_what_arrived_after_its_author_looked(cases):
    cases.add([Filed("a", incident()), Filed("b", incident())])
    seen = cases.get(1).revision
    cases.add([Filed("c", incident()), Filed("a", incident(flows=2))])
    cases.add([Filed("b", incident(flows=2, peers=["93.184.216.34", "93.184.216.35"]))])
    assert cases.answer(1, Answer("benign", "ana"), seen).incidents == 1
    assert [verdicts(cases, name) for name in "abc"] == [["benign"], [], []]
    assert [(it.id, it.gateways, it.flows) for it in cases.queue()] == [(2, 2, 3)]
    with pytest.raises(InputError, match="ana answered benign"):
        cases.undo(1, "ben", seen)


def test_a_split_case_keeps_apart_and_loses_the_answer(cases):
    cases.add(Filed(name, incident(start=START + n)) for n, name in enumerate("abc"))
    cases.answer(1, Answer("benign", "ana"))
    for chosen in [], [("a", "0" * 12)], [(name, incident().id) for name in "abc"]:
        with pytest.raises(InputError):
            cases.split(1, chosen, "ben")
    new = cases.split(1, [("c", incident().id)], "ben")
    assert (new.id, new.state, new.gateways, new.first) == (2, "waiting", 1, START + 2)
    assert (cases.get(1).state, cases.get(1).cost, cases.get(1).last) == ("answered", 8, START + 21)
    assert [verdicts(cases, name) for name in "ac"] == [["benign"], ["undone"]]
    cases.add([Filed("d", incident()), Filed("c", incident(flows=2, ports=[1, 2]))])
    assert (cases.gateways(2), cases.history(1)[0].other) == ({"c"}, 2)


def test_a_case_that_loses_its_incident_to_another_says_where_it_went(cases):
    cases.add([Filed("a", incident()), Filed("b", incident(ports=[1, 2]))])
    cases.add([Filed("a", incident(flows=2, ports=[1, 443]))])
    assert (cases.get(1).state, cases.history(1)[0].other) == ("closed", 2)
    assert cases.gateways(2) == {"a", "b"}


def test_a_case_shows_what_became_of_it_at_each_site(cases):
    def report(gateway, outcome):
        cases.add_outcomes(gateway, [SiteOutcome(incident().id, outcome)])
        return cases.get(1).state

    cases.add(Filed(name, incident()) for name in "ab")
    assert [report("a", "attack"), report("b", "benign")] == ["waiting", "closed"]
    assert report("b", "") == "waiting"
    cases.answer(1, Answer("benign"))
    assert [(it.site_answer, it.delivery) for it in cases.incidents(1)] == [
        ("", "on its way"),
        ("attack", ""),
    ]
    tokens = [it.token for it in cases.answers_for("b")]
    cases.acknowledge("b", tokens, refused=tokens)
    assert cases.incidents(1)[0].delivery == "refused"
    assert report("a", "") == "waiting"


def test_search_finds_a_case_by_any_of_its_incidents(cases):
    cases.add([Filed("icu", incident()), Filed("lab", incident(host="Büro 100%", cost=1.0))])
    cases.add([Filed("icu", incident(2, port=22, peer="10.0.0.9"))])
    searches = {"BÜRO": [1], "%": [1], "_": [], "icu": [1, 2], "10.0.0.9": [2], "port 22": [2]}
    assert {it: [case.id for case in cases.queue(find=it)] for it in searches} == searches
    assert [it.gateway for it in cases.incidents(1, find="büro")] == ["lab"]


def test_a_protocol_with_no_ports_is_not_said_to_use_port_0(cases):
    ping = incident(port=0)
    (example,) = ping.examples
    ping = replace(ping, examples=[replace(example, flow=replace(example.flow, proto="icmp"))])
    cases.add([Filed("a", ping)])
    assert cases.get(1).summary.startswith("exfiltration on icmp, about")
    assert "on no port" in str(scope_shown(ping))


def test_the_days_budget_goes_to_the_costliest_referrals(cases):
    cases.add(Filed("a", incident(n, port=n, cost=float(n))) for n in range(2, 7))
    cases.add([Filed("a", incident(1, port=1, cost=1.0, action="intrusion"))])
    assert [each.over_budget for each in cases.queue()] == [False] * 3 + [True, True, False]
    cases.answer(cases.queue()[0].id, Answer("benign"))
    assert sum(each.over_budget for each in cases.queue()) == 2


def test_tables_keep_to_their_caps_and_a_flood_evicts_only_its_own(cases, monkeypatch):
    monkeypatch.setattr(filing, "KEPT_PER_GATEWAY", 5)
    monkeypatch.setattr(filing, "KEPT_INCIDENTS", 8)
    cases.add([Filed("quiet", incident(cost=99.0))])
    cases.add(Filed("loud", incident(n, port=n)) for n in range(50))
    assert (cases.count("waiting"), cases.queue()[0].cost) == (6, 99)
    cases.add(Filed(f"gateway{n}", incident(port=80)) for n in range(6))
    assert counts(cases) == (3, 0, 49, 8)
    assert not any(each.over_budget for each in cases.queue())


def expire_after(cases, *, run_days):
    for seconds in 3600, run_days * DAY_S:
        RunTime(cases._ledger).advance(seconds)
    cases.expire(RunTime(cases._ledger))


@pytest.mark.parametrize(
    ("clock_days", "run_days", "left"), [(365, 1, 1), (365, 89, 1), (5, 90, 1), (-365, 90, 0)]
)
def test_a_wrong_clock_alone_expires_nothing(cases, clock_days, run_days, left):
    cases.add([Filed("a", incident())], now=time.time() - clock_days * DAY_S)
    expire_after(cases, run_days=run_days)
    assert cases.count_incidents() == left


def test_old_incidents_are_deleted_but_their_case_and_its_history_stay(cases):
    cases.add([Filed("a", incident())], now=time.time() - 91 * DAY_S)
    cases.answer(1, Answer("benign"))
    expire_after(cases, run_days=90)
    assert (counts(cases), cases.answers_for("a")) == ((0, 1, 0, 0), ())
    assert story(cases, 1)[-1] == "the coordinator deleted its last incident, after 90 days"


def test_an_expired_incident_cannot_be_read_from_the_files(cases, tmp_path):
    def is_readable():
        return any(b"ventilator 7" in file.read_bytes() for file in tmp_path.glob("*.db*"))

    old = incident(host="ventilator 7", reason="ventilator 7 " * 2000, kind="silent", flows=0)
    cases.add([Filed("a", old)], now=time.time() - 91 * DAY_S)
    assert is_readable()
    expire_after(cases, run_days=90)
    assert not is_readable()


def test_bad_requests_get_one_line(cases):
    cases.add([Filed("a", incident())])
    for call, said in [
        (lambda: cases.get(10**30), "no case"),
        (lambda: cases.undo(1, "ana"), "no answer to undo"),
        (lambda: cases.answer(1, Answer("allow")), "until which day"),
        (lambda: cases.answer(1, Answer("benign", note="x" * 300)), "note"),
    ]:
        with pytest.raises(InputError, match=said):
            call()
    assert cases.answer(1, Answer("allow", until=date.max)).answer.until == date.max
