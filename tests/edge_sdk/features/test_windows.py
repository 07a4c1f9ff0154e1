import msgspec
import numpy as np
import pytest

from edge_sdk import InputError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.context import Windows
from edge_sdk.features.encoder import Encoder
from edge_sdk.features.extract import Extractor, columns_of
from edge_sdk.features.grid import ABSENT
from edge_sdk.flows.layout import FLOWS
from tests.recurrent_samples import STREAM, stream, surveyed
from tests.samples import TABLE, table

BILSTM = Architecture("bilstm", window=4)
WIDTH = len(columns_of(STREAM))


def part(batch, start, stop):
    return {name: column[start:stop] for name, column in batch.items()}


def test_a_window_is_a_row_and_then_its_own_hosts_earlier_rows():
    batch = stream(60)
    own = Extractor(STREAM).extract(batch).cells
    windows = Extractor(STREAM, BILSTM).extract(batch).cells.reshape(60, 4, WIDTH)
    for row, window in enumerate(windows):
        earlier = own[: row + 1][batch["host"][: row + 1] == batch["host"][row]][::-1][:4]
        assert (window[: len(earlier)] == earlier).all()
        assert (window[len(earlier) :] == ABSENT).all()


def test_windows_do_not_depend_on_batches_or_labels():
    batch = stream(2500)
    whole = Extractor(STREAM, BILSTM).extract(batch).cells
    del batch["label"]
    pieces, extractor = [], Extractor(STREAM, BILSTM)
    for start, stop in [(0, 1), (1, 1), (1, 1100), (1100, 2500)]:
        pieces.append(extractor.extract(part(batch, start, stop)).cells)
    np.testing.assert_array_equal(np.vstack(pieces), whole)


def test_rows_in_no_known_order_have_a_window_of_one():
    batch = table(50)
    schema, cells = surveyed(TABLE, batch, BILSTM)
    np.testing.assert_array_equal(cells, Extractor(TABLE).extract(batch).cells)
    assert Encoder(schema).steps == 1


def test_a_time_window_leaves_out_older_flows():
    batch = {"src_ip": np.array(["a"] * 5, object), "ts": np.array([0, 1, 5.5, np.nan, 7])}
    windows = Windows(FLOWS, Architecture("cnn-rnn", window=3, seconds=5), width=1)
    assert windows.extend(batch, np.arange(5, dtype=np.uint16)[:, None]).tolist() == [
        [0, ABSENT, ABSENT],
        [1, 0, ABSENT],
        [2, 1, ABSENT],
        [3, ABSENT, ABSENT],
        [4, ABSENT, 2],
    ]


def test_inputs_run_oldest_first_and_cells_without_earlier_rows_are_a_window_of_one():
    schema, cells = surveyed(STREAM, stream(200), BILSTM)
    encoder = Encoder(schema)
    single = Encoder(msgspec.structs.replace(schema, architecture=Architecture()))
    inputs = encoder.encode(cells).reshape(200, 4, -1)
    np.testing.assert_array_equal(inputs[:, 3], single.encode(cells))
    np.testing.assert_array_equal(inputs[:, 2], single.encode(cells[:, WIDTH:]))
    alone = encoder.encode(cells[:, :WIDTH]).reshape(200, 4, -1)
    np.testing.assert_array_equal(alone[:, 3], inputs[:, 3])
    assert not alone[:, :3].any()


def test_a_text_keeps_its_value_beside_a_window():
    batch = stream(9)
    features = Extractor(STREAM, BILSTM).extract(batch)
    assert [features.value(row, 2) for row in range(9)] == batch["kind"].tolist()


def test_a_batch_without_its_hosts_is_refused():
    batch = stream(9)
    del batch["host"]
    with pytest.raises(InputError, match="lacks host"):
        Extractor(STREAM, BILSTM).extract(batch)
