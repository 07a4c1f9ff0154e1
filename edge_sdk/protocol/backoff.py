"""When to say something again. Times are seconds on any clock that never goes back."""


class Backoff:
    """Comes due after `first_s`, then after ever longer waits, up to `longest_s`."""

    def __init__(self, now: float, *, first_s: float, longest_s: float) -> None:
        self._wait, self._longest = first_s, longest_s
        self._next = now + first_s

    @classmethod
    def within(cls, now: float, deadline_s: float, *, crowd: int) -> "Backoff":
        """For a request that should get ten tries before its deadline.

        The first wait grows with the `crowd` that is asked, whose answers queue behind each other.
        """
        longest_s = min(30.0, deadline_s / 10)
        return cls(now, first_s=min(2 + crowd / 100, longest_s), longest_s=longest_s)

    def due(self, now: float) -> bool:
        """True once for each wait that has run out."""
        if now < self._next:
            return False
        self._wait = min(2 * self._wait, self._longest)
        self._next = now + self._wait
        return True
