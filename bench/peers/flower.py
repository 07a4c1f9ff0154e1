"""Runs Flower's SecAgg+ workflow and client mod in one process, through its wire format."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from math import log2
from statistics import median
from time import process_time
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness.round_cost import RoundCost, rms_error

# Flower reads these on import. They turn off its telemetry and update check.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

from flwr import app, common, server
from flwr.client.mod import secaggplus_mod
from flwr.compat.common import recorddict_compat
from flwr.server import strategy, workflow
from flwr.server.workflow import constant
from flwr.supercore.inflatable import inflatable_object, inflatable_utils
from flwr.supercore.task_identity import TaskIdentity

_WEIGHT = 1000  # Flower's default maximum, which gives its best precision


class _Clients:
    """Replaces the grid of Flower's server, and counts each client's CPU time and bytes."""

    def __init__(self, updates: NDArray[np.float32]) -> None:
        self.updates = dict(enumerate(updates, start=100))
        self.cpu_seconds: defaultdict[int, float] = defaultdict(float)
        self.bytes_up: defaultdict[int, int] = defaultdict(int)
        self.bytes_down: defaultdict[int, int] = defaultdict(int)
        self._contexts = {node: _context(node) for node in self.updates}

    def send_and_receive(self, messages: Iterable[Any], **_: Any) -> list[Any]:
        return [_parse(*self._answer(m.metadata.dst_node_id, *_serialise(m))) for m in messages]

    def _answer(self, node: int, *wire: Any) -> tuple[str, dict[str, bytes]]:
        self.bytes_down[node] += sum(len(part) for part in wire[1].values())  # parsing empties it
        start = process_time()
        root, parts = _serialise(secaggplus_mod(_parse(*wire), self._contexts[node], self._train))
        self.cpu_seconds[node] += process_time() - start
        self.bytes_up[node] += sum(len(part) for part in parts.values())
        return root, parts

    def _train(self, request: Any, context: Any) -> Any:
        update = common.ndarrays_to_parameters([self.updates[context.node_id]])
        outcome = common.FitRes(common.Status(common.Code.OK, ""), update, _WEIGHT, {})
        return app.Message(recorddict_compat.fitres_to_recorddict(outcome, False), reply_to=request)


def _context(node: int) -> Any:
    return app.Context(1, node, {}, app.RecordDict(), {})


def _serialise(message: Any) -> tuple[str, dict[str, bytes]]:
    with inflatable_object.no_object_id_recompute():
        parts = inflatable_object.get_all_nested_objects(message)
        return message.object_id, {name: part.deflate() for name, part in parts.items()}


def _parse(root: str, parts: dict[str, bytes]) -> Any:
    return inflatable_utils.inflate_object_from_contents(root, parts)


def flower_round(updates: NDArray[np.float32]) -> RoundCost:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    count, size = updates.shape
    clients, manager = _Clients(updates), server.SimpleClientManager()
    for node in clients.updates:
        manager.register(SimpleNamespace(cid=str(node), node_id=node))
    everyone = strategy.FedAvg(min_fit_clients=count, min_available_clients=count)
    context = server.LegacyContext(_context(1), strategy=everyone, client_manager=manager)
    state, model = context.state, common.ndarrays_to_parameters([updates[0]])
    state[constant.MAIN_CONFIGS_RECORD] = app.ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    state[constant.MAIN_PARAMS_RECORD] = recorddict_compat.parameters_to_arrayrecord(model, True)
    shares = min(count, 2 * int(log2(count)) + 1)

    start = process_time()
    workflow.SecAggPlusWorkflow(shares, shares // 2 + 1)(clients, context)
    server_seconds = process_time() - start - sum(clients.cpu_seconds.values())

    summed = recorddict_compat.arrayrecord_to_parameters(state[constant.MAIN_PARAMS_RECORD], True)
    return RoundCost(
        1e3 * median(clients.cpu_seconds.values()),
        1e3 * server_seconds,
        median(clients.bytes_up.values()) / size,
        median(clients.bytes_down.values()) / size,
        rms_error(common.parameters_to_ndarrays(summed)[0], updates),
    )
