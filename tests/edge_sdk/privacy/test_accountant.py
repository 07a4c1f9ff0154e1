import dp_accounting as google
import numpy as np
import pytest

from edge_sdk.errors import InputError
from edge_sdk.learn import site as site_module
from edge_sdk.learn.observation import Unobserved
from edge_sdk.learn.queries import Observe, Query
from edge_sdk.privacy.accountant import DELTA, Accountant
from edge_sdk.protocol.tasks import Contribution
from edge_sdk.trust import secure_random
from tests.fleets import CLASSES, federate, labelled, site, task
from tests.samples import TABLE


def googles_epsilon(events, orders=None):
    accountant = google.rdp.RdpAccountant(orders)
    return accountant.compose(google.ComposedDpEvent(events)).get_epsilon(DELTA)


def sampled(multiplier, rate, steps):
    step = google.PoissonSampledDpEvent(rate, google.GaussianDpEvent(multiplier))
    return google.SelfComposedDpEvent(step, steps)


@pytest.mark.parametrize("epsilon", [0.5, 1, 2, 4])
@pytest.mark.parametrize(("rate", "steps"), [(1, 1), (1, 50), (0.08, 200), (0.01, 5000)])
def test_epsilon_agrees_with_dp_accounting(epsilon, rate, steps):
    multiplier = Accountant(epsilon).multiplier(1, sampling_rate=rate, steps=steps)
    assert googles_epsilon([sampled(multiplier, rate, steps)]) == pytest.approx(epsilon, rel=0.02)


@pytest.mark.parametrize("epsilon", [0.05, 8, 100])
def test_far_from_one_a_fixed_order_overestimates_epsilon(epsilon):
    multiplier = Accountant(epsilon).multiplier(1, sampling_rate=0.08, steps=200)
    events = [sampled(multiplier, 0.08, 200)]
    assert googles_epsilon(events, orders=[Accountant(epsilon).order]) <= epsilon * (1 + 1e-6)


def test_the_noise_of_a_whole_run_adds_up_to_the_epsilon_reported(monkeypatch):
    events, watched = [], site(epsilon=1)
    train_locally, pack_privately = site_module.train_locally, Query.pack_privately

    def train(*args, settings, private, **rest):
        events.append(sampled(private.multiplier, private.sampling_rate, settings.steps))
        return train_locally(*args, settings=settings, private=private, **rest)

    def pack(query, counts, multiplier):
        events.append(google.GaussianDpEvent(multiplier))
        return pack_privately(query, counts, multiplier)

    monkeypatch.setattr(site_module, "train_locally", train)
    monkeypatch.setattr(Query, "pack_privately", pack)

    def peer(task):
        update = np.zeros(task.update_size, np.float32)
        return Contribution(np.zeros(task.counts_size, int), update)

    federation, names, training = federate([watched.work, peer, peer], rounds=6)
    model, _ = federation.finish(names, federation.export(names, training))
    traffic, players = Unobserved(epsilon=1), len(model.schema.features())
    traffic.add(labelled()[0])
    query = Observe(
        layout=TABLE, classes=CLASSES, max_rows=99, seed=0, players=players, max_explained=8
    )
    traffic.work(task(query, model.encode()))

    reported = watched.budget.accountant.epsilon(watched.budget.most_spent)
    assert len(events) == 1 + 6 + 2 + 1
    assert reported == pytest.approx(1)
    assert googles_epsilon(events) == pytest.approx(reported, rel=0.02)


@pytest.mark.parametrize("epsilon", [0, -1, 1e6, float("nan")])
def test_an_out_of_range_epsilon_is_refused(epsilon):
    for make in Accountant, lambda epsilon: Unobserved(epsilon=epsilon):
        with pytest.raises(InputError, match="epsilon must be"):
            make(epsilon)


def test_gaussian_noise_is_normal_and_never_repeats():
    drawn = secure_random.gaussian(400_001)
    expected = [-3.0902, -1.2816, 0, 1.2816, 3.0902]
    np.testing.assert_allclose(
        np.quantile(drawn, [0.001, 0.1, 0.5, 0.9, 0.999]), expected, atol=0.1
    )
    assert abs(np.corrcoef(drawn[:200_000], drawn[200_001:])[0, 1]) < 0.02
    assert (secure_random.gaussian(8) != secure_random.gaussian(8)).all()


@pytest.mark.parametrize("sigma", [0.4, 1.5, 6])
def test_discrete_noise_has_the_gaussians_probabilities(sigma):
    values = np.arange(-60, 61)
    expected = np.exp(-(values**2) / (2 * sigma**2))
    seen = np.bincount(secure_random.discrete_gaussian(sigma, 200_000) + 60, minlength=len(values))
    np.testing.assert_allclose(seen / 200_000, expected / expected.sum(), atol=0.007)
