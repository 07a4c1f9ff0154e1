"""Login sessions. They are held in memory, so a restart logs everyone out."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web

from coordinator.store.accounts import User

LIFETIME_S = 12 * 3600
_MAX_SESSIONS = 1000


class FlashMessage(NamedTuple):
    tone: str
    text: str
    entered: Mapping[str, str] = {}


@dataclass
class Session:
    """One browser's login, or one person's sign-in through the proxy.

    Attributes:
        token: Checked at each request, so that revoking it ends the session.
        message: The outcome of the user's last action, until a page has shown it.
        last_form: With `last_outcome`, the last action, so that a second click repeats nothing.
    """

    user: User
    token: str
    ends_at: float
    message: FlashMessage | None = None
    last_form: object = None
    last_outcome: str = ""


class Sessions:
    def __init__(self, fleet: str, port: int) -> None:
        # Browsers share cookies between ports, and one machine may serve several consoles.
        self._cookie = f"fedward-{fleet}-{port}"
        self._open: dict[str, Session] = {}
        self._proxied: dict[User, Session] = {}

    def find(self, request: web.Request) -> Session | None:
        session = self._open.get(request.cookies.get(self._cookie, ""))
        return session if session and time.time() < session.ends_at else None

    def through_proxy(self, user: User) -> Session:
        if len(self._proxied) >= _MAX_SESSIONS:
            self._proxied.clear()
        return self._proxied.setdefault(user, Session(user, "", 0))

    def begin(
        self, user: User, token: str, request: web.Request, response: web.StreamResponse
    ) -> None:
        """One token's logins push out only its own."""
        now = time.time()
        self._open = {key: it for key, it in self._open.items() if now < it.ends_at}
        own = [key for key, it in self._open.items() if it.token == token]
        if len(own) >= _MAX_SESSIONS:
            del self._open[own[0]]
        key = secrets.token_urlsafe(32)
        self._open[key] = Session(user, token, now + LIFETIME_S)
        # Lax, so that a link in an email opens its case. `is_same_origin` guards every change.
        # Behind a proxy that terminates TLS, only the Origin header shows that TLS is in use.
        secure = request.headers.get("Origin", "").startswith("https:")
        response.set_cookie(self._cookie, key, httponly=True, samesite="Lax", secure=secure)

    def end(self, request: web.Request, response: web.StreamResponse) -> None:
        self._open.pop(request.cookies.get(self._cookie, ""), None)
        response.del_cookie(self._cookie)


def is_same_origin(request: web.Request) -> bool:
    """Whether a console page sent the request. SameSite alone would trust other ports."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    # Over plain HTTP, browsers send that header only to loopback.
    return request.headers.get("Origin", "").partition("://")[2] == request.host
