"""When to say something again. Times are seconds on any clock that never goes back."""


class Backoff:
    """Comes due after `first_s`, then after ever longer waits, up to `longest_s`."""

    def __init__(self, now: float, *, first_s: float, longest_s: float) -> None:
        self._wait, self._longest = first_s, longest_s
        self._next = now + first_s

    @classmethod
    def within(cls, now: float, deadline_s: float) -> "Backoff":
        """For a request that should get about ten tries before its deadline."""
        return cls(now, first_s=min(2.0, deadline_s / 10), longest_s=min(30.0, deadline_s / 10))

    def due(self, now: float) -> bool:
        """True once for each wait that has run out."""
        if now < self._next:
            return False
        self._wait = min(2 * self._wait, self._longest)
        self._next = now + self._wait
        return True
