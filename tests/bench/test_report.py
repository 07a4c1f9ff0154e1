import math
import re

import pytest
from msgspec.structs import replace

from bench.report.page import render
from bench.report.results import (
    ExplainedAlert,
    Reason,
    ReliabilityBin,
    Report,
    Scores,
    TrainingRound,
)
from tests.consoles import chromium

ALERT = ExplainedAlert(
    row=7,
    label="scan",
    predicted="scan",
    p=1.0,
    faithfulness=0.93,
    top=[
        Reason("peer_familiarity", 0.2485, 100.0, 6.1),
        Reason("dst_port", 8080.0, 2575.0, 3.0),
        Reason("src_bytes", 2_500_000.0, 1184.0, 1.2),
        Reason("mean_gap_4", 0.0042, None, 0.9),
        Reason("proto", "udp", "tcp", -0.4),
    ],
)
REPORT = Report(
    synthetic=False,
    files=["conn.log"],
    layout="flows",
    model="compact",
    parameters=20_000,
    features=26,
    gateways=20,
    seed=0,
    training_rows=8000,
    test_rows=2000,
    held_out="by time",
    seconds=14.2,
    test=Scores(
        f1=0.985,
        precision=0.995,
        recall=0.975,
        accuracy=0.994,
        fpr=0.00125,
        auc=0.9991,
        ece=0.004,
        class_accuracy=0.99,
        float_f1=0.986,
        actions={"benign": 1580, "refer": 35, "intrusion": 385},
        classes=["benign", "scan", "beacon"],
        confusion=[[1598, 0, 2], [1, 295, 4], [9, 4, 87]],
        roc=[(0, 0), (0, 0.9), (0.00125, 0.975), (0.02, 0.995), (1, 1)],
        reliability=[
            ReliabilityBin(0.01, 0.005, 1590),
            ReliabilityBin(0.45, 0.3, 18),
            ReliabilityBin(0.99, 0.995, 392),
        ],
    ),
    rounds=[
        TrainingRound(n, 10, 230_000, 810_000, 0.3 + n % 3 / 50, 1 / n, 1 - 0.7**n)
        for n in range(1, 21)
    ],
    faithfulness=0.9,
    ranks={"new_peers_16": [90, 40, 9, 3, 1], "dst_port": [20, 30, 40, 9, 4]},
    alerts=[ALERT, replace(ALERT, label="benign", p=0.61)],
)
CHARTS = ["confusion", "roc", "reliability", "ranks", "f1", "loss", "bytes", "seconds"]

HOSTILE = [
    "<b>bold</b> &lt; 'so\"",
    '<a href="//x.invalid">a</a>',
    "<br>%{z} {{7*7}} $x$",
    "</title></script><script>document.body.remove()</script>",
    '"><img src=//x.invalid onerror=alert(1)>' + "long" * 60,
]


def with_classes(names):
    """Class n has n + 1 rows, and one more that was called benign."""
    size = len(names)
    confusion = [[(n + 1) * (m == n) + (m == 0) for m in range(size)] for n in range(size)]
    return replace(REPORT, test=replace(REPORT.test, classes=names, confusion=confusion))


def hostile_report():
    reasons = [Reason(name, name, name, 1.0) for name in HOSTILE]
    return replace(
        with_classes(["benign", *HOSTILE]),
        files=HOSTILE,
        layout=HOSTILE[3],
        model=HOSTILE[4],
        ranks={name: [5, 4, 3, 2, 1] for name in HOSTILE},
        alerts=[replace(ALERT, predicted=HOSTILE[3], label=HOSTILE[4], top=reasons)],
    )


