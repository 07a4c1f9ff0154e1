import dp_accounting as google
import numpy as np
import pytest

from bench.fleet import local_fleet
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk.errors import FleetError, ProtocolError
from edge_sdk.privacy.accountant import DELTA, Accountant
from edge_sdk.privacy.budget import SiteBudget
from edge_sdk.protocol import masking
from edge_sdk.protocol.masking import Vector, clip_and_add_noise
from edge_sdk.protocol.messages import threshold
from edge_sdk.protocol.tasks import Contribution, Task
from tests.fleets import CLASSES, accuracy, database, federate, site
from tests.samples import TABLE

SIZE = 5000
HALF = Accountant(1).multiplier(0.5)


def summed(update, *, noise, members, survivors):
    task = Task("train", b"", update_size=SIZE, scale=2, noise=noise)
    total = Vector(task, members)
    for _ in range(survivors):
        own = Vector(task, members)
        own.write(Contribution(np.zeros(0, int), update.astype(np.float32)))
        total.add(bytes(own))
    return total.read(())


@pytest.mark.parametrize(("members", "noise"), [(3, 0.01), (20, 4), (100, 1e4)])
def test_the_smallest_cohort_carries_the_full_noise(members, noise):
    group = summed(np.zeros(SIZE), noise=noise, members=members, survivors=threshold(members))
    assert group.update.std() == pytest.approx(2 * noise, rel=0.06)


def test_a_full_group_at_full_length_does_not_wrap():
    group = summed(1e9 * (np.arange(SIZE) == 0), noise=0.01, members=20, survivors=20)
    assert group.update[0] == pytest.approx(40, abs=0.2)
    assert group.clipped == 0


@pytest.mark.parametrize("size", [1, 1e30])
def test_no_update_exceeds_the_norm_that_the_noise_covers(size, monkeypatch):
    monkeypatch.setattr(masking, "discrete_gaussian", lambda *_: 0)
    update = np.random.default_rng(0).normal(0, size, SIZE).astype(np.float32)
    length = np.linalg.norm(clip_and_add_noise(update, scale=2, noise=9, members=20))
    assert 0.999 < length / masking.max_norm(9, 20) <= 1


@pytest.mark.parametrize("noise", [-1, 1e-9, float("nan")])
def test_out_of_range_noise_is_refused(noise):
    with pytest.raises(ValueError, match="noise"):
        Task("train", b"", noise=noise)


def test_spending_survives_a_restart_and_then_training_stops(tmp_path):
    for _ in range(2):
        SiteBudget(database(tmp_path / "state"), 1).spend(HALF)
    with pytest.raises(ProtocolError, match="past its site_epsilon"):
        SiteBudget(database(tmp_path / "state"), 1).spend(1000)


@pytest.mark.parametrize(
    "damage", ["DELETE FROM site_privacy", "UPDATE site_privacy SET exposure = NULL", None]
)
def test_a_damaged_or_lost_record_stops_training(damage):
    stored = database()
    SiteBudget(stored, 1)
    stored.executescript(damage or "DROP TABLE site_privacy")
    SiteBudget(stored, 1, lost=not damage)
    with pytest.raises(ProtocolError, match="past its site_epsilon"):
        SiteBudget(stored, 1).spend(1000)


@pytest.mark.parametrize("asked", [None, 5])
def test_the_coordinator_cannot_ask_for_less_noise(asked):
    wary = site(site_budget=SiteBudget(database(), 1))
    with pytest.raises(ProtocolError, match="site"):
        federate([wary.work] * 3, rounds=2, site_epsilon=asked)


def test_a_real_fleet_carries_the_noise_that_dp_accounting_asks_for():
    budget = SiteBudget(database(), 1)
    # Two of the three ask for no privacy themselves, and add their shares all the same.
    sites = [site(site_budget=budget), site(seed=1), site(seed=2)]
    with local_fleet([each.work for each in sites]) as fleet:
        federation = Federation(fleet.rounds.run, Plan(rounds=1, site_epsilon=1))
        training = federation.begin(fleet.names, TABLE, CLASSES)
        (group,) = federation.train(fleet.names, training).answer.groups
        with pytest.raises(FleetError, match="no group finished"):
            federation.train(fleet.names, training)
    event = google.GaussianDpEvent(float(group.update.std()) / 3)  # updates are cut to 3
    assert google.rdp.RdpAccountant().compose(event).get_epsilon(DELTA) == pytest.approx(
        1, abs=0.05
    )
    assert budget.accountant.epsilon(budget.spent) == pytest.approx(1)


def test_many_sites_still_learn_even_if_one_has_no_rows():
    sites = [site(2 * n, n, site_budget=SiteBudget(database(), 20)) for n in range(50)]
    federation, names, training = federate([s.work for s in sites], rounds=3, site_epsilon=20)
    assert sites[0].site_budget.spent == pytest.approx(1)
    assert accuracy(federation.finish(names, federation.export(names, training))[0]) > 0.9
