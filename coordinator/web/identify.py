"""Finds out who makes a request: from a personal token, the shared token or a proxy's header."""

from hmac import compare_digest

from aiohttp import web

from coordinator.service import Service
from coordinator.store.accounts import User, checked_name
from edge_sdk.errors import InputError

PROXY_SECRET_HEADER = "Fedward-Proxy-Secret"


def holder_of(service: Service, token: str, claimed_name: str) -> User | None:
    """Nothing proves the name given with the shared token, so it is marked as such.

    Raises:
        InputError: The token is the shared one, and the name is not usable.
    """
    if _is_secret(token, service.token):
        return User(f"{checked_name(claimed_name)} (shared token)", "operator")
    return service.accounts.holder_of(token)


def proxy_user(service: Service, request: web.Request) -> User | None:
    """None unless the proxy has sent its secret and a name.

    Raises:
        InputError: The person whom the proxy names may not use the console.
    """
    proxy, headers = service.settings.web.proxy, request.headers
    if not (proxy and _is_secret(headers.get(PROXY_SECRET_HEADER, ""), service.proxy_secret)):
        return None
    if not any(names := headers.getall(proxy.user_header, [])):
        return None
    if len(names) > 1:
        raise InputError(f"the proxy must replace the {proxy.user_header} header, not add to it")
    name = checked_name(names[0])
    account = service.accounts.named(name)
    if account and not account.revoked:
        return User(account.name, account.role)
    if account or not proxy.role:
        raise InputError(f"{name} has no account that is in use")
    return User(name, proxy.role)


def _is_secret(text: str, secret: str) -> bool:
    return text.isascii() and compare_digest(text, secret)
