"""The console as sites run it: behind nginx with TLS, on mosquitto, and during a canary trial."""

import getpass
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

from bench.data import history
from coordinator.fleet.embedded_broker import embedded_broker
from coordinator.settings import ProxySettings, ReleaseSettings, WebSettings
from coordinator.web.app import serving
from edge_sdk.mqtt.participant import Participant
from tests.brokers import Server, find, free_ports, mosquitto
from tests.consoles import Client, answer, chromium, press
from tests.coordinator.console.test_releases import offer
from tests.coordinator.test_sharing import NAME, Fleet, attack
from tests.gateways import until

ROOT = Path(__file__).parents[3]
SECRET = "0123456789abcdef"


def nginx(program, folder, port, console_port):
    """It serves the `location` block of docs/console.md. Everyone's password is `pw`."""
    location = re.search("```nginx\n(.*?)```", (ROOT / "docs/console.md").read_text(), re.S)[1]
    location = location.replace("8470", str(console_port)).replace("THE SECRET", SECRET)
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1"
    files = "-keyout", folder / "tls.key", "-out", folder / "tls.crt"
    subprocess.run([find("openssl"), *request.split(), *files], check=True, capture_output=True)
    (folder / "users").write_text("ana:{PLAIN}pw\nben:{PLAIN}pw\n")
    kinds = "client_body", "proxy", "fastcgi", "scgi", "uwsgi"
    (path := folder / "nginx.conf").write_text(
        f"daemon off; master_process off; user {getpass.getuser()}; pid nginx.pid; events {{}}"
        f" http {{ access_log off; {''.join(f'{kind}_temp_path {kind};' for kind in kinds)}"
        f" server {{ listen 127.0.0.1:{port} ssl; ssl_certificate tls.crt;"
        f" ssl_certificate_key tls.key; {location} }} }}"
    )
    return Server([program, "-p", folder, "-c", path, "-e", "stderr"], port)


def test_an_answer_goes_through_a_tls_proxy_and_mosquitto_to_its_gateway(require, tmp_path):
    program = find("nginx") or find(ROOT / ".venv-nginx/usr/sbin/nginx")
    require(program and find("mosquitto") and find("openssl"), "no nginx, mosquitto or openssl")
    port, console_port = free_ports(2)
    (secret := tmp_path / "proxy.secret").write_text(SECRET)
    web = WebSettings(port=console_port, proxy=ProxySettings(secret, role="viewer"))
    with ExitStack() as stack:
        fleet = Fleet(tmp_path, stack.enter_context(mosquitto(tmp_path)).url)
        service = stack.enter_context(fleet.coordinator(web=web))
        stack.enter_context(serving(service))
        stack.enter_context(nginx(program, tmp_path, port, console_port))
        gateway = stack.enter_context(fleet.gateway("icu", "full"))
        gateway.feed(attack())
        until(service.cases.queue)
        browser = stack.enter_context(chromium(require))

        def visit(name, **options):
            login = {"username": name, "password": "pw"}
            options |= {"http_credentials": login, "ignore_https_errors": True}
            page = browser.new_page(base_url=f"https://127.0.0.1:{port}", **options)
            page.goto("/review/case?case=1")
            return page

        service.accounts.add("ana", "analyst", by="a test")
        ben = visit("ben", extra_http_headers={"X-Forwarded-User": "ana"})
        assert "ben Role: viewer" in " ".join(ben.inner_text("footer").split())
        assert NAME in ben.inner_text("#incidents")
        assert ben.locator("#answer").count() == 0

        ana = visit("ana")
        assert "Case 1 is answered" in answer(ana, "Benign")
        assert "ana (through the fleet) answered" in gateway.notice("answer").message
        until(lambda: ben.reload() and "The gateway has the answer" in ben.inner_text("main"))

        # A token's cookie must not travel without TLS.
        ana.goto("/login")
        ana.get_by_label("Token").fill(service.accounts.add("cy", "viewer", by="a test"))
        press(ana, "Log in")
        assert [it["secure"] for it in ana.context.cookies()] == [True]

        fleet.ca.revoke(["icu"])
        service.rounds.revoke(fleet.ca.authority.revocations)
        until(lambda: ben.reload() and "and is now revoked" in ben.inner_text("main"))
        service.accounts.revoke("ana", by="a test")
        assert ana.reload().status == 403


def test_a_canary_trial_is_shown_and_a_rollback_ends_it(tmp_path):
    (port,) = free_ports(1)
    with ExitStack() as stack:
        fleet = Fleet(tmp_path, stack.enter_context(embedded_broker()))
        rules = ReleaseSettings(approval=True, canary_from=4, canary_share=0.25)
        service = stack.enter_context(fleet.coordinator(web=WebSettings(port=port), release=rules))
        stack.enter_context(serving(service))
        (client := Client(service.settings.web.url)).log_in(service.token)
        service.policy.pause(True)
        history.add_training(service, rounds=1, releases=1, observations=0)
        for name in "abcd":
            identity, options = fleet.ca.authority.enrol(name), {"heartbeat_s": 0.5}
            gateway = Participant(identity, service.broker, work=id, on_release=id, **options)
            stack.enter_context(gateway)
        until(lambda: "Live release 1 On 4 of 4 gateways" in client.words("/"))

        offer(service, 2)
        assert "a few of them try it first" in client.words(
            "/training/confirm?action=approve&number=2"
        )
        before_the_trial = client.seen("/training/roll-back")
        client.act("/training/approve", number=2)
        until(lambda: "Live release 1 On 3 of 4 gateways" in client.words("/"))
        assert "Release 2 is on trial at 1 gateway" in client.words("/")
        until(lambda: "The fleet is well" in client.words("/") and "4 healthy" in client.words("/"))
        assert re.search("Release 2 .* on trial .* On 1 gateway for", client.words("/training"))

        asked = client.words("/training/confirm?action=roll-back&number=1")
        assert "The trial of release 2 ends" in asked
        assert "not done" in client.act("/training/roll-back", number=1, seen=before_the_trial)
        assert re.search("Release 2 .* halted", client.act("/training/roll-back", number=1))
        until(lambda: "Live release 3 On 4 of 4 gateways" in client.words("/"))
        assert "on trial" not in client.words("/")
