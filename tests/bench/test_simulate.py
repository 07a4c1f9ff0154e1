"""The main job through the command line: simulate, then score."""

import gzip
import json

import pytest

from edge_sdk import Detector, read_flows
from edge_sdk.trust.bundle_file import open_release
from tests.samples import table, write_table

QUICK = ("--rounds", 12, "--gateways", 4)
TABLES = [
    ("unsw-nb15", "train.csv.gz", "test.csv.gz"),
    ("unsw-nb15-raw", "first-10000.csv.gz", "headerless-3000.csv.gz"),
    ("cic-ids2017", "train.csv.gz", "test.csv.gz"),
    ("cic-ddos2019", "train.csv.gz", "test.csv.gz"),
    ("wustl-ehms", "train.csv.gz", "test.csv.gz"),
    ("nsl-kdd", "KDDTrain+.txt.gz", "KDDTest+.txt.gz"),
    ("iot-23", "CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz", None),
]


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def lines_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def own(fedward, tmp_path_factory):
    """A run on a user's own table, whose labels are in the user's own words."""
    folder, batch = tmp_path_factory.mktemp("own"), table()
    batch["finding"] = batch.pop("label")
    batch["finding"][batch["finding"] == "benign"] = "fine"
    write_table(folder / "own.csv", batch)
    flags = ("--label", "finding", "--benign", "fine", *QUICK)
    fedward("simulate", folder / "own.csv", *flags, "--out", folder)
    return folder


def test_ton_iot_meets_its_targets_with_default_settings(fedward, shared, tmp_path):
    train, test = (shared / f"data/ton-iot/{part}.csv.gz" for part in ("train", "test"))
    fedward("simulate", train, "--test", test, "--out", tmp_path)
    report = report_in(tmp_path)
    scores = report["test"]
    assert scores["f1"] >= 0.995
    assert scores["ece"] <= 0.01
    assert abs(scores["f1"] - scores["float_f1"]) <= 0.002
    assert not report["synthetic"]
    assert not report["objections"]
    for round_ in report["rounds"]:
        assert round_["participants"] == 20
        assert round_["bytes_up"] / 20 <= 1.25 * report["parameters"]

    assert len(report["sums"]) == 5 * (len(report["rounds"]) + 4)  # survey, moments, evaluations
    batches = set(map(tuple, report["sums"]))
    assert (len(batches), len({name for batch in batches for name in batch})) == (5, 20)

    # The report's figure is the one that a user gets from the bundle.
    lines = lines_of(fedward("score", test, "--model", tmp_path / "model.fwb"))
    with gzip.open(test, "rt") as file:
        attacks = [row.split(",")[-2] == "1" for row in file][1:]
    alerts = [line["p"] >= 0.5 for line in lines]
    caught = sum(alert and attack for alert, attack in zip(alerts, attacks, strict=True))
    assert 2 * caught / (sum(alerts) + sum(attacks)) == pytest.approx(scores["f1"])
    assert report["faithfulness"] >= 0.78


@pytest.mark.parametrize(("name", "train", "test"), TABLES, ids=[row[0] for row in TABLES])
def test_each_public_set_runs_unchanged(fedward, shared, tmp_path, name, train, test):
    folder = shared / "data" / name
    held_out = ("--test", folder / test) if test else ()
    rounds = 40 if name == "wustl-ehms" else 8  # its spoofing takes more rounds to learn
    flags = ("--rounds", rounds, "--gateways", 3)
    fedward("simulate", folder / train, *held_out, *flags, "--out", tmp_path)
    report = report_in(tmp_path)
    assert report["test"]["auc"] > 0.8
    assert report["held_out"] == ("test file" if test else "by time")


def test_the_demo_is_marked_synthetic_and_its_log_can_be_scored(fedward, tmp_path):
    assert "synthetic" in fedward("simulate", *QUICK, "--out", tmp_path).stdout
    assert report_in(tmp_path)["synthetic"]
    assert "This data is synthetic" in (tmp_path / "report.html").read_text()
    detector = Detector.load(tmp_path / "model.fwb")
    batches = list(read_flows(tmp_path / "conn.log"))
    right = sum((detector.score(batch).classes == batch["label"]).sum() for batch in batches)
    assert right > 0.95 * sum(len(batch["label"]) for batch in batches)


def test_a_file_without_labels_is_scored_and_explained_in_order(fedward, own, tmp_path):
    batch = table(rows=200, seed=5)
    path = write_table(tmp_path / "new.csv", batch, without=["label"])
    result = fedward("score", path, "--model", own / "model.fwb", "--explain")
    lines = lines_of(result)
    assert result.stderr == ""
    assert [line["row"] for line in lines] == list(range(200))
    assert sum(line["class"] == batch["label"][line["row"]] for line in lines) >= 196
    for line in lines:
        assert ("top" in line) == ("faithfulness" in line) == (line["action"] != "benign")
        assert len(line.get("top", "12345")) == 5
        for reason in line.get("top", ()):
            assert reason["value"] == batch[reason["feature"]][line["row"]]


def test_a_seed_repeats_the_model_but_never_the_keys(fedward, own, tmp_path):
    flags = ("--label", "finding", "--benign", "fine", *QUICK)
    for seed in ("0", "1"):
        fedward("simulate", own / "own.csv", *flags, "--seed", seed, "--out", tmp_path / seed)
    first, again, other = (
        open_release((folder / "model.fwb").read_bytes())
        for folder in (own, tmp_path / "0", tmp_path / "1")
    )
    assert first.payload == again.payload != other.payload
    assert first.signer.sign_key != again.signer.sign_key
    assert first.signer.box_key != again.signer.box_key


def assert_one_line(result, cause):
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (None, "empty"),
        (lambda labels: labels == "benign", "every row is benign"),
        (lambda labels: labels != "benign", "benign"),
        (lambda labels: slice(40), "too few for 20 gateways"),
    ],
)
def test_a_file_that_cannot_train_gets_a_one_line_error(fedward, tmp_path, rows, cause):
    path, batch = tmp_path / "bad.csv", table()
    path.touch()
    if rows:
        write_table(path, {name: column[rows(batch["label"])] for name, column in batch.items()})
    assert_one_line(fedward("simulate", path, "--out", tmp_path, status=1), cause)


def test_a_file_that_cannot_be_scored_gets_a_one_line_error(fedward, own, shared, tmp_path):
    def score(path, model=own / "model.fwb"):
        return fedward("score", path, "--model", model, status=1)

    assert_one_line(score(write_table(tmp_path / "a.csv", table(), without=["rate"])), "rate")
    assert_one_line(score(shared / "sensors/zeek/horizontal-scan.conn.log"), "horizontal-scan")
    assert_one_line(score(tmp_path / "absent.csv"), "absent.csv")
    assert_one_line(score(own / "own.csv", model=own / "own.csv"), "not a fedward bundle")
