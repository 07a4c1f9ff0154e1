"""Reads a column of delimited text where it lies, without making a string of every cell."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows._frames import gather
from edge_sdk.flows.repeats import without_repeats

_WORD = 8
_LONGEST_PACKED = 8 * _WORD - 1  # bytes of a text; a column with a longer one is read cell by cell
_LONGEST_NUMBER = 17
_IS_INSIDE = np.tri(_LONGEST_PACKED + 2, _LONGEST_PACKED + 1, -1, bool)  # by length and place
_POWERS = np.array([10**power for power in range(_LONGEST_NUMBER + 1)], np.float64)


def split_block(text: str, separator: str, rows: int, width: int) -> "list[PackedCells] | None":
    """The columns of whole lines, or None unless each of the `rows` lines has `width` cells."""
    # The line feed puts a separator before every cell, and the padding lets a fixed number of
    # bytes be read from the start of any.
    data = f"\n{text}{' ' * _LONGEST_PACKED}".encode(errors="surrogatepass")
    octets = np.frombuffer(data, np.uint8)
    is_bound = octets == ord(separator)
    is_bound |= octets == ord("\n")
    (bounds,) = is_bound.nonzero()
    if len(bounds) != rows * width + 1 or (octets[bounds[::width]] != ord("\n")).any():
        return None
    return [PackedCells(data, bounds[n:-1:width], bounds[n + 1 :: width]) for n in range(width)]


class PackedCells:
    """One column of a block, given the place of the separator before and after each cell."""

    def __init__(self, data: bytes, before: NDArray[np.intp], ends: NDArray[np.intp]) -> None:
        self._data, self._before, self._ends = data, before, ends

    @cached_property
    def _spans(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Each cell's start and length."""
        return (starts := self._before + 1), self._ends - starts

    def _table(self, starts: NDArray[np.intp], size: int) -> NDArray[np.uint8]:
        """A row of `size` bytes from each start, which may run on into the next cells."""
        return gather(self._data, starts, f"V{size}").view(np.uint8).reshape(-1, size)

    def is_blank(self) -> bool:
        return not self._spans[1].any()

    def start_with_digits(self) -> bool:
        return bool((self._table(self._spans[0], 1) - np.uint8(ord("0")) < 10).all())

    def texts(self, rows: NDArray[np.intp] | slice = slice(None)) -> list[str]:
        starts, lengths = self._spans[0][rows], self._spans[1][rows]
        if (longest := lengths.max()) > _LONGEST_PACKED:
            spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            return [self._data[start:end].decode(errors="surrogatepass") for start, end in spans]
        table = self._table(starts, longest + 1)
        table[np.arange(len(table)), lengths] = ord("\n")
        lines = table[_IS_INSIDE[:, : longest + 1].take(lengths + 1, 0)]
        return str(lines.data, "utf-8", "surrogatepass").split("\n")[:-1]

    def without_repeats(self) -> tuple[list[str], NDArray[np.intp]]:
        """Some cells, and each row's place among them."""
        starts, lengths = self._spans
        if (longest := lengths.max()) > _LONGEST_PACKED:
            return self.texts(), np.arange(len(starts))
        table = self._table(starts, size := (longest // _WORD + 1) * _WORD)
        table *= _IS_INSIDE[:, :size].take(lengths, 0).view(np.uint8)
        kept, places = without_repeats(lengths, *table.view(np.uint64).T)
        return self.texts(kept), places

    def plain_numbers(self, *, points: bool) -> NDArray[np.float64] | None:
        """None unless every cell is like `12`, `0.5` (with `points`), `-` or nothing.

        The last two are NaN. The others equal `float(cell)`, since they are the quotient of two
        integers that float64 holds exactly.
        """
        starts, lengths = self._spans
        if (longest := max(lengths.max(), 2)) > _LONGEST_NUMBER:
            return None
        # Each of these has a row for each place in a cell.
        characters = self._table(starts, longest).T.copy()
        left = lengths.astype(np.int8) - np.arange(longest, dtype=np.int8)[:, None]
        digits, outside = characters - np.uint8(ord("0")), left <= 0
        is_digit = (digits < 10) & ~outside
        is_allowed, decimals = is_digit | outside, None
        if points and (is_point := (characters == ord(".")) & (left > 1)).any():
            is_allowed |= is_point & (np.add.reduce(is_point, 0, np.uint8) == 1)
            decimals = (is_point * (left - 1)).max(0)
        # A leading zero may mark a date or a code.
        is_plain = is_allowed.all(0) & is_digit[0] & ((digits[0] > 0) | ~is_digit[1])
        unset = outside[0] | ((characters[0] == ord("-")) & outside[1])
        if not (is_plain | unset).all():
            return None

        whole = np.zeros(len(starts))
        for factor, digit in zip(is_digit * np.uint8(9) + 1, digits * is_digit, strict=True):
            whole *= factor
            whole += digit
        if whole.max() >= 2**53:
            return None
        whole[unset] = np.nan
        return whole if decimals is None else whole / _POWERS.take(decimals)
