"""Exponential back-off. Times are seconds on any clock that never goes back."""


def retry_wait_s(retries: int, *, first_s: float, longest_s: float) -> float:
    """The wait before the next retry: `first_s`, doubled for each earlier retry."""
    return min(first_s * (1 << min(retries, 30)), longest_s)


class Backoff:
    """Comes due after `first_s`, then after ever longer waits, up to `longest_s`."""

    def __init__(self, now: float, *, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s, self._retries = first_s, longest_s, 0
        self._next = now + first_s

    @classmethod
    def within(cls, now: float, deadline_s: float, *, recipients: int) -> "Backoff":
        """For a request that should get ten tries before its deadline.

        The first wait grows with the number of `recipients`, whose answers queue behind each other.
        """
        longest_s = min(30.0, deadline_s / 10)
        return cls(now, first_s=min(2 + recipients / 100, longest_s), longest_s=longest_s)

    def due(self, now: float) -> bool:
        """True once for each wait that has run out."""
        if now < self._next:
            return False
        self._retries += 1
        wait_s = retry_wait_s(self._retries, first_s=self._first_s, longest_s=self._longest_s)
        self._next = now + wait_s
        return True
