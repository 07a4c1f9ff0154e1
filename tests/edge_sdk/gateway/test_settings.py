import pytest

from edge_sdk import InputError
from edge_sdk.service.gateway_settings import load_settings

CLEAN = """\
name = "Intensivstation Süd"
referrals_a_day = 5

[[sink]]
file = "eve.json"
format = "ocsf"

[[device]]
name = "Pump"
mac = "AA:BB:CC:00:00:01"
criticality = "high"

[[allow]]
reason = "inventory"
host = "10.0.0.0/24"
class = "scan"
until = 2030-01-31
"""


def loaded(tmp_path, text, encoding="utf-8"):
    (tmp_path / "g.toml").write_bytes(text.encode(encoding))
    return load_settings(tmp_path / "g.toml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r").replace(" ", "\N{NO-BREAK SPACE}"), "utf-8"),
        (CLEAN.replace("\n", "  \r\n\r\n"), "utf-8"),
        (CLEAN.replace("referrals_a_day = 5", 'Referrals-A-Day = "5"'), "utf-8"),
        (CLEAN.replace("[[sink]]", "[SINK]").replace("ocsf", "OCSF"), "utf-8"),
        (CLEAN.replace("high", "High").replace("2030-01-31", '"2030-01-31"'), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, text, encoding):
    settings = loaded(tmp_path, text, encoding)
    assert settings == loaded(tmp_path, CLEAN)
    assert (settings.referrals_a_day, settings.sinks[0].file) == (5, tmp_path / "eve.json")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("Ward 3 gateway\n" + CLEAN, "line 1, column 6"),
        (CLEAN.replace('"Pump"', "\u201cPump\u201d"), "line 9"),
        (CLEAN.replace("referrals_", "referals_"), "did you mean `referrals_a_day`"),
        (CLEAN + 'model = "m.fwb"', "allow number 1: .* belongs to the .section. above"),
        (CLEAN.replace('reason = "inventory"', ""), "allow number 1: it needs `reason`"),
        (CLEAN.replace("high", "vital"), "device number 1, criticality: .*'vital'"),
        (CLEAN.replace(":01", ""), "is not a MAC address"),
        (CLEAN.replace("/24", "/33"), "'10.0.0.0/33' is not an IP address or network"),
        (CLEAN.replace("2030-01-31", '"01/02/2030"'), "until"),
        ('[[allow]]\nreason = "all"', "it would cover every flow"),
        ('[[sink]]\nsyslog = "siem:514"', "is not udp://, tcp:// or tls://"),
        ('name = "a"\nName = "b"', "`name` is given twice"),
        ("[limits]\nqueue_flows = 0", "limits, queue_flows: .* >= 1"),
        ("state = 3", "state: Expected a path"),
        ("a = " + "[" * 5000, "g.toml"),
        pytest.param("a" * 100_000 + " = 1", "there is no setting `aaa", id="long key"),
        pytest.param("a." * 50_000 + "a = 1", "line 1 has a key of more", id="dotted key"),
        pytest.param("".join(f"k{n} = 1\n" for n in range(50_000)), "`k0`", id="many keys"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint) as raised:
        loaded(tmp_path, text)
    assert str(raised.value).startswith(f"{tmp_path}/g.toml: ")
    assert "\n" not in str(raised.value)
    assert len(str(raised.value)) < 1000


def test_another_encoding_is_refused_and_not_misread(tmp_path):
    with pytest.raises(InputError, match="line 1 is not UTF-8"):
        loaded(tmp_path, CLEAN, "cp1252")
