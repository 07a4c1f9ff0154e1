import json

import pytest
from msgspec.structs import replace

from coordinator.settings import ProxySettings
from coordinator.store.accounts import ROLES
from coordinator.web.api_routes import ROLE_OF
from coordinator.web.console.routes import ACTIONS, PAGES
from tests.consoles import Client

ANALYSTS_PATHS = ("/review/", "/api/cases/")


def call(client, token, method, path):
    response = client.send(method, path, headers={"Authorization": f"Bearer {token}"})
    return response.status, json.loads(response.text)


@pytest.mark.parametrize("role", ROLES)
def test_each_role_against_each_route(service, role):
    service.policy.pause(True)
    token, client = service.accounts.add("ana", role, by="a test"), Client(service.settings.web.url)
    client.log_in(token)
    routes = ROLE_OF | {("GET", path): it.role for path, it in PAGES.items()}
    routes |= {("POST", path): it.role for path, it in ACTIONS.items()}
    for (method, path), needed in routes.items():
        if method == "POST":
            assert needed == ("analyst" if path.startswith(ANALYSTS_PATHS) else "operator"), path
        headers = {"Authorization": f"Bearer {token}"} if path.startswith("/api/") else None
        status = client.send(method, path.replace("{number}", "1"), headers=headers).status
        assert status < 500, path
        assert (status == 403) == (ROLES.index(role) < ROLES.index(needed)), path
    people = {getattr(entry, "by", "") for _, entry in service.database.ledger(50)}
    assert ("ana" in people) == (role == "operator")
    assert ('action="/review/answer"' in client.send("GET", "/review/case?case=1").text) == (
        role != "viewer"
    )


def test_a_revoked_or_replaced_token_ends_at_once(fresh, fedward, tmp_path, monkeypatch):
    def account(command, *arguments, **expected):
        return fedward("coordinator", "account", command, settings, *arguments, **expected)

    settings, client = tmp_path / "client.toml", Client(fresh.settings.web.url)
    settings.write_text(f'state = "{fresh.settings.state}"\nweb.port = {fresh.settings.web.port}')
    monkeypatch.setenv("SUDO_USER", "ops")
    first = account("add", "Zoë & co", "--role", "operator").stdout.strip()
    client.log_in(first, "someone else")
    assert "<strong>Zoë &amp; co</strong>" in client.send("GET", "/").text
    assert not any(first.encode() in it.read_bytes() for it in fresh.settings.state.glob("*.db*"))

    monkeypatch.setenv("FEDWARD_TOKEN", first)
    second = account("add", "Zoë & co", "--role", "viewer").stdout.strip()
    assert (client.send("GET", "/").status, call(client, first, "GET", "/api/status")[0]) == (
        303,
        401,
    )
    monkeypatch.setenv("FEDWARD_TOKEN", second)
    assert "needs the role operator" in account("list", status=1).stderr

    monkeypatch.delenv("FEDWARD_TOKEN")
    client.log_in(second)
    account("revoke", "zoë & CO")
    assert (client.send("GET", "/").status, client.log_in(second).status) == (303, 403)
    assert "viewer    revoked" in account("list").stdout
    assert "no account" in account("revoke", "nobody", status=1).stderr
    assert [(it.role, it.by) for _, it in fresh.database.ledger(9, kinds=["account"])] == [
        ("", "ops (shared token)"),
        ("viewer", "Zoë & co"),
        ("operator", "ops (shared token)"),
    ]


def test_a_proxys_header_counts_only_with_its_secret_and_once_it_is_turned_on(fresh, tmp_path):
    def status(secret, name="ana", path="/"):
        headers = {"X-Forwarded-User": name, "Fedward-Proxy-Secret": secret}
        return Client(fresh.settings.web.url).send("GET", path, headers=headers).status

    def configure(**more):
        web = replace(fresh.settings.web, proxy=ProxySettings(tmp_path, **more))
        fresh.settings, fresh.proxy_secret = replace(fresh.settings, web=web), "s" * 16

    fresh.accounts.add("ana", "analyst", by="a test")
    assert status("") == 303
    configure()
    assert [status(""), status("s" * 15), status("s" * 16)] == [303, 303, 200]
    assert [status("s" * 16, "ben"), status("s" * 16, path="/api/status")] == [403, 401]
    configure(role="viewer")
    fresh.accounts.revoke("ana", by="a test")
    assert [status("s" * 16, name) for name in ("ben", "ana", "ANA", "")] == [200, 403, 403, 303]


def test_cases_are_read_and_answered_through_the_api(service, client):
    token = service.accounts.add("a ticket system", "analyst", by="a test")
    _, (case,) = call(client, token, "GET", "/api/cases?find=port+3")
    path = f"/api/cases/{case['id']}"
    answer = f"{path}/answer?revision={case['revision']}&verdict="
    assert call(client, token, "POST", f"{path}/answer?verdict=benign")[0] == 400
    assert call(client, token, "POST", f"{answer}benign")[1]["answer"]["by"] == "a ticket system"
    status, refusal = call(client, token, "POST", f"{answer}attack")
    assert (status, "a ticket system answered benign" in refusal["error"]) == (409, True)
    _, whole = call(client, token, "GET", path)
    assert [(it["gateway"], it["delivery"]) for it in whole["incidents"]] == [("icu", "on its way")]
    undo = f"{path}/undo?revision={whole['history'][0]['revision']}"
    assert call(client, token, "POST", undo)[1]["state"] == "waiting"
    assert call(client, token, "GET", "/api/cases/99")[0] == 404


def test_a_link_survives_the_login_but_leads_nowhere_else(service):
    client = Client(service.settings.web.url)
    login = client.send("GET", "/review/case?case=2").headers["Location"]
    form = {"name": "ana", "token": service.token}
    assert client.send("POST", login, form).headers["Location"] == "/review/case?case=2"
    for elsewhere in "//elsewhere.invalid", "/logout", "/review%3F%0D%0Aa:b":
        assert client.send("POST", f"/login?next={elsewhere}", form).headers["Location"] == "/"
    client.log_in(service.token)
    assert client.send("GET", "/fleet").headers["Location"] == "/"
    assert "The console has no such page" in client.words("/cases")


def test_an_auditor_finds_who_did_what(service, client):
    (ana := Client(client.url)).log_in(service.accounts.add("ana", "operator", by="ben"))
    ana.act("/review/answer", case=2, revision=1, verdict="benign")
    client.act("/policy/apply", rho=9, budget=3)
    text, today = client.words("/ledger?by=ANA"), service.database.ledger(1)[0][1].time[:10]
    assert ("Case 2 : answered benign" in text, "budget" in text, "token" in text) == (
        True,
        False,
        False,
    )
    assert "The account of ana got a new token, as operator. ben" in client.words("/ledger?by=b")
    decisions = client.words(f"/ledger?show=decisions&since={today}&until={today}")
    assert "miss 9," in decisions
    assert not set('{"') & set(decisions.partition("What happened")[2])
    assert "No entry matches" in client.words("/ledger?until=2020-01-01")
