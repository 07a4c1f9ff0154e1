"""Standard classifiers, untuned, trained on the pooled rows with the same features."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.data.dataset import Dataset, Split
from bench.evaluation.experiments import Predictions
from edge_sdk.features.encoder import Encoder
from edge_sdk.features.extract import columns_of
from edge_sdk.features.schema import agree_schema, histograms
from edge_sdk.learn.fedprox import train_centrally
from edge_sdk.learn.rows import Rows, label_indexes
from edge_sdk.models import layers

CLASSIC = ("decision tree", "SVM", "random forest", "LightGBM")
NETWORKS = ("CNN", "LSTM")

SVM_ROWS = 10_000  # a kernel's cost grows with the square of the rows
_SCHEDULE = ((600, 3e-3), (200, 5e-4))  # (steps, learning rate) for the networks


def predict(name: str, data: Dataset, seed: int) -> Predictions:
    labels = label_indexes(data.training.labels, data.classes)
    learner = _network if name in NETWORKS else _svm if name == "SVM" else _trees
    odds, classes = learner(name, data, labels, seed)
    # Few distinct values keep the bootstrap quick. Rounding down leaves every verdict as it was.
    return Predictions.of(0.5 + 0.5 * np.tanh(np.floor(100 * odds.astype(float)) / 200), classes)


_Outputs = tuple[NDArray[Any], NDArray[Any]]
"""For each test row, the log-odds of an attack and the likeliest class of attack."""


def _trees(name: str, data: Dataset, labels: NDArray[np.intp], seed: int) -> _Outputs:
    from lightgbm import LGBMClassifier
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.tree import DecisionTreeClassifier

    model = {
        "decision tree": DecisionTreeClassifier(),
        "random forest": RandomForestClassifier(),
        "LightGBM": LGBMClassifier(n_estimators=200, reg_lambda=1, n_jobs=1, verbose=-1),
    }[name].set_params(random_state=seed)
    model.fit(np.hstack(_columns(data, data.training)), labels)
    shares = np.zeros((len(data.test.labels), len(data.classes)))
    shares[:, model.classes_] = model.predict_proba(np.hstack(_columns(data, data.test)))
    odds = np.log(shares[:, 1:].sum(1) + 1e-12) - np.log(shares[:, 0] + 1e-12)
    return odds, shares[:, 1:].argmax(1) + 1


def _svm(_: str, data: Dataset, labels: NDArray[np.intp], seed: int) -> _Outputs:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import OneHotEncoder, StandardScaler
    from sklearn.svm import SVC

    # Always include one attack and one benign row, so that the rarer kind is never left out.
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    firsts = np.unique(labels[shuffled] > 0, return_index=True)[1]
    chosen = np.union1d(shuffled[firsts], shuffled[:SVM_ROWS])
    labels, count = labels[chosen], len(chosen)
    numbers, names = map(
        np.vstack,
        zip(*(_columns(data, p) for p in (data.training.take(chosen), data.test)), strict=True),
    )
    logs = np.arcsinh(np.nan_to_num(numbers))
    inputs = StandardScaler().fit(logs[:count]).transform(logs)
    if names.size:
        coder = OneHotEncoder(max_categories=16, handle_unknown="ignore", sparse_output=False)
        inputs = np.hstack([inputs, coder.fit(names[:count]).transform(names)])
    training, test, attack = inputs[:count], inputs[count:], labels > 0

    margins = SVC(C=10).fit(training, attack).decision_function(inputs)[:, None]
    odds = LogisticRegression().fit(margins[:count], attack).decision_function(margins[count:])
    if len(kinds := np.unique(labels[attack])) == 1:
        return odds, kinds
    return odds, SVC(C=10).fit(training[attack], labels[attack]).predict(test)


def _columns(data: Dataset, part: Split) -> tuple[NDArray[Any], NDArray[Any]]:
    """Numbers in their own units, and a code for each port and text."""
    numbers, limit = part.features.numbers.T, np.float64(1e30)
    names = part.features.cells[:, numbers.shape[1] : len(columns_of(data.layout))]
    return numbers.clip(-limit, limit).astype(np.float32), names


def _network(name: str, data: Dataset, labels: NDArray[np.intp], seed: int) -> _Outputs:
    """One half of `cnn-lstm`, reading a row's features as a sequence, in floats."""
    from edge_sdk.models.recurrent import Recurrent

    rows = Rows(data.training.features.cells[:, : len(columns_of(data.layout))], labels)
    sides = histograms(rows.cells[labels == 0]), histograms(rows.cells[labels > 0])
    encoder = Encoder(agree_schema(data.layout, *sides))
    fields = layers.Fields(tuple(layers.Dense(width, 16, "tanh") for width in encoder.widths))
    body: layers.Stack = (layers.LSTM(16, 64), layers.Newest())
    if name == "CNN":
        convolutions = (layers.Convolution(1, layers.Dense(3 * n, 2 * n)) for n in (16, 32))
        body = (*convolutions, layers.Pool(len(encoder.widths)))
    head = layers.Dense(64, 64), layers.Dense(64, len(data.classes), "logits")
    network = Recurrent(encoder.width, (fields, *body, *head))
    weights = train_centrally(network, encoder, rows, len(data.classes), _SCHEDULE, seed=seed)
    logits = network.logits(weights, encoder.encode(data.test.features.cells))
    return logits[:, 0], logits[:, 1:].argmax(1) + 1
