"""Renders the console's pages and serves their assets, under a Content Security Policy."""

import asyncio
import gzip
import re
from functools import cache
from hashlib import sha256
from math import ceil
from typing import NamedTuple

from aiohttp import web

from coordinator.render import charts, templates
from edge_sdk.incidents import wording
from edge_sdk.text import format_number, format_seconds, format_utc, in_prose

_SCRIPTS = ("console.js", "tables.js", "charts.js", "plotly.js")
ASSETS = ("icon.svg", "fedward.css", "console.css", *_SCRIPTS)
_TYPES = {"svg": "image/svg+xml", "css": "text/css", "js": "text/javascript"}

# The hash is that of the empty string: Plotly adds an empty <style>, and fills it by script.
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:;"
    " style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, a form's Origin is null
    "X-Content-Type-Options": "nosniff",
}

PAGE_ROWS = 50


def render(template: str, /, **values: object) -> str:
    return _PAGES.get_template(template).render(values)


def prepare() -> None:
    """Compile the templates and hash the assets, which would slow each page's first request."""
    for template in _PAGES.list_templates():
        _PAGES.get_template(template)
    for name in ASSETS:
        _asset_url(name)
    _map_styles()


def page(template: str, status: int = 200, /, **values: object) -> web.Response:
    text = render(template, **values, map_styles=_map_styles)
    return web.Response(text=text, status=status, content_type="text/html", headers=_HEADERS)


def download(name: str, csv: str) -> web.Response:
    """Spreadsheets need the byte order mark to read it as UTF-8."""
    headers = _HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
    body = csv.encode("utf-8-sig")
    return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=headers)


def redirect(path: str) -> web.Response:
    return web.Response(status=303, headers=_HEADERS | {"Location": path})


async def asset(request: web.Request) -> web.Response:
    """Serve a static file. It may be cached indefinitely, since its URL includes its hash."""
    name = request.path.rpartition("/")[2]
    compress = "gzip" in request.headers.get("Accept-Encoding", "")
    headers = {"Cache-Control": "max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    return web.Response(
        body=await asyncio.to_thread(_body, name, compress),
        content_type=_TYPES[name.rpartition(".")[2]],
        charset="utf-8",
        headers=_HEADERS | headers | ({"Content-Encoding": "gzip"} if compress else {}),
    )


@cache
def _asset_url(name: str) -> str:
    return f"/static/{name}?{sha256(charts.static(name).encode()).hexdigest()[:12]}"


@cache
def _body(name: str, compress: bool) -> bytes:
    content = charts.static(name).encode()
    return gzip.compress(content, 1) if compress else content


@cache
def _map_styles() -> list[str]:
    """Plotly adds inline styles for maps, which would be refused, unless these ids are taken."""
    return re.findall(r'getElementById\("([0-9a-f]{64})"\)', charts.static("plotly.js"))


def _when(seconds: float) -> str:
    try:
        return f"{format_utc(seconds)} UTC"
    except (OverflowError, ValueError, OSError):  # a sensor's timestamp can be out of range
        return "unknown"


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


_PAGES = templates.environment(
    "coordinator.web.console",
    {
        "ago": lambda seconds: f"{format_seconds(round(seconds))} ago",
        "asset": _asset_url,
        "capital": _capital,
        "feature": lambda name: wording.wording(name).heading,
        "figure": charts.to_json,
        "in_prose": in_prose,
        "plain": format_number,
        "reading": templates.reading,
        "sentence": lambda text: f"{_capital(text).rstrip('.')}.",
        "when": _when,
    },
)


class Page(NamedTuple):
    """Page `number` of `pages` holds rows `start` to `end`, exclusive, out of `rows`."""

    number: int
    pages: int
    start: int
    end: int
    rows: int


def page_of(rows: int, asked: int) -> Page:
    """The nearest page that exists, since a list may have shrunk after a link to it was made."""
    pages = max(ceil(rows / PAGE_ROWS), 1)
    number = min(max(asked, 1), pages)
    return Page(number, pages, (number - 1) * PAGE_ROWS, min(number * PAGE_ROWS, rows), rows)
