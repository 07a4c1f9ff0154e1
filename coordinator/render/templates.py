"""The Jinja environment and number formats that reports and the console share."""

import math
from collections.abc import Callable, Mapping

import jinja2

from edge_sdk.incidents.wording import wording
from edge_sdk.text import counted, format_bytes, format_seconds

NO_PORT = "no port"  # sensors write 0 for ICMP, and for other protocols that have none


def environment(package: str, filters: Mapping[str, Callable[..., object]]) -> jinja2.Environment:
    """Load the package's `templates` folder, with all output escaped."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    figures = {"count": _count, "percent": _percent, "score": _score}
    pages.filters |= {**figures, "seconds": format_seconds, "size": format_bytes, **filters}
    return pages


def reading(value: float | str | None, feature: str) -> str:
    """The value of a flow's feature, formatted with its unit."""
    if isinstance(value, str):
        return value or "empty"
    if feature == "dst_port" and value == 0:
        return NO_PORT
    return "missing" if value is None or math.isnan(value) else wording(feature).unit(value)


def _count(number: int, noun: str = "") -> str:
    return counted(number, noun) if noun else f"{number:,}"


def _percent(share: float) -> str:
    """A percentage that reads 0% or 100% only if it is exactly that."""
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.0001:
        return "under 0.01%"
    if share > 0.9999:
        return "over 99.99%"
    return f"{share:.1%}" if 0.01 <= share <= 0.99 else f"{share:.2%}"


def _score(value: float) -> str:
    """A figure from 0 to 1, with enough digits to distinguish it from 0 and from 1."""
    nearest_end = min(value, 1 - value)
    digits = max(3, -math.floor(math.log10(nearest_end))) if nearest_end > 0 else 3
    return f"{value:.{min(digits, 5)}f}"
