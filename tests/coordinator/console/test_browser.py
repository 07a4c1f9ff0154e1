import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from bench.data.history import incident
from coordinator.review.cases import Filed
from tests.consoles import MARKUP, PATIENCE

CHARTS = {"/": 0, "/review": 0, "/training": 3, "/explanations": 2, "/drift": 2, "/policy": 4}


def tab_to(page, target):
    for _ in range(30):
        page.keyboard.press("Tab")
        if target.evaluate("it => it === document.activeElement"):
            return
    pytest.fail(f"the keyboard does not reach {target}")


def enter(page):
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_every_chart_is_drawn_under_a_strict_policy_and_fits_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 740})
    for path, charts in (CHARTS | {"/ledger": 0, "/review/case?case=1": 0}).items():
        policy = page.goto(path).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
        drawn = page.locator(".chart:has(:is(.js-line, .point, .hm image))")
        expect(drawn).to_have_count(charts, **PATIENCE)
        assert page.evaluate("document.documentElement.scrollWidth") == 375, path


def test_on_a_phone_no_value_is_cut_and_charts_follow_the_theme(page):
    page.set_viewport_size({"width": 390, "height": 740})
    page.goto("/training")
    cut = "it => it.filter(box => box.scrollWidth > box.clientWidth).map(box => box.innerText)"
    assert page.locator(".scroll, tbody :is(td, th)").evaluate_all(cut) == []
    assert page.get_by_role("cell", name="State live").count() == 1
    line = page.locator(".js-line").first
    expect(line).to_have_css("stroke", "rgb(11, 110, 127)", **PATIENCE)
    page.emulate_media(color_scheme="dark")
    expect(line).to_have_css("stroke", "rgb(86, 191, 208)", **PATIENCE)
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 24, 30)")


def test_a_case_is_answered_and_undone_by_keyboard_and_markup_stays_text(page, service):
    service.cases.add([Filed("icu", incident(99, host=MARKUP, reason=MARKUP), destination=MARKUP)])

    def shows_as_text(times):
        assert page.inner_text("body").count(MARKUP) == times
        assert page.locator("b, img:not(.brand img)").count() == 0

    tab_to(page, page.get_by_role("link", name="Review"))
    enter(page)
    shows_as_text(4)  # the user, the case, its reason and its device
    tab_to(page, page.locator("tbody a").first)
    enter(page)
    shows_as_text(6)
    tab_to(page, page.get_by_label("An attack", exact=True))
    page.keyboard.press("ArrowDown")
    tab_to(page, page.get_by_label("Note"))
    page.keyboard.insert_text(MARKUP)
    enter(page)
    answer = service.cases.get(7).answer
    assert (answer.verdict, answer.by, answer.note) == ("benign", MARKUP, MARKUP)
    assert "Case 7 is answered: benign until" in page.inner_text("#message")

    page.goto("/ledger")
    shows_as_text(3)
    page.goto("/review/case?case=7")
    shows_as_text(10)
    tab_to(page, page.get_by_role("button", name="Undo"))
    enter(page)
    assert service.cases.get(7).answer is None


def test_pages_follow_the_fleet_and_the_policy_form(page, service):
    service.cases.add([Filed("icu", incident(99))])
    page.clock.fast_forward(5000)
    expect(page.locator(".badge")).to_have_text("7 waiting", **PATIENCE)

    page.goto("/policy")
    page.get_by_label("missed attack").fill("9")
    page.wait_for_selector("#effect :text('a miss as 9 false alarms')")
    page.wait_for_selector("#costs .point")
    assert page.locator("#costs .chart").first.evaluate("it => it.data[1].x") == [9]
    assert service.policy.controls.costs.miss == 5
    tab_to(page, page.get_by_role("button", name="Apply"))
    enter(page)
    assert "a miss as 9 false alarms" in page.inner_text(".confirm")
    assert service.policy.controls.costs.miss == 5
    tab_to(page, page.get_by_role("button", name="Apply"))
    enter(page)
    assert service.policy.controls.costs.miss == 9


def test_a_page_on_another_port_cannot_use_the_login(page, service):
    """The browser does send the cookie with this form, since the site is the same."""
    action = f"{service.settings.web.url}/training/pause"

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            form = f'<form method=post action="{action}"><button name=on value=true>Go'
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{form}".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            other = page.context.browser.new_page(storage_state=page.context.storage_state())
            other.goto(f"http://127.0.0.1:{server.server_port}")
            with other.expect_response(action) as sent:
                other.click("button")
            assert "fedward-" in sent.value.request.header_value("cookie")
            assert sent.value.status == 403
            other.close()
        finally:
            server.shutdown()
    assert not service.policy.controls.paused
