"""Small fleets on the synthetic table, summed in memory."""

import sqlite3

import msgspec
import numpy as np

from bench.harness.unmasked_fleet import UnmaskedFleet
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk.detect.scorer import Scorer
from edge_sdk.features.extract import Extractor
from edge_sdk.learn.rows import Rows, label_indexes
from edge_sdk.learn.site import Site
from edge_sdk.privacy.budget import RowBudget
from edge_sdk.protocol.tasks import Task
from tests.samples import TABLE, table

CLASSES = ("benign", "exfiltration", "flood")


class Database(sqlite3.Connection):
    def __del__(self):
        self.close()


def database(path=":memory:"):
    return sqlite3.connect(path, factory=Database, check_same_thread=False)


def labelled(rows=2000, seed=0):
    batch = table(rows, seed)
    return Extractor(TABLE).extract(batch).cells, batch["label"]


def indexed(rows=2000, seed=0):
    cells, labels = labelled(rows, seed)
    return Rows(cells, label_indexes(labels, CLASSES))


def site(rows=2000, seed=0, epsilon=None, **options):
    budget = RowBudget(database(), epsilon) if epsilon else None
    return Site(TABLE, *labelled(rows, seed), budget=budget, **options)


def task(question, model=b"", **fields):
    return Task(question.kind, msgspec.msgpack.encode(question), model, **fields)


def federate(workers, rounds=10, **settings):
    """Returns the federation, its gateways' names, and the run at its last round."""
    fleet, plan = UnmaskedFleet(workers), Plan(rounds=max(rounds, 1), **settings)
    federation = Federation(fleet.run, plan)
    training = federation.begin(fleet.names, TABLE, CLASSES)
    for _ in range(rounds):
        federation.train(fleet.names, training)
    return federation, fleet.names, training


def accuracy(model):
    cells, labels = indexed(seed=999)
    scorer = Scorer(model)
    return np.mean((scorer.classify(scorer.outputs(cells)) > 0) == (labels > 0))
