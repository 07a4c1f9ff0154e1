"""That a run with default settings really goes through the defences of `aggregation`."""

import numpy as np

from edge_sdk.learn.queries import FIXED_POINT, Evaluate, Train, read_query
from edge_sdk.protocol.tasks import Contribution
from tests.fleets import federate, site


def test_one_poisoner_in_fifteen_does_not_move_the_weights():
    surveyed = site(100)

    def pushing(update):
        def work(task):
            if not isinstance(question := read_query(task), Train):
                return surveyed.work(task)
            counts = question.pack({"weight": FIXED_POINT, "loss": 0, "confusion": np.zeros(4)})
            return Contribution(counts, np.full(task.update_size, update, np.float32))

        return work

    fleet = [pushing(1)] + [pushing(0)] * 14
    federation, names, training = federate(fleet, rounds=0)
    groups = federation.train(names, training).answer.groups
    assert [len(group.members) for group in groups] == [3] * 5
    assert any(group.update.all() for group in groups)
    assert not training.velocity.any()


def test_a_group_with_false_errors_is_excluded_from_calibration_and_the_gate():
    honest = site(500)

    def poisoner(task):
        question, answer = read_query(task), honest.work(task)
        if isinstance(question, Evaluate):
            question.unpack(answer.counts)["outputs"][0, 60] = 10_000
        return answer

    federation, names, training = federate([poisoner, *[honest.work] * 8], rounds=3)
    _, groups = federation.finish(names, federation.export(names, training))
    assert [group["outputs"].sum() < 500 for group in groups] == [True, True]
