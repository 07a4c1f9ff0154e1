"""Login sessions. They are held in memory, so a restart logs everyone out."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web

from coordinator.web.roles import User

LIFETIME_S = 12 * 3600
_MAX_SESSIONS = 1000


class FlashMessage(NamedTuple):
    tone: str
    text: str
    entered: Mapping[str, str] = {}


@dataclass
class Session:
    """`message` is the outcome of the user's last action, until a page has shown it."""

    user: User
    ends_at: float
    message: FlashMessage | None = None
    last_form: object = None
    last_outcome: str = ""


class Sessions:
    def __init__(self, fleet: str, port: int) -> None:
        # Browsers share cookies between ports, and one machine may serve several consoles.
        self._cookie = f"fedward-{fleet}-{port}"
        self._open: dict[str, Session] = {}

    def find(self, request: web.Request) -> Session | None:
        session = self._open.get(request.cookies.get(self._cookie, ""))
        return session if session and time.time() < session.ends_at else None

    def begin(self, user: User, request: web.Request, response: web.StreamResponse) -> None:
        if len(self._open) >= _MAX_SESSIONS:
            del self._open[next(iter(self._open))]
        key = secrets.token_urlsafe(32)
        self._open[key] = Session(user, time.time() + LIFETIME_S)
        # Behind a proxy that terminates TLS, only the Origin header shows that TLS is in use.
        secure = request.headers.get("Origin", "").startswith("https:")
        response.set_cookie(self._cookie, key, httponly=True, samesite="Strict", secure=secure)

    def end(self, request: web.Request, response: web.StreamResponse) -> None:
        self._open.pop(request.cookies.get(self._cookie, ""), None)
        response.del_cookie(self._cookie)


def is_same_origin(request: web.Request) -> bool:
    """Whether a console page sent the request. SameSite alone would trust other ports."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    # Over plain HTTP, browsers send that header only to loopback.
    return request.headers.get("Origin", "").partition("://")[2] == request.host
