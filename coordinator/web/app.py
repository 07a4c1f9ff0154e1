"""The web server: the aiohttp application, its token check, and its thread."""

import asyncio
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from coordinator.service import Service
from coordinator.web import api, api_review, api_settings, metrics  # noqa: F401 (they add to `routes`)
from coordinator.web.api_routes import SERVICE, bearer, reply, routes
from coordinator.web.console import handlers as console
from edge_sdk.errors import FedwardError, InputError

_OPEN_PATHS = {"/health", *console.PATHS}  # the console has a login of its own
_CONSOLE = web.AppKey("console", console.Console)
_MAX_BODY_BYTES = 16_384


def make_app(service: Service, *, synthetic: bool = False) -> web.Application:
    """The API needs a token, even for a path that does not exist. Other paths are the console's."""
    app = web.Application(
        middlewares=[_errors_as_json, _require_token], client_max_size=_MAX_BODY_BYTES
    )
    app[SERVICE] = service
    app.add_routes(routes)
    app.router.add_get("/metrics", metrics.handle)
    app[_CONSOLE] = console.Console(service, synthetic=synthetic)
    app.add_routes(app[_CONSOLE].routes())
    return app


@web.middleware
async def _require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not (request.path in _OPEN_PATHS or request.path.startswith(("/api/", "/metrics"))):
        return await request.app[_CONSOLE].not_found(request)
    if request.path in _OPEN_PATHS or bearer(request):
        return await handler(request)
    refusal = reply({"error": "this needs a valid token"}, 401)
    refusal.headers["WWW-Authenticate"] = "Bearer"
    return refusal


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        if request.path in console.PATHS:
            raise  # a person reads this
        return reply({"error": error.text}, error.status)
    except InputError as error:
        return reply({"error": str(error)}, 409)
    except (FedwardError, sqlite3.Error) as error:
        return reply({"error": str(error)}, 503)


@contextmanager
def serving(service: Service, *, synthetic: bool = False) -> Iterator[None]:
    """Serve at the address in the service's settings. Raises `InputError` if that is taken."""
    bind, loop = service.settings.web, asyncio.new_event_loop()
    app = make_app(service, synthetic=synthetic)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    with ExitStack() as stack:
        stack.callback(loop.close)
        stack.callback(lambda: loop.run_until_complete(loop.shutdown_default_executor()))
        loop.run_until_complete(runner.setup())
        stack.callback(lambda: loop.run_until_complete(runner.cleanup()))
        try:
            loop.run_until_complete(web.TCPSite(runner, bind.listen, bind.port).start())
        except OSError as error:
            raise InputError(
                f"cannot listen on {bind.listen}:{bind.port}, so change [web]: {error.strerror}"
            ) from None
        thread = threading.Thread(target=loop.run_forever, name="fedward-web", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield
