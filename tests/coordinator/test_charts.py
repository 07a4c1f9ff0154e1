import json
import math

import numpy as np
import pytest
from plotly import graph_objects

from coordinator.render import charts

FIGURES = {
    "by_round": charts.by_round(np.arange(3), {"loss": np.array([1, math.nan, 0.5])}, unit=" s"),
    "confusion": charts.confusion(["benign", "scan"], np.array([[990, 10], [0, 0]])),
    "roc": charts.roc([(0, 0), (0, 0.5), (2e-5, 0.9), (1, 1)], (0, 0.5)),
    "reliability": charts.reliability([0.1, 0.9], [0, 1], [400, 100]),
    "ranks": charts.rank_histogram(
        {"rare": [1, 0, 0, 0, 0], "never": [0] * 5, "common": [0, 1, 2, 3, 4]}
    ),
}


@pytest.mark.parametrize("name", FIGURES)
def test_plotly_knows_every_setting(name):
    """Plotly's script ignores a misspelt setting; its Python classes refuse one."""
    figure = json.loads(charts.to_json(FIGURES[name]))
    assert len(graph_objects.Figure(figure).data) == len(figure["data"])


def test_a_missing_number_becomes_a_gap():
    assert json.loads(charts.to_json(FIGURES["by_round"]))["data"][0]["y"] == [1, None, 0.5]


def test_confusion_is_shaded_by_share_of_the_true_class():
    assert FIGURES["confusion"]["data"][0]["z"] == [[0.99, 0.01], [0, 0]]


def test_no_false_alarms_sits_at_the_edge_of_the_log_axis():
    curve, chosen, _ = FIGURES["roc"]["data"]
    assert FIGURES["roc"]["layout"]["xaxis"]["ticktext"][0] == "0.001%"
    assert curve["x"] == pytest.approx([1e-5, 1e-5, 2e-5, 1])
    assert chosen["customdata"] == [0]


def test_ranks_list_the_commonest_reason_first():
    assert FIGURES["ranks"]["layout"]["yaxis"]["ticktext"] == ["common", "rare"]
    assert [bars["x"][0] for bars in FIGURES["ranks"]["data"]] == [0, 1, 2, 3, 4]
