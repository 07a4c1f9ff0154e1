"""`fedward evaluate` on a small synthetic table, with real fleets of three gateways."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from playwright.sync_api import sync_playwright

from bench.evaluation import baseline_models, learners
from bench.evaluation.executors import results_of
from bench.evaluation.experiments import Experiment, LabelledFiles, seeded
from bench.evaluation.studies import USUAL, evaluate, explanations
from bench.recipes import Recipe
from coordinator.releases import release_gate
from coordinator.training.plan import Plan
from edge_sdk.errors import InputError
from tests.samples import table, write_table

MARKUP = "<img src=x onerror=document.body.remove()>"
SMALL = ("--gateways", 3, "--rounds", 8)
RECIPE = Recipe(Plan(rounds=8), gateways=3)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    batch = table(3200)
    batch["label"][batch["label"] == "flood"] = MARKUP
    return write_table(tmp_path_factory.mktemp("data") / "rows.csv", batch)


@pytest.fixture(scope="module")
def out(fedward, file, tmp_path_factory):
    out = tmp_path_factory.mktemp("evaluation")
    fedward("evaluate", file, *SMALL, "--seeds", 2, "--workers", 1, "--out", out)
    return out


def stored(out):
    return {path.name: path.stat().st_mtime_ns for path in (out / "runs").iterdir()}


def test_one_command_runs_the_usual_studies(out):
    evaluation = json.loads((out / "evaluation.json").read_text())
    assert [*evaluation["skipped"]] == ["canonical"]
    assert {*evaluation["studies"], "canonical"} == set(USUAL)
    rows = evaluation["studies"]["baselines"]["tables"]["figures"]["rows"]
    assert len(rows) == 6
    for row in rows.values():
        low, high = row["f1"]["interval"]
        assert 0.95 < low <= row["f1"]["mean"] <= high
        assert row["f1"]["sd"] < 0.05


def test_the_page_draws_every_chart_offline_and_keeps_a_label_as_text(out, require):
    require(shutil.which("chromium"), "no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(offline=True, viewport={"width": 390, "height": 800}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((out / "evaluation.html").as_uri())
        page.locator("#cost-coverage .main-svg").first.wait_for()
        assert page.locator(".chart.js-plotly-plot").count() == 7
        assert page.get_by_role("rowheader", name=MARKUP).count() >= 1
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert errors == []


def test_a_second_run_on_a_dask_cluster_does_only_what_is_missing(fedward, file, out, tmp_path):
    from distributed import LocalCluster

    out = shutil.copytree(out, tmp_path / "out")
    first = json.loads((out / "evaluation.json").read_text())
    federated = [path for path in (out / "runs").iterdir() if b"rounds" in path.read_bytes()]
    federated[0].write_bytes(federated[0].read_bytes()[:100])
    before = stored(out)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=1, **settings) as cluster:
        options = "--seeds", 2, "--study", "cost", "--cluster", cluster.scheduler_address
        fedward("evaluate", file, *SMALL, *options, "--out", out)
        assert cluster.scheduler.n_tasks == 1
    assert {name for name, time in stored(out).items() if time != before[name]} == {
        federated[0].name
    }
    assert [*json.loads((out / "evaluation.json").read_text())["studies"]] == ["detection", "cost"]
    assert first["sha256"] == json.loads((out / "evaluation.json").read_text())["sha256"]


def test_the_other_studies(file, out, tmp_path):
    names = "label-noise", "input-noise", "personal", "new-class", "answers", "transfer"
    batch = table(1000, seed=1)
    batch["label"][batch["label"] == "exfiltration"] = "benign"
    target = LabelledFiles.of([write_table(tmp_path / "other.csv", batch)])
    runs = shutil.copytree(out / "runs", tmp_path / "runs")
    with ThreadPoolExecutor(1) as executor:
        run = Experiment(LabelledFiles.of([file]), RECIPE)
        studies = evaluate(run, names, executor, runs, seeds=1, target=target).studies
    assert set(studies) == {"detection", *names}
    carried = studies["transfer"].tables["figures"].rows
    assert carried["as it is"]["fpr"].mean > 0.15 > 0.05 > carried["personalised"]["fpr"].mean
    learned = studies["new-class"].tables["classes"].rows["exfiltration"]
    assert learned["caught_before"].mean < 0.5 < 0.9 < learned["caught_after"].mean


def test_the_summary_says_when_the_gate_would_refuse_the_detector(file, tmp_path, monkeypatch):
    monkeypatch.setattr(release_gate, "MAX_ECE", -1)
    with ThreadPoolExecutor(1) as executor:
        run = Experiment(LabelledFiles.of([file]), Recipe(Plan(rounds=1), gateways=3))
        finding = evaluate(run, [], executor, tmp_path, seeds=1).studies["detection"]
    assert "A running fleet would not release 1 of 1: at seed 0, its " in finding.summary


def test_finished_results_are_kept_after_a_failure(file, tmp_path, monkeypatch):
    good = Experiment(LabelledFiles.of([file]), RECIPE, "decision tree")
    monkeypatch.setitem(learners.LEARNERS, "failing", lambda *_: wait_for_a_result(tmp_path))
    with ThreadPoolExecutor(1) as executor, pytest.raises(InputError, match="interrupted"):
        results_of([good, msgspec.structs.replace(good, learner="failing")], executor, tmp_path)
    # An executor that has shut down refuses work, so this result can come only from the disk.
    assert list(results_of([good], executor, tmp_path)) == [good]
    with pytest.raises(RuntimeError):
        results_of([seeded(good, 1)], executor, tmp_path)


def wait_for_a_result(folder):
    while not any(folder.glob("*.run")):
        pass
    raise InputError("interrupted")


def test_workers_end_when_their_parent_is_killed():
    script = (
        "import os; from bench.evaluation.executors import local_workers\n"
        "with local_workers(1) as pool: os._exit(pool.submit(abs, -7).result())"
    )
    # A worker that lived on would hold the pipes open.
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=120, check=False
    )
    assert ended.returncode == 7


def test_a_worker_refuses_a_file_that_has_changed(tmp_path):
    path = write_table(tmp_path / "rows.csv", table(200))
    run = Experiment(LabelledFiles.of([path]), RECIPE, "decision tree")
    write_table(path, table(200, seed=1))
    with pytest.raises(InputError, match="the data has changed"):
        learners.run_experiment(run)


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ("baseline", "no study is called 'baseline': choose from detection, "),
        ("transfer", "cannot run the study transfer: .* --transfer-to"),
    ],
)
def test_a_study_that_cannot_run_is_refused_before_any_run(file, tmp_path, study, message):
    with pytest.raises(InputError, match=message):
        evaluate(Experiment(LabelledFiles.of([file]), RECIPE), [study], None, tmp_path, seeds=1)


def test_the_studies_that_need_torch(file, out, tmp_path, monkeypatch):
    monkeypatch.setattr(baseline_models, "_SCHEDULE", ((60, 0.01),))
    monkeypatch.setattr(explanations, "_EXPLAINED", 40)
    runs = shutil.copytree(out / "runs", tmp_path / "runs")
    with ThreadPoolExecutor(1) as executor:
        run, names = Experiment(LabelledFiles.of([file]), RECIPE), ["networks", "cost-steps"]
        studies = evaluate(run, names, executor, runs, seeds=1, rounds=3).studies
    networks = studies["networks"].tables["figures"].rows
    assert min(networks["CNN"]["f1"].mean, networks["LSTM"]["f1"].mean) > 0.9
    steps = studies["cost-steps"].tables["published"].rows
    gated = steps["+ entropy gate"]
    assert gated["referred"].mean == pytest.approx(0.1, abs=0.002)
    assert gated["expected_cost"].mean >= gated["referred"].mean
    total = sum(step["this_step"] for step in steps.values())
    assert total == pytest.approx(steps["+ faithfulness gate"]["saving"])