@pytest.fixture(scope="module")
def browser(require):
    with chromium(require) as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    """Open a report from disk. The test fails on any console error or network request."""
    page = browser.new_page(offline=True)
    path = tmp_path / "report.html"
    errors, requests = [], []
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(report):
        path.write_text(render(report), "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def words(report):
    """The page's text, without a browser."""
    body = render(report).partition("<body>")[2].partition("<script>")[0]
    return " ".join(re.sub(r"<[^>]*>", " ", body).split())


def test_every_chart_is_drawn_on_desktop_in_print_and_on_a_phone(show):
    page = show(REPORT)
    for name in CHARTS:
        page.locator(f"#{name} :is(.point, .hm image)").first.wait_for(state="attached")

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.locator(".paper").wait_for()
    paper = 180 / 25.4 * 96
    drawings = page.locator(".chart .main-svg").all()
    assert max(box["x"] + box["width"] for box in (d.bounding_box() for d in drawings)) <= paper
    page.evaluate("dispatchEvent(new Event('afterprint'))")

    page.set_viewport_size({"width": 360, "height": 740})
    width = page.locator("#ranks .chart").evaluate("chart => chart.clientWidth")
    page.locator(f"#ranks .main-svg[width='{width}']").first.wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_markup_in_names_stays_text(show):
    page = show(hostile_report())
    for chart in ("confusion", "ranks"):
        assert set(HOSTILE[:3]) < set(page.locator(f"#{chart} .ytick").all_text_contents())
    assert page.locator(".alert tbody th").all_text_contents() == HOSTILE
    assert page.title() == "fedward report: " + ", ".join(HOSTILE)

    page.locator("#ranks .point").nth(1).hover(force=True)
    assert HOSTILE[1] in page.locator("#ranks .hovertext").text_content()
    assert page.locator("main :is(a, b, img, script)").count() == 0

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_rarest_of_too_many_classes_are_merged_in_the_chart_only(show):
    names = ["benign", *(f"attack {n}" for n in range(1, 40))]
    page = show(with_classes(names))
    drawn = page.locator("#confusion .ytick").all_text_contents()
    assert drawn == ["benign", *names[17:], "16 rarer classes"]
    assert page.locator("#confusion .xtick text:visible").count() == 25
    assert page.locator("#detection tbody th").all_text_contents() == names


def test_a_run_with_little_to_show_still_opens(show):
    benign_only = replace(REPORT.test, confusion=[[9, 0, 0], [0] * 3, [0] * 3], auc=None, fpr=0.0)
    diverged = [replace(REPORT.rounds[0], loss=math.nan)]
    page = show(
        replace(REPORT, test=benign_only, rounds=diverged, ranks={}, alerts=[], faithfulness=None)
    )
    assert page.inner_text("h1") == "The detector raised a false alarm on none of the benign flows."
    assert page.locator(".js-plotly-plot").count() == len(CHARTS) - 2


def test_the_headline_and_figures_come_from_the_report():
    text = words(REPORT)
    assert "caught 97.5% of attack flows and raised a false alarm on 0.12% of benign ones." in text
    assert "390 of 400 attack flows" in text
    assert "2 of 1,600 benign flows" in text
    assert "23 kB Per gateway: 1.15 bytes per parameter" in text
    assert "beacon 100 87.0% 9" in text


def test_a_figure_is_never_rounded_to_perfect():
    text = words(replace(REPORT, test=replace(REPORT.test, recall=0.99999, fpr=1e-6, f1=0.9997)))
    assert "caught over 99.99% of attack flows and raised a false alarm on under 0.01%" in text
    assert "F1 score 0.9997" in text


def test_only_synthetic_data_is_called_synthetic():
    assert "synthetic" not in words(REPORT)
    assert "not a measure of detection quality" in words(replace(REPORT, synthetic=True))


def test_reasons_show_their_units_and_the_usual_value():
    text = words(REPORT)
    assert "Familiarity of peer 0.25% 100% +6.1" in text
    assert "Service port 8080 2575 +3.0" in text
    assert "Bytes sent 2.5 MB 1.18 kB +1.2" in text
    assert "Mean gap, last 4 flows 4.2 ms not known +0.9" in text
    assert "False alarm Row 7 · probability of attack 61.0%" in text


def test_a_tables_columns_are_given_no_units_or_other_names():
    assert "src_bytes 2,500,000 1,184" in words(replace(REPORT, layout="table"))


def test_it_totals_the_download_explains_row_numbers_and_gives_icmp_no_port():
    ping = replace(ALERT, top=[Reason("dst_port", 0.0, 2575.0, 3.0)])
    text = words(replace(REPORT, alerts=[ping]))
    assert "All rounds, downloaded 16.2 MB" in text
    assert "Rows are numbered from 0" in text
    assert "Service port no port 2575" in text
