import time

from coordinator.web.console import sessions
from coordinator.web.console.handlers import PATHS
from coordinator.web.console.routes import ACTIONS
from tests.consoles import Client
from tests.gateways import until

FORMS = {
    "/review/answer": {"case": 1, "revision": 1, "verdict": "benign"},
    "/review/undo": {"case": 1},
    "/training/start": {},
    "/training/approval": {"on": True},
    "/training/approve": {"number": 3},
    "/training/roll-back": {"number": 1},
    "/training/pause": {"on": True},
    "/policy/apply": {"rho": 9, "budget": 3},
}
ELSEWHERE = [
    {},
    {"Origin": "null"},
    {"Origin": "http://elsewhere.invalid"},
    {"Origin": "http://127.0.0.1:1"},
    {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
]


def test_nothing_is_shown_or_changed_without_a_login_or_from_another_origin(service, client):
    until(lambda: service.rounds.registry.last_release[1] == 2)
    before, stranger = service.rounds.ledger.head, Client(client.url)
    for stranger.cookie in ("", client.cookie + "x"):
        for path in PATHS - {"/login", "/logout"}:
            if not path.startswith("/static/"):
                refusal = stranger.send("POST" if path in ACTIONS else "GET", path, FORMS.get(path))
                assert (refusal.status, refusal.headers["Location"][:6]) == (303, "/login")
    for path, form in FORMS.items():
        assert client.send("GET", path).status == 405
        for headers in ELSEWHERE:
            assert client.send("POST", path, form, headers).status == 403
    assert client.send("POST", "/logout", headers=ELSEWHERE[2]).status == 403
    assert client.send("POST", "/api/pause").status == 401
    assert service.rounds.ledger.head == before

    # The same requests do work, from the console's own origin.
    for path, form in FORMS.items():
        client.act(path, **form)
    assert [entry.by for _, entry in service.database.ledger(8) if hasattr(entry, "by")] == [
        "Night shift (shared token)"
    ] * 7  # no release waited for approval


def test_a_login_needs_the_token_and_a_name_and_ends(fresh, monkeypatch):
    client = Client(fresh.settings.web.url)
    for token in ("", "wrong", "é" * 43, fresh.token[:-1]):
        assert (client.log_in(token).status, client.cookie) == (403, "")
    for name in (" ", "x" * 65, "ana (proxy)", "The Coordinator", "a\x1b[2J"):
        assert (client.log_in(fresh.token, name).status, client.cookie) == (400, "")

    cookie = client.log_in(f" {fresh.token}\n").headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=Lax"} < set(cookie.split("; "))
    assert fresh.token not in cookie
    assert client.send("GET", "/").status == 200
    client.send("POST", "/logout")
    assert client.send("GET", "/").status == 303

    client.log_in(fresh.token)
    later = time.time() + sessions.LIFETIME_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert client.send("GET", "/").status == 303
