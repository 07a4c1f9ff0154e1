"""What a page shows when its data is old."""

import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from coordinator.pki.enrolment import CertificateAuthority
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.messages import HeartbeatStatus
from tests.consoles import PATIENCE
from tests.gateways import until


@pytest.fixture
def gateway(service, tmp_path):
    service.policy.pause(True)
    identity = CertificateAuthority.load(tmp_path / "authority").authority.enrol("icu")
    with Participant(identity, service.broker, work=id, on_release=id, heartbeat_s=0.5) as running:
        until(service.presence.ready)
        yield running


@contextmanager
def hanging(service):
    """Pages are drawn only once the block has ended."""
    ended = threading.Event()
    service.cases.count = lambda _: ended.wait() and 6
    try:
        yield
    finally:
        ended.set()


def test_a_page_is_marked_while_the_coordinator_hangs(page, service):
    with hanging(service):
        page.clock.run_for(10_000)
        expect(page.get_by_role("alert")).to_contain_text("out of date", **PATIENCE)
        expect(page.locator("#summary")).to_have_css("filter", "grayscale(1)")
    expect(page.locator("#stale")).to_be_hidden(**PATIENCE)


def test_a_table_with_the_focus_is_refreshed_or_else_marked(page, service, gateway):
    def refresh_with(problem):
        gateway.report(HeartbeatStatus(problem=problem))
        until(lambda: service.presence.members["icu"].presence.status.problem == problem)
        page.clock.fast_forward(5000)

    page.set_viewport_size({"width": 860, "height": 600})
    page.goto("/")
    table = page.get_by_role("region", name="Gateways")
    page.get_by_role("button", name="Find").focus()
    page.keyboard.press("Tab")
    table.evaluate("it => it.scrollLeft = 40")
    refresh_with("disk")
    expect(table).to_contain_text("disk", **PATIENCE)
    expect(table).to_be_focused()
    assert table.evaluate("it => it.scrollLeft") == 40

    page.keyboard.press("Tab")  # to a link, which must not move
    refresh_with("clock")
    expect(page.locator("#gateways[data-held^='Not updated since']")).to_be_visible(**PATIENCE)
    page.get_by_role("searchbox").focus()
    page.clock.fast_forward(5000)
    expect(table).to_contain_text("clock", **PATIENCE)
    assert page.locator("[data-held]").count() == 0


def test_a_stalled_coordinator_does_not_call_the_fleet_well(service, client, gateway, monkeypatch):
    until(lambda: "The fleet is well" in client.words("/"))
    monkeypatch.setattr(type(service), "stalled_s", 90)
    assert "states are 90 s out of date" in (text := client.words("/"))
    assert "The fleet is well" not in text
