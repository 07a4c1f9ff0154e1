import random
import time
from contextlib import closing
from datetime import date, timedelta

import pytest
from msgspec import json

from bench.data.history import incident
from coordinator.review import filing
from coordinator.review.cases import Answer, CaseCounts, Cases, Filed
from coordinator.store.ledger import Ledger
from coordinator.store.schema import open_database
from edge_sdk.errors import InputError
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
    assert cases.counts() == CaseCounts(waiting=2, answered=1, over_budget=0, incidents=2002)


def test_repeats_and_earlier_states_change_nothing(cases):
    grown = incident(flows=30, cost=9.0, action="intrusion", state="updated")
    for each in incident(), incident(), grown, incident(), grown:
        cases.add([Filed("a", each)])
    (case,) = cases.queue()
    assert (case.gateways, case.incidents, case.intrusions, case.flows) == (1, 1, 1, 30)
    assert case.cost == 9


def test_an_answer_covers_later_incidents_until_its_last_day_or_its_undoing(opened):
    cases, ledger = opened
    cases.add([Filed("a", incident())])
    (case,) = cases.queue()
    tomorrow = date.today() + timedelta(1)
    assert cases.answer(case.id, Answer("allow", "ana", until=tomorrow)).answer.by == "ana"
    cases.add([Filed("b", incident())])
    cases.add([Filed("c", incident())], now=time.time() + 3 * DAY_S)
    assert [verdicts(cases, name) for name in "abca"] == [["allow"], ["allow"], [], []]
    assert cases.undo(case.id, "ben").answer is None
    assert [verdicts(cases, name) for name in "abc"] == [["undone"], ["undone"], []]
    assert {json.decode(entry)["change"] for entry, _ in ledger.entries("policy", 0)} == {
        f"ana answered case 1 allow until {tomorrow}",
        "ben undid the answer to case 1",
    }


@pytest.mark.parametrize(("verdict", "then"), [("benign", ["undone"]), ("attack", [])])
def test_a_benign_label_lapses_when_an_incident_changes_case_but_an_attack_label_stays(
    cases, verdict, then
):
    cases.add([Filed("a", incident())])
    cases.answer(1, Answer(verdict))
    assert verdicts(cases, "a") == [verdict]
    cases.add([Filed("a", incident(flows=900, ports=[22, 23], class_="scan"))])
    assert verdicts(cases, "a") == then
    assert len(cases.queue()) == len(then)


def test_the_days_budget_goes_to_the_costliest_referrals(cases):
    cases.add(Filed("a", incident(n, port=n, cost=float(n))) for n in range(2, 7))
    cases.add([Filed("a", incident(1, port=1, cost=1.0, action="intrusion"))])
    assert [each.over_budget for each in cases.queue()] == [False] * 3 + [True, True, False]
    cases.answer(cases.queue()[0].id, Answer("benign"))
    assert cases.counts().over_budget == 2


def test_tables_keep_to_their_caps_and_a_flood_evicts_only_its_own(cases, monkeypatch):
    monkeypatch.setattr(filing, "KEPT_PER_GATEWAY", 5)
    monkeypatch.setattr(filing, "KEPT_INCIDENTS", 8)
    cases.add([Filed("quiet", incident(cost=99.0))])
    cases.add(Filed("loud", incident(n, port=n)) for n in range(50))
    assert (cases.counts().waiting, cases.queue()[0].cost) == (6, 99)
    cases.add(Filed(f"gateway{n}", incident(port=80)) for n in range(6))
    assert cases.counts() == CaseCounts(3, 0, 0, 8)


def test_old_incidents_are_deleted_with_their_case_and_its_answers(cases):
    cases.add([Filed("a", incident())], now=time.time() - 91 * DAY_S)
    cases.answer(1, Answer("benign"))
    cases.expire()
    assert (cases.counts(), cases.answers_for("a")) == (CaseCounts(0, 0, 0, 0), ())


def test_an_expired_incident_cannot_be_read_from_the_files(cases, tmp_path):
    def is_readable():
        return any(b"ventilator 7" in file.read_bytes() for file in tmp_path.glob("*.db*"))

    old = incident(host="ventilator 7", reason="ventilator 7 " * 2000)
    cases.add([Filed("a", old)], now=time.time() - 91 * DAY_S)
    assert is_readable()
    cases.expire()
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
