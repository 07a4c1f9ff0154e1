"""Two people work at once, each in a browser. Nobody's work is lost, or done twice."""

import pytest
from playwright.sync_api import expect

from bench.data.history import incident
from coordinator.review.cases import Filed
from tests.consoles import PATIENCE, answer, press

CASE = "/review/case?case=7"


@pytest.fixture
def users(browser, service):
    """Ana and Ben both have case 7 open. It holds one pump's incident."""
    service.cases.add([Filed("icu", incident(99))])
    pages = [browser.new_page(base_url=service.settings.web.url) for _ in range(2)]
    for name, page in zip(("Ana", "Ben"), pages, strict=True):
        page.clock.install()
        page.goto(CASE)
        page.get_by_label("Token").fill(service.accounts.add(name, "operator", by="a test"))
        press(page, "Log in")
    yield pages
    for page in pages:
        page.close()


def test_a_stale_answer_undo_or_policy_is_stopped_and_shows_what_changed(service, users):
    ana, ben = users
    answer(ana, "An attack", "the vendor knows of no update")
    refusal = answer(ben, "Benign", "only an update")
    assert "not done: since you opened the page, Ana answered attack" in refusal
    assert "note: the vendor knows of no update" in refusal
    assert ben.inner_text("#unsaved") == "only an update"

    press(ben, "Undo")
    answer(ben, "Benign", "the vendor has now confirmed it")
    refusal = press(ana, "Undo")
    assert "not done" in refusal
    assert "Ben undid the answer" in refusal
    assert (service.cases.get(7).answer.verdict, service.cases.get(7).answer.by) == (
        "benign",
        "Ben",
    )
    for note in "the vendor knows of no update", "the vendor has now confirmed it":
        assert note in ana.inner_text("#history")

    for page, rho in (ana, 9), (ben, 2):
        page.route("**/plotly.js*", lambda route: route.abort())  # the charts take seconds
        page.goto(f"/policy?rho={rho}")
    for page in users:
        press(page, "Apply…")
    press(ana, "Apply")
    assert "(Ana, " in press(ben, "Apply")
    assert service.policy.controls.costs.miss == 9


def test_what_arrives_while_a_case_is_open_or_after_its_answer_reaches_an_analyst(service, users):
    ana, ben = users
    service.cases.add([Filed("theatres", incident(100, host="critical pump"))])
    ana.clock.fast_forward(5000)
    assert "A new case holds 1 incident that you had not seen" in answer(ana, "Benign")
    assert service.cases.answers_for("theatres") == ()
    ben.goto("/review?find=critical")
    expect(ben.locator("tbody tr")).to_contain_text(["critical pump at theatres"])

    service.cases.add([Filed("icu", incident(99, flows=2, ports=[22, 443]))])
    ana.clock.fast_forward(5000)
    reopened = (
        "the coordinator reopened it, because incident 000000000063 at icu gained another port"
    )
    expect(ana.locator("#history")).to_contain_text(reopened, **PATIENCE)
    assert reopened in press(ana, "Undo")
    assert "Answered earlier by Ana" in ana.inner_text("#answer")


def test_a_double_click_answers_once_and_is_reported_as_done(service, users):
    """A browser drops the first reply if the second click comes before it."""
    ana, ben = users
    ana.get_by_label("Benign").check()
    form = ana.locator("#answer form").evaluate("it => Object.fromEntries(new FormData(it))")
    headers = {"Origin": service.settings.web.url}
    ana.request.post("/review/answer", form=form, headers=headers, max_redirects=0)
    assert press(ana, "Answer").startswith("Case 7 is answered: benign")
    assert "not done" in answer(ben, "Benign")
    assert [it.by for _, it in service.database.ledger(9, kinds=["case"])] == ["Ana"]
