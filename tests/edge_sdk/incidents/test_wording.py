import pytest

from edge_sdk import Reason
from edge_sdk.features.extract import columns_of
from edge_sdk.flows import FLOWS
from edge_sdk.incidents.wording import in_words, sentence


@pytest.mark.parametrize(
    ("feature", "value", "usual", "words"),
    [
        ("new_ports_16", 15, 0, "new port on 15 of the last 16 flows; usually 0"),
        ("src_bytes", 48_200_000, 900, "sent 48.2 MB; usually 900 bytes"),
        ("mean_gap_4", 0.002, 1800, "one flow every 2 ms over the last 4; usually 30 min"),
        ("dst_port", 11_112, 443, "to port 11112; usually 443"),
        ("proto", "{0}", None, "over {0}"),
        ("gap", None, 30, "the host's first flow"),
        ("max_dst_bytes_8", 2000, None, "max received bytes over the last 8 flows: 2 kB"),
        ("peer_age", 7200, None, "peer age: 2 h"),
    ],
)
def test_a_reason_has_units_and_the_usual_value(feature, value, usual, words):
    assert in_words(Reason(feature, value, usual, 1)) == words


def test_no_feature_of_a_flow_is_shown_by_its_code_name():
    for name, _ in columns_of(FLOWS):
        assert "_" not in in_words(Reason(name, 1, 2, 1))


def test_only_positive_contributions_are_reasons():
    top = [Reason("duration", 2, 1, -4), Reason("src_packets", 9, 1, 0.5)]
    assert sentence(top) == "Packets sent: 9; usually 1."
