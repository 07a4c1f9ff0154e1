import time

from edge_sdk.service.health import Health


def test_a_notice_hides_only_its_own_repeats():
    notices = []
    health = Health(notices.append)
    for line in range(1000):
        health.count_loss("input", f"conn.log: line {line}: 'x{line}' is not a port", 1)
    health.count_loss("input", "eth0: the kernel dropped packets", 5)
    for cause in "refused", "refused", "the certificate has expired":
        health.raise_alarm("sink down", cause, of="siem")
    assert [each.count for each in notices] == [1, 5, 0, 0]
    health.tick(final=True)
    assert sum(each.count for each in notices) == health.lost["input"] == 1005


def test_varied_messages_cannot_flood_the_sinks_and_are_all_counted():
    notices = []
    health = Health(notices.append)
    for length in range(500):
        health.count_loss("input", "x" * length, 1)
    health.tick(final=True)
    assert len(notices) <= 10
    assert sum(each.count for each in notices) == 500


def test_a_loss_is_a_problem_for_an_hour_but_one_damaged_row_is_not(monkeypatch):
    health, now = Health(), 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    health.count_loss("input", "a damaged row", 1)
    health.count_loss("overload", "too fast", 3)
    assert health.problems == ["in the last hour: too fast (3 lost in all)"]
    now = 3000
    health.count_loss("input", "a damaged row", 1)
    assert health.kinds == ["input", "overload"]
    now = 7000
    assert not health.problems
