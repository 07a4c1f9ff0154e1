"""The web server: the aiohttp application, its token check, and its thread."""

import asyncio
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from coordinator.service import Service
from coordinator.web import api, metrics
from coordinator.web.console import handlers as console
from edge_sdk.errors import FedwardError, InputError

_OPEN_PATHS = {"/health", *console.PATHS}  # the console has a login of its own
_MAX_BODY_BYTES = 4096


def make_app(service: Service, *, synthetic: bool = False) -> web.Application:
    """Every path but those in `_OPEN_PATHS` needs the token, even one that does not exist."""
    app = web.Application(
        middlewares=[_require_token, _errors_as_json], client_max_size=_MAX_BODY_BYTES
    )
    app[api.SERVICE] = service
    app.add_routes(api.routes)
    app.router.add_get("/metrics", metrics.handle)
    app.add_routes(console.Console(service, synthetic=synthetic).routes())
    return app


@web.middleware
async def _require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    allowed = scheme.lower() == "bearer" and api.is_token(request.app[api.SERVICE], token.strip())
    if allowed or request.path in _OPEN_PATHS:
        return await handler(request)
    refusal = api.reply({"error": "this needs the coordinator's token"}, 401)
    refusal.headers["WWW-Authenticate"] = "Bearer"
    return refusal


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        return api.reply({"error": error.text}, error.status)
    except InputError as error:
        return api.reply({"error": str(error)}, 409)
    except (FedwardError, sqlite3.Error) as error:
        return api.reply({"error": str(error)}, 503)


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
