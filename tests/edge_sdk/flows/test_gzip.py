import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from edge_sdk.errors import InputError
from edge_sdk.flows import LogFollower, read_flows
from tests.edge_sdk.flows.samples import ZEEK_HEADER, zeek_rows


def blank_lines_after(text):
    return gzip.compress(text.encode()) + gzip.compress((b" " * 99 + b"\n") * 10_000) * 200


def test_a_pipe_of_blank_lines_is_refused_as_a_file_is(tmp_path):
    def write():
        with suppress(BrokenPipeError):
            pipe.write_bytes(blank_lines_after(ZEEK_HEADER + zeek_rows([1])))

    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="unpacks to over 200"):  # noqa: PT012
        pool.submit(write)
        list(read_flows(pipe))


def test_an_archive_of_blank_lines_does_not_hold_up_a_followed_log(tmp_path):
    problems, rows = [], 0
    with LogFollower(tmp_path / "conn.log", on_problem=problems.append) as follower:
        (tmp_path / "conn.log.1.gz").write_bytes(blank_lines_after(ZEEK_HEADER + zeek_rows([1])))
        (tmp_path / "conn.log").write_text(ZEEK_HEADER + zeek_rows([2, 3]))
        for _ in range(100):
            rows += len(batch["ts"]) if (batch := follower.poll()) else 0
    assert rows == 3
    (problem,) = problems
    assert problem.message.startswith("conn.log.1.gz: unpacks to over 200 times")


def test_an_archive_of_several_members_is_read_once(tmp_path):
    problems, parts = [], (ZEEK_HEADER, zeek_rows(range(1, 2000)))
    with LogFollower(tmp_path / "conn.log", on_problem=problems.append) as follower:
        members = (gzip.compress(part.encode()) for part in parts)
        (tmp_path / "conn.log.1.gz").write_bytes(b"".join(members))
        (tmp_path / "conn.log").write_text(ZEEK_HEADER + zeek_rows([2000]))
        batches = [follower.poll() for _ in range(20)]
    assert (sum(len(batch["ts"]) for batch in batches if batch), problems) == (2000, [])
