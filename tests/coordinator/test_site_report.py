import html
import json
import re
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from bench.data import history
from bench.data.sensors import probes
from bench.ward import WARD_BUNDLE, ward_flows, write_conn_log
from coordinator.render.site_map import INTRUSION, MOST_ROWS, site_map
from coordinator.web.console.site_report import SiteState, site_report
from edge_sdk.flows import FeedSummary
from edge_sdk.incidents.inventory import InventoryEntry
from tests.gateways import START, Watched, configure, ordinary, until

MARKUP = '"><script>alert(1)</script><img src=x>'


def device(address, type_="", talks_to=(), **more):
    fields = {"mac": "", "name": "", "first_seen": START, "last_seen": START} | more
    return InventoryEntry(addresses=[address], type=type_, talks_to=list(talks_to), **fields)


def intrusion(source, peer):
    (filed,) = history.incidents(["icu"], 1, cases=1)
    example = filed.incident.examples[0]
    example = replace(example, flow=replace(example.flow, src_ip=source, dst_ip=peer))
    return replace(filed.incident, action="intrusion", examples=[example], addresses=[source])


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<main")[2])).split())


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


@pytest.mark.parametrize("types", [0, 5, 500])
def test_a_map_of_500_devices_is_small_and_loses_nobody(types):
    devices = [
        device(
            f"10.0.{n // 50}.{n % 50 + 1}",
            f"model {n % types}" if types else "",
            ["10.9.0.1 tcp/8883", f"host-{n}.vendor.example tcp/443"],
        )
        for n in range(500)
    ]
    devices.append(device("10.9.0.1", name="broker"))
    callers, peers, links = site_map(devices, [intrusion("10.0.3.7", "93.184.216.34")])
    assert len(callers) <= MOST_ROWS
    assert sum(len(row.hosts) for row in callers) == 500
    assert {row.label.name: len(row.hosts) for row in peers} == {
        "broker": 1,
        "vendor.example": 500,
        "93.184.216.34": 1,
    }
    (marked,) = (link for link in links if link.alarm == INTRUSION)
    assert marked is links[-1]
    assert callers[marked.left].hosts == {"10.0.3.7"}


def test_texts_from_the_network_stay_text_and_nothing_is_loaded():
    texts = dict.fromkeys(("name", "vendor", "location", "owner"), MARKUP)
    devices = [device("10.0.0.1", MARKUP, [f"{MARKUP} {MARKUP}"], findings=[MARKUP], **texts)]
    incident = replace(intrusion("10.0.0.1", "10.0.0.2"), host=MARKUP, reason=MARKUP)
    feeds = {MARKUP: FeedSummary(1, passed_over={MARKUP: 1})}
    page = site_report(
        SiteState(MARKUP, MARKUP, devices, [incident], feeds, [MARKUP], [MARKUP], {})
    )
    assert MARKUP in words(page)
    assert "script" not in {tag for tag, _ in tags(page)}
    targets = [it[key] for _, it in tags(page) for key in ("src", "href") if key in it]
    assert {target[:5].rstrip("abcdefghijklmnopqrstuvwxyz") for target in targets} == {"#", "data:"}


def test_an_empty_site_says_so():
    page = words(site_report(SiteState("icu", "nowhere", [], [], {}, [], [], {})))
    assert "No device has been seen" in page
    assert "There is no incident" in page


def test_a_report_on_files_has_the_incidents_of_detect_and_the_damage(fedward, tmp_path):
    write_conn_log(ward_flows(1000), log := tmp_path / "conn.log")
    log.write_text(log.read_text().replace("#close", "not a flow\n#close"))
    fedward("report", log, "--model", WARD_BUNDLE, "--out", out := tmp_path / "site.html")
    detected = fedward("detect", log, "--model", WARD_BUNDLE).stdout.splitlines()
    ids = {json.loads(line)["fedward"]["id"] for line in detected}
    assert set(re.findall(r" id (\w{12})", page := words(out.read_text()))) == ids != set()
    assert "1,000 flows" in page
    assert re.search(r"conn.log: .*line 1,?009", page)


def test_a_report_on_a_running_gateway_marks_answered_incidents(fedward, tmp_path):
    settings = configure(tmp_path, '[[device]]\nname = "pump 1"\naddress = "10.20.1.10"')
    with Watched(settings) as gateway:
        gateway.feed(ordinary())
        gateway.feed(probes(60, START, src_ip="10.20.1.10"))
        scan = until(lambda: [it for it in gateway.incidents if it.host == "pump 1"])[-1]
        gateway.ask("answer", id=scan.id, answer={"verdict": "attack", "by": "night shift"})
        fedward("report", settings, "--out", out := tmp_path / "site.html")
    page = words(out.read_text())
    assert "icu From the running gateway" in page
    assert "answered attack" in page
    assert "pump 1" in page.partition("By type.")[2]
