import csv
import html
import io
import json
import re
import time

import msgspec
import time_machine
from msgspec.structs import replace

from bench.data import history
from coordinator.review.cases import Filed
from coordinator.store import inventories
from coordinator.store.inventories import DeviceFilter
from edge_sdk.protocol.messages import InventoryUpdate

KEY, PAGE = bytes(8), "/devices/device?gateway=icu&key=" + "00" * 8


def share(service, device, base=b"first", version=b"second", key=KEY):
    entry = device if isinstance(device, bytes) else msgspec.json.encode(device)
    return service.inventories.apply("icu", InventoryUpdate(base, version, ((key, entry),)))


def test_with_no_inventory_the_page_says_how_to_share_one(client):
    assert "share_inventory = true" in client.words("/devices")
    assert client.send("GET", PAGE).status == 404
    assert client.send("GET", "/devices/device?gateway=icu&key=zz").status == 404


def test_the_page_the_export_and_the_api_find_the_same_devices(fresh, client):
    history.add_devices(fresh, ["icu", "maternity"], 200)
    bearer = {"Authorization": f"Bearer {fresh.token}"}
    for query, count in {
        "": 200,
        "findings=true": 4,
        "gateway=icu": 100,
        "find=VENDOR-7.example+tcp/443": 5,
        "find=%25": 0,
    }.items():
        assert re.search(rf" {count} devices\b", client.words(f"/devices?{query}"))
        exported = client.send("GET", f"/devices?{query}&csv=true").text
        listed = client.send("GET", f"/api/devices?{query}&limit=1000", headers=bearer).text
        macs = [it["device"]["mac"] for it in json.loads(listed)]
        assert [row["mac"] for row in csv.DictReader(io.StringIO(exported))] == macs
        assert len(macs) == count
    assert "151 to 200 of 200" in client.words("/devices?page=99")


def test_a_search_has_the_pages_of_the_whole_list(fresh):
    history.add_devices(fresh, ["icu"], 7)
    for number, size in (0, 3), (2, 3), (9, 1):
        count, devices = fresh.inventories.page(DeviceFilter("pump"), 3, number)
        assert (count, len(devices)) == (7, size)
        assert (count, devices) == fresh.inventories.page(DeviceFilter(), 3, number)


def test_a_devices_page_has_its_own_incidents_and_its_changes(fresh, client):
    history.add_devices(fresh, ["icu"], 6)
    hosts = ("icu", "pump 0"), ("icu", "pump 1"), ("maternity", "pump 0")
    fresh.cases.add(Filed(at, history.incident(n, host=it)) for n, (at, it) in enumerate(hosts))
    device = history.device(0)
    moved = replace(device, addresses=["10.64.9.9"], talks_to=["new.example tcp/22"], peers=1)
    share(fresh, moved)
    page = client.words(PAGE)
    assert "Its address changed from 192.168.7.23 to 10.64.9.9." in page
    assert "It began to call new.example tcp/22." in page
    assert "1 unreviewed change" in page
    assert re.findall(r"from (pump \d+) to", page) == [device.name]


def test_texts_from_the_network_stay_text_in_pages_and_in_csv(fresh, client):
    text = '=HYPERLINK("x")<script>alert(1)</script>;@SUM(1)'
    lists = dict.fromkeys(("addresses", "talks_to", "findings"), (text,))
    texts = dict.fromkeys(("name", "mac", "type", "vendor", "location", "owner", "state"), text)
    share(fresh, history.device(0), b"", b"first")
    share(fresh, replace(history.device(0), **lists, **texts))
    for path in "/devices", PAGE:
        page = client.send("GET", path).text
        assert "<script>alert" not in page
        assert text in html.unescape(page)
    exported = client.send("GET", "/devices?csv=true").text
    for separator in ",;":
        cells = [it for row in csv.reader(io.StringIO(exported), delimiter=separator) for it in row]
        assert sum("HYPERLINK" in cell for cell in cells) > 5
        assert not any(cell.lstrip(' "').startswith(("=", "@")) for cell in cells)


def test_updates_out_of_turn_invalid_or_past_the_limit_store_nothing(fresh, monkeypatch):
    monkeypatch.setattr(inventories, "KEPT_DEVICES", 2)
    history.add_devices(fresh, ["icu"], 2)
    before, device, key = fresh.inventories.find(DeviceFilter()), history.device(7), b"7" * 8
    assert share(fresh, b"", base=b"other") == (b"first", [])
    version = b"first"
    for entry, cause in (
        (b"{", "invalid"),
        (replace(device, first_seen=1e300), "invalid"),
        (device, "too large"),
    ):
        version, (refusal,) = share(fresh, entry, version, version + b"+", key)
        assert cause in str(refusal)
    assert [it.device for it in fresh.inventories.find(DeviceFilter())] == [
        it.device for it in before
    ]


def test_an_inventory_that_is_not_confirmed_expires(fresh):
    history.add_devices(fresh, ["icu"], 2)
    fresh.run_time.advance(3600)
    for clock_days, run_days, left in (365, 1, 2), (29, 30, 2), (31, 1, 0):
        with time_machine.travel(time.time() + clock_days * 86_400):
            fresh.run_time.advance(run_days * 86_400)
            fresh.inventories.expire(fresh.run_time)
        assert fresh.inventories.count(DeviceFilter()) == left
