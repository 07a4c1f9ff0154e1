import sqlite3
from contextlib import closing

import pytest

from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.service.gateway_settings import Limits
from edge_sdk.service.health import Health


@pytest.mark.parametrize("damage", ["DROP TABLE state", "ALTER TABLE state RENAME key TO other"])
def test_a_missing_table_or_column_is_damage_and_the_file_is_kept(tmp_path, damage):
    GatewayDatabase(tmp_path, Limits(), Health()).close()
    with closing(sqlite3.connect(tmp_path / "gateway.db")) as file:
        file.execute(damage)
    with closing(GatewayDatabase(tmp_path, Limits(), health := Health())) as database:
        assert health.kinds == ["damaged state"]
        assert database.commit()
    assert (tmp_path / "gateway.db.damaged").exists()


@pytest.mark.parametrize(("table", "key"), [("record", int), ("state", "{:04}".format)])
def test_a_scan_gives_every_row_once_and_in_order(tmp_path, table, key):
    keys = list(map(key, range(300)))
    with closing(GatewayDatabase(tmp_path, Limits(), Health())) as database:
        for each in reversed(keys):
            database.put(table, each, 0)
        assert [row[0] for row in database.scan(table)] == keys
