from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from bench.data import history
from bench.demo import synthetic_coordinator
from tests.consoles import MARKUP, PATIENCE, Client, chromium


@pytest.fixture
def fresh(tmp_path):
    """A coordinator to which nothing has happened."""
    # Playwright keeps an event loop running on this thread, where no other can be started.
    with ThreadPoolExecutor(1) as thread:
        stack = ExitStack()
        yield thread.submit(stack.enter_context, synthetic_coordinator(tmp_path)).result()
        thread.submit(stack.close).result()


@pytest.fixture
def service(fresh):
    """Release 2 is live, and six cases of one referral each wait."""
    history.add_training(fresh, rounds=60, releases=2, observations=4)
    fresh.cases.add(history.incidents(["icu"], 6, cases=6))
    return fresh


@pytest.fixture
def client(fresh):
    client = Client(fresh.settings.web.url)
    client.log_in(fresh.token)
    return client


@pytest.fixture(scope="module")
def browser(require):
    with chromium(require) as running:
        yield running


@pytest.fixture
def page(browser, service):
    """Logged in by keyboard. The test fails if a page complains, or asks another server."""
    url, complaints = service.settings.web.url, []
    page = browser.new_page(base_url=url)
    page.clock.install()
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda it: it.url.startswith((url, "data:")) or complaints.append(it.url))
    page.goto("/")
    expect(page.get_by_label("Token")).to_be_focused(**PATIENCE)
    page.keyboard.insert_text(service.accounts.add(MARKUP, "operator", by="a test"))
    with page.expect_navigation():
        page.keyboard.press("Enter")
    yield page
    page.close()
    assert complaints == []
