"""Long lists, a page at a time."""

from math import ceil
from typing import NamedTuple

PAGE_ROWS = 50


class Page(NamedTuple):
    """Page `number` of `pages` runs from `start` to before `end`, of so many `rows`."""

    number: int
    pages: int
    start: int
    end: int
    rows: int


def page_of(rows: int, asked: int) -> Page:
    """The nearest that there is: a list may have shrunk since its link was made."""
    pages = max(ceil(rows / PAGE_ROWS), 1)
    number = min(max(asked, 1), pages)
    return Page(number, pages, (number - 1) * PAGE_ROWS, min(number * PAGE_ROWS, rows), rows)
