import gzip
import itertools
import shutil

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_sdk.errors import InputError
from edge_sdk.flows import LogFollower
from edge_sdk.flows.limits import MAX_LINE_BYTES
from tests.edge_sdk.flows.samples import ZEEK_FIELDS, ZEEK_HEADER, zeek_rows


class Sensor:
    """Writes numbered flows to a log, and follows it."""

    def __init__(self, folder, header=ZEEK_HEADER):
        (folder / "current").mkdir()
        self.path = folder / "current/conn.log"
        self.header = header
        self.written, self.seen, self.problems = 0, [], []
        self.now = 0
        self.rotations = itertools.count(10)
        self.follower = None
        self.start()

    def start(self, position=None):
        self.follower = LogFollower(
            self.path, position, on_problem=self.problems.append, clock=lambda: self.now
        )

    def append(self, text, path=None):
        with (path or self.path).open("a") as file:
            file.write(text)

    def write(self, count=3, path=None):
        header = "" if (path or self.path).exists() else self.header
        self.append(header + zeek_rows(range(self.written, self.written + count)), path)
        self.written += count

    def rename(self):
        if self.path.exists():
            return self.path.rename(self.path.with_name(f"conn.log.{next(self.rotations)}"))
        return None

    def archive(self):
        """As zeekctl does."""
        if self.path.exists():
            day = self.path.parents[1] / "2024-01-31"
            day.mkdir(exist_ok=True)
            packed = gzip.compress(self.path.read_bytes())
            (day / f"conn.{next(self.rotations)}:00:00-end.log.gz").write_bytes(packed)
            self.path.unlink()

    def copytruncate(self):
        if self.path.exists():
            shutil.copy(self.path, self.path.with_name(f"conn.log.{next(self.rotations)}"))
            self.path.write_text("")

    def restart(self):
        position = self.follower.position
        self.follower.close()
        self.start(position)

    def wait(self):
        self.now += 10

    def poll(self):
        while batch := self.follower.poll():
            self.seen += batch["src_bytes"].tolist()
        return self.seen


@pytest.fixture
def sensor(tmp_path):
    sensor = Sensor(tmp_path)
    yield sensor
    sensor.follower.close()


STEPS = ["write", "write", "poll", "poll", "rename", "archive", "copytruncate", "restart", "wait"]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(STEPS), min_size=5, max_size=30),
    st.sampled_from([ZEEK_HEADER, f"{ZEEK_FIELDS}\n"]),
)
def test_any_history_loses_and_repeats_nothing(tmp_path_factory, steps, header):
    sensor = Sensor(tmp_path_factory.mktemp("logs"), header)
    for step in ["write", "poll", *steps, "write", "poll"]:
        getattr(sensor, step)()
    sensor.follower.close()
    assert sorted(sensor.seen) == list(range(sensor.written))
    assert not sensor.problems


def test_a_line_waits_until_it_is_whole(sensor):
    assert sensor.poll() == []
    text = ZEEK_HEADER + zeek_rows([1234])
    for character in text[:-1]:
        sensor.append(character)
        assert sensor.poll() == []
    sensor.append("\n")
    assert (sensor.poll(), sensor.problems) == ([1234], [])


def test_a_renamed_file_is_drained_while_its_writer_still_has_it(sensor):
    sensor.write(1)
    sensor.poll()
    old = sensor.rename()
    sensor.path.touch()
    for _ in range(3):
        sensor.wait()
        sensor.poll()
        sensor.write(1, old)
    assert sensor.poll() == [0, 1, 2, 3]


def test_what_was_rotated_during_a_stop_comes_first(sensor):
    sensor.write()
    sensor.poll()
    for rotate in sensor.archive, sensor.archive:
        sensor.write()
        rotate()
    sensor.write()
    sensor.restart()
    assert sensor.poll() == list(range(12))


def test_older_generations_are_not_read_on_a_first_start(sensor):
    sensor.write()
    old = sensor.rename()
    sensor.write()
    sensor.start()
    sensor.poll()
    old.with_suffix(".gz").write_bytes(gzip.compress(old.read_bytes()))
    sensor.rename()
    sensor.write()
    assert sensor.poll() == list(range(3, 9))


def test_a_sensor_that_restarts_and_overwrites_its_log_is_noticed(sensor):
    sensor.write()
    sensor.poll()
    sensor.path.write_text(ZEEK_HEADER + zeek_rows(range(3, 9)))
    assert sensor.poll() == list(range(9))
    assert "was truncated" in str(*sensor.problems)


def test_a_longer_copy_put_in_its_place_is_the_same_log(sensor):
    sensor.write()
    sensor.poll()
    copy = shutil.copy(sensor.path, sensor.path.with_name(".sync"))
    sensor.write(path=copy)
    copy.rename(sensor.path)
    assert sensor.poll() == list(range(6))


def test_json_is_followed_across_a_restart(sensor, shared):
    lines = (shared / "sensors/suricata/slips-test6.eve.json").read_text().splitlines(True)
    for start in range(0, 5000, 1000):
        sensor.append("".join(lines[start : start + 1000]))
        sensor.poll()
        sensor.restart()
    assert (len(sensor.seen), sensor.problems) == (3512, [])


def test_an_endless_line_and_a_damaged_one_are_the_only_ones_lost(sensor):
    sensor.write(1)
    sensor.append("x" * 3 * MAX_LINE_BYTES + "\nbroken\n")
    sensor.write(1)
    assert sensor.poll() == [0, 1]
    assert sum(problem.lost for problem in sensor.problems) == 2
    assert sensor.follower.backlog_bytes == 0


def test_the_wrong_log_is_reported_and_not_raised(sensor):
    sensor.append("#fields\tts\tquery\n1\texample.org\n")
    assert sensor.poll() == []
    assert "not a sensor's flow log" in str(*sensor.problems)


@pytest.mark.parametrize(
    ("position", "cause"),
    [(b"\xc1", "damaged"), (msgspec.msgpack.encode({"version": 2}), "upgrade")],
)
def test_an_unusable_position_is_refused(sensor, position, cause):
    with pytest.raises(InputError, match=cause):
        sensor.start(position)


def drained(follower):
    return sum(len(batch["ts"]) for batch in iter(follower.poll, None))


@pytest.mark.parametrize("name", ["conn.log", "flows"])
def test_neither_an_empty_rotation_nor_another_log_changes_what_is_read(tmp_path, name):
    log = tmp_path / name
    (tmp_path / f"{name}.2").touch()
    log.write_text(ZEEK_HEADER + zeek_rows(range(3)))
    with LogFollower(log) as follower:
        assert drained(follower) == 3
        position = follower.position
    log.write_text(ZEEK_HEADER + zeek_rows(range(5)))
    log.rename(tmp_path / f"{name}.1")
    (tmp_path / f"{name}_wan").write_text(ZEEK_HEADER + zeek_rows(range(50, 90)))
    log.write_text(ZEEK_HEADER + zeek_rows(range(5, 9)))
    with LogFollower(log, position) as follower:
        assert drained(follower) == 6


def test_a_capture_is_refused_as_a_log(tmp_path):
    (tmp_path / "a.pcap").write_bytes(bytes.fromhex("d4c3b2a1") + bytes(20))
    with pytest.raises(InputError, match="fedward detect"):
        LogFollower(tmp_path / "a.pcap")
