from concurrent.futures import ThreadPoolExecutor

from tests.consoles import Client


def test_a_stale_form_changes_nothing_and_says_what_happened(service, client):
    seen = client.seen("/policy/apply")
    (other := Client(client.url)).log_in(service.token, "Day shift")
    other.act("/policy/apply", rho=9, budget=3)
    for version in (seen, ""):
        text = client.act("/policy/apply", seen=version, rho=2, budget=4)
        assert "not done: since you opened the page" in text
        assert "the referral budget is 3 (Day shift (shared token)" in text
        assert service.policy.budget == 3


def test_a_doubled_form_is_carried_out_once_and_reported_as_done(service, client):
    form = {"seen": client.seen("/training/roll-back"), "number": 1}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: client.send("POST", "/training/roll-back", form), range(3)))
    assert "The model of release 1 is live, as release 3" in client.words("/training")
    assert service.database.release("live").number == 3
