"""Pages and their files, under a policy that lets a browser load and run nothing else."""

import asyncio
import gzip
import re
from functools import cache
from hashlib import sha256
from importlib.resources import files

from aiohttp import web

from coordinator.render import charts, templates
from edge_sdk.incidents import wording
from edge_sdk.text import format_number, format_seconds, format_utc

ASSETS = ("icon.svg", "fedward.css", "console.css", "console.js", "charts.js", "plotly.js")
_TYPES = {"svg": "image/svg+xml", "css": "text/css", "js": "text/javascript"}

# The hash is that of no text: Plotly adds an empty <style>, and fills it by script.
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


def page(template: str, status: int = 200, /, **values: object) -> web.Response:
    text = _PAGES.get_template(template).render(values, map_styles=_map_styles)
    return web.Response(text=text, status=status, content_type="text/html", headers=_HEADERS)


def redirect(path: str) -> web.Response:
    return web.Response(status=303, headers=_HEADERS | {"Location": path})


async def asset(request: web.Request) -> web.Response:
    """A browser may keep one for good, since its address changes with its content."""
    name = request.path.rpartition("/")[2]
    packed = "gzip" in request.headers.get("Accept-Encoding", "")
    headers = {"Cache-Control": "max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    return web.Response(
        body=await asyncio.to_thread(_packed if packed else _content, name),
        content_type=_TYPES[name.rpartition(".")[2]],
        charset="utf-8",
        headers=_HEADERS | headers | ({"Content-Encoding": "gzip"} if packed else {}),
    )


@cache
def _address(name: str) -> str:
    return f"/static/{name}?{sha256(_content(name)).hexdigest()[:12]}"


@cache
def _packed(name: str) -> bytes:
    return gzip.compress(_content(name), 1)


def _content(name: str) -> bytes:
    static = files("coordinator.render") / "static" / name
    return charts.scripts()[0].encode() if name == "plotly.js" else static.read_bytes()


@cache
def _map_styles() -> list[str]:
    """Plotly adds inline styles for maps, which would be refused, unless these ids are taken."""
    return re.findall(r'getElementById\("([0-9a-f]{64})"\)', charts.scripts()[0])


def _when(seconds: float) -> str:
    try:
        return f"{format_utc(seconds)} UTC"
    except (OverflowError, ValueError, OSError):  # a sensor's clock can say anything
        return "unknown"


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


_PAGES = templates.environment(
    "coordinator.web.console",
    {
        "ago": lambda seconds: f"{format_seconds(round(seconds))} ago",
        "asset": _address,
        "capital": _capital,
        "feature": lambda name: wording.wording(name).heading,
        "figure": charts.to_json,
        "plain": format_number,
        "reading": templates.reading,
        "sentence": lambda text: f"{_capital(text).rstrip('.')}.",
        "when": _when,
    },
)
