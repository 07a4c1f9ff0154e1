from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bench.data import history
from bench.demo import synthetic_coordinator
from tests.consoles import Client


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
