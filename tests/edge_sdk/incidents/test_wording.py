import pytest

from edge_sdk import Reason
from edge_sdk.features.extract import columns_of
from edge_sdk.flows import FLOWS
from edge_sdk.flows.layout import FLOWS_1
from edge_sdk.incidents.wording import in_words, sentence, wording


@pytest.mark.parametrize(
    ("feature", "value", "usual", "words"),
    [
        ("new_ports_16", 15, 0, "new port on 15 of the last 16 flows"),
        ("src_bytes", 48_200_000, 900, "sent 48.2 MB"),
        ("mean_gap_4", 0.002, 1800, "one flow every 2 ms over the last 4"),
        ("dst_port", 11_112, 443, "to port 11112"),
        ("proto", "{0}", None, "over {0}"),
        ("gap", None, 30, "the host's first flow"),
        ("max_dst_bytes_8", 2000, None, "max received bytes over the last 8 flows: 2 kB"),
        ("peer_age", 7200, None, "peer age: 2 h"),
    ],
)
def test_a_reason_has_units_and_never_the_training_sets_usual_value(feature, value, usual, words):
    assert in_words(Reason(feature, value, usual, 1)) == words


@pytest.mark.parametrize("layout", [FLOWS, FLOWS_1])
def test_every_feature_of_a_flow_has_words_of_its_own(layout):
    for name, _ in columns_of(layout):
        assert wording(name).heading != name
        assert "_" not in in_words(Reason(name, 1, 2, 1))


def test_only_positive_contributions_are_reasons():
    top = [Reason("duration", 2, 1, -4), Reason("src_packets", 9, 1, 0.5)]
    assert sentence(top) == "Packets sent: 9."


def test_a_sentence_says_each_thing_once_and_no_wide_spread():
    features = {"calls": 9.0, "flows_total": 9.0, "irregularity": 1.5, "size_variation": 0.0}
    assert sentence([Reason(name, value, None, 1) for name, value in features.items()]) == (
        "Calls to this peer by then: 9. The size of calls varies by under 1%."
    )
