"""The asset list and the blocklists, as people and other programs save them."""

import pytest

from edge_sdk.errors import InputError
from edge_sdk.incidents.assets import read_assets
from edge_sdk.incidents.blocklist import Blocklist
from edge_sdk.incidents.devices import Device, Directory

MAC = "00:11:22:0a:bb:01"
PUMP = Device("A-17", mac=MAC, type="Pump X2", location="ICU, bed 4", owner="Biomed")


@pytest.mark.parametrize(
    "text",
    [
        f'mac,tag,model,location,owner\n{MAC},A-17,Pump X2,"ICU, bed 4",Biomed\n',
        "sep=;\nAssets by MAC; all wards\n\nOwner;Asset Tag;Model;Location;MAC Address\n;;;;\n"
        "Biomed; A-17 ;Pump X2;ICU, bed 4;00-11-22-0A-BB-01\n",
        "TAG\tMAC_ADDR\tMODEL\tLOCATION\tOWNER\r"
        'A-17\t0011.220a.bb01\tPump X2\t"ICU,\nbed 4"\tBiomed',
        "Machine|Tag #|Wi-Fi MAC|LAN MAC|Model|Ward|Department\n"
        "x|A-17|N/A|0:11:22:a:bb:1|Pump X2|ICU, bed 4|Biomed|\n",
        'tag,mac,model,location,owner\nA-17,="0011220ABB01",Pump X2,"ICU, bed 4",Biomed\n'
        'tag,mac,model,location,owner\nA-17,00 11 22 0a bb 01,Pump X2,"ICU, bed 4",Biomed\n',
    ],
)
def test_an_asset_list_reads_the_same_however_it_was_saved(text):
    assert read_assets(text, "assets.csv") == ([PUMP], [])


def test_rows_that_cannot_be_used_are_counted_by_cause():
    rows = ["tag,mac,ip", f"A,{MAC} / 00:11:22:0a:bb:02", "B,1.12E+11", "C,", "D", f"E,{MAC}"]
    devices, problems = read_assets("\n".join([*rows, "F,,10.1.0.9"]), "assets.csv")
    assert [(each.name, each.mac or each.address) for each in devices] == [
        ("A", MAC),
        ("A", "00:11:22:0a:bb:02"),
        ("F", "10.1.0.9"),
    ]
    unreadable, missing, repeated = problems
    assert "1 row whose MAC cannot be read" in unreadable
    assert "line 3, '1.12E+11'" in unreadable
    assert "2 rows with no MAC" in missing
    assert "line 6" in repeated


@pytest.mark.parametrize("text", ["", "tag,model\nA,B\n", "PK\x03\x04\x00", "x" * 200_000])
def test_what_is_no_asset_list_is_refused(text):
    with pytest.raises(InputError, match=r"assets\.csv: .*CSV"):
        read_assets(text, "assets.csv")


def test_an_assets_address_names_it_only_where_no_mac_is_known():
    assets, _ = read_assets(f"tag,mac,ip,model\nA-17,{MAC},10.1.0.5,Pump X2\0\0", "assets.csv")
    directory = Directory([], assets)
    assert directory.host("10.1.0.5", None) == "A-17"
    assert directory.entry_for("10.1.0.5", "", "").type == "Pump X2"
    assert directory.entry_for("10.1.0.5", "02:00:00:00:00:09", "") is None


def test_the_settings_overrule_the_asset_list_which_fills_their_blanks():
    own = Device("pump 12", mac=MAC.upper(), owner="ICU")
    ward = Device("ward", address="10.1.0.0/16", type="anything", general_purpose=False)
    entry = Directory([own, ward], [PUMP]).entry_for("10.1.0.5", MAC, "")
    assert (entry.name, entry.owner, entry.type) == ("pump 12", "ICU", "Pump X2")
    assert entry.general_purpose is False


LIST = """\
first_seen,indicator
# a comment
203.0.113.0 ; a single address that ends in zero bytes
2026-01-01,198.51.100.7,443,online
192.0.2.64/26
192.0.2.0/25
10.0.0.0/8
10.1.0.66
198.18.0.10 - 198.18.0.20
2001:db8:bad::/48
0.0.0.0 Hosts.Example another.example
127.0.0.1 localhost
hxxp://defanged[.]example:8080/payload
||adblock.example^
*.wild.example.
not an entry
"""


@pytest.mark.parametrize(
    ("listed", "unlisted"),
    [
        ("203.0.113.0", "203.0.113.1"),
        ("198.51.100.7", "198.51.100.8"),
        ("192.0.2.0", "192.0.1.255"),
        ("192.0.2.127", "192.0.2.128"),
        ("198.18.0.20", "198.18.0.21"),
        ("2001:db8:bad:1::5", "2001:db8:bae::"),
        ("10.1.0.66", "10.1.0.67"),
    ],
)
def test_a_blocklist_holds_addresses_networks_and_ranges(listed, unlisted):
    blocklist, is_local = Blocklist.parse(LIST, "bad.txt"), listed.startswith("10.")
    assert blocklist.has_address(listed, is_local=is_local)
    assert not blocklist.has_address(unlisted, is_local=is_local)


def test_a_blocklist_holds_names_and_all_under_them():
    blocklist = Blocklist.parse(LIST, "bad.txt")
    for name in ["hosts", "another", "defanged", "a.b.adblock", "x.wild"]:
        assert blocklist.has_name(f"{name}.example")
    for name in "example", "ghosts.example", "hosts.example.org", "localhost", "":
        assert not blocklist.has_name(name)
    assert blocklist.problems == [
        "bad.txt: left out 1 line with no address or name (first: line 16, 'not an entry')"
    ]


def test_a_web_page_is_no_blocklist_but_an_empty_file_is():
    assert not Blocklist.parse("# none today\n", "bad.txt").has_address("192.0.2.1", is_local=False)
    with pytest.raises(InputError, match="holds no address or name"):
        Blocklist.parse("<html>\n<p>Not found</p>\n", "bad.txt")
