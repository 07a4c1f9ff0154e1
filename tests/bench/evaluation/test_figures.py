"""The arithmetic of an evaluation, on made-up predictions."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference

from bench.data.dataset import Dataset, Split
from bench.evaluation.column_mapping import as_canonical, canonical_columns
from bench.evaluation.estimates import Evaluator, wilson_upper_bound
from bench.evaluation.experiments import Predictions
from bench.evaluation.learners import mislabelled
from bench.evaluation.studies import leakage
from edge_sdk.features.architecture import Architecture
from tests.samples import TABLE, table

CLASSES = ("benign", "exfiltration", "flood")


def dataset(training, test):
    def part(batch):
        rows = np.arange(len(batch["label"]))
        return Split.of(TABLE, batch | {"row": rows, "file": 0 * rows}, Architecture())

    return Dataset(TABLE, CLASSES, part(training), part(test), "test file")


@pytest.fixture(scope="module")
def data():
    return dataset(table(2000, 0), table(2000, 1))


def guesses(evaluator, seed):
    rng = np.random.default_rng(seed)
    p = 1 / (1 + np.exp(-rng.normal(4 * evaluator.attack - 2, 2)))
    return Predictions.of(p, np.where(rng.random(len(p)) < 0.8, evaluator.truth.clip(1), 1))


def test_figures_agree_with_scikit_learn(data):
    evaluator = Evaluator(data)
    predicted = guesses(evaluator, 0)
    figures, p, attack = evaluator.figures(predicted), predicted.p, evaluator.attack
    assert figures["f1"] == pytest.approx(reference.f1_score(attack, p >= 0.5))
    assert figures["auc"] == pytest.approx(reference.roc_auc_score(attack, p))
    assert figures["macro_f1"] == pytest.approx(
        reference.f1_score(evaluator.truth, predicted.classes, average="macro")
    )
    paid = np.where(p < 0.05, 5 * attack, np.where(p > 0.75, ~attack, 0.25))
    assert figures["expected_cost"] == pytest.approx(paid.mean())


def test_an_interval_is_as_wide_as_the_binomial_one_and_sd_is_between_seeds(data):
    evaluator = Evaluator(data)
    seeds = [guesses(evaluator, 0), guesses(evaluator, 1)]
    one = evaluator.estimates(seeds[:1], "accuracy")["accuracy"]
    exact = binomtest(round(2000 * one.mean), 2000).proportion_ci()
    assert one.interval == pytest.approx(tuple(exact), abs=0.004)
    assert one.sd is None
    each = [evaluator.figures(seed)["accuracy"] for seed in seeds]
    assert evaluator.estimates(seeds)["accuracy"].sd == pytest.approx(np.std(each, ddof=1))


def test_consecutive_mistakes_widen_the_interval_of_rows_in_time_order(data):
    widths = []
    for ordered in (False, True):
        layout = type(TABLE)(TABLE.name, TABLE.numbers, ordered=ordered)
        evaluator = Evaluator(replace(data, layout=layout))
        predicted = Predictions.of(1.0 * (evaluator.attack ^ (np.arange(2000) < 200)), 1)
        widths.append(np.ptp(evaluator.estimates([predicted])["accuracy"].interval))
    assert widths[1] > 3 * widths[0]


@pytest.mark.parametrize("alarms", [0, 7])
def test_the_bound_on_false_alarms_is_wilsons(alarms):
    expected = binomtest(alarms, 500).proportion_ci(method="wilson").high
    assert wilson_upper_bound(alarms / 500, 500) == pytest.approx(expected, rel=1e-3)


def test_clean_data_gets_no_warning(data):
    assert leakage.warnings(data) == []


def test_a_column_that_nearly_predicts_the_label_is_named():
    parts = table(2000, 0), table(2000, 1)
    for batch in parts:
        batch["noise"][20:] += 1000 * (batch["label"] != "benign")[20:]
    (warning,) = leakage.warnings(dataset(*parts))
    assert "'noise' alone nearly predicts the label" in warning


def test_rows_that_repeat_across_the_split_are_counted():
    training, test = table(2000, 0), table(500, 1)
    for name, column in test.items():
        column[:100] = training[name][:100]
    (warning,) = leakage.warnings(dataset(training, test))
    assert "100 of 500 test rows (20.0%) repeat a training row" in warning


def test_label_noise_flips_the_stated_share_of_training_labels_only(data):
    noisy = mislabelled(data, 0.05, np.random.default_rng(0))
    assert ((noisy.training.labels == "benign") != (data.training.labels == "benign")).sum() == 100
    assert noisy.test is data.test


def test_an_unknown_table_has_no_canonical_columns(data):
    assert canonical_columns(data) == ()


@pytest.mark.parametrize(
    ("file", "columns"),
    [
        ("ton-iot/test.csv.gz", 10),
        ("unsw-nb15/test.csv.gz", 10),
        ("unsw-nb15-raw/headerless-3000.csv.gz", 10),
        ("cic-ids2017/test.csv.gz", 8),
        ("wustl-ehms/test.csv.gz", 4),
        ("nsl-kdd/KDDTest+.txt.gz", 6),
    ],
)
def test_known_tables_give_their_canonical_columns(shared, file, columns):
    assert len(canonical_columns(Dataset.read([shared / "data" / file]))) == columns


def test_canonical_columns_are_in_canonical_units(shared):
    file = shared / "data/cic-ddos2019/test.csv.gz"
    data = Dataset.read([file], file)
    features = as_canonical(data, canonical_columns(data)).test.features
    # The file's first row: 20,777 microseconds, and two packets each way with 88 and 120 bytes.
    assert features.numbers[:, 0] == pytest.approx([0.020777, 2, 2, 168, 200, 84, 100, 53])
    assert features.texts[-1][0] == "udp"
