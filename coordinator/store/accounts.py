"""People's accounts: a name, a role and a token that can be revoked. Only its hash is stored."""

import secrets
import time
from hashlib import sha256
from typing import NamedTuple, get_args

from msgspec import Struct

from coordinator.settings import Role
from coordinator.store.ledger import AccountEntry
from coordinator.store.schema import Store
from edge_sdk.errors import InputError
from edge_sdk.text import quoted

ROLES: tuple[Role, ...] = get_args(Role)
"""Each may do all that the ones before it may."""

MAX_NAME_LENGTH = 64
COORDINATOR = "the coordinator"
"""Stands in for a name where no person acted."""


class User(NamedTuple):
    """Who makes a request. The ledger records `name`."""

    name: str
    role: Role

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


class Account(Struct, frozen=True):
    """`added` and `revoked` are in seconds since 1970."""

    name: str
    role: Role
    added: float
    revoked: float | None


def checked_name(text: str) -> str:
    """Brackets are kept for what fedward adds to a name, such as "(shared token)"."""
    name = " ".join(text.split())
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()) or "(" in name:
        raise InputError(f"give a name of up to {MAX_NAME_LENGTH} characters, with no brackets")
    if name.casefold() == COORDINATOR:
        raise InputError(f"{quoted(name)} is not a person's name")
    return name


class Accounts(Store):
    """Names are compared without regard to the case of ASCII letters."""

    def add(self, name: str, role: Role, *, by: str) -> str:
        """Returns a new token, which replaces any that the account had."""
        name, token = checked_name(name), secrets.token_urlsafe()
        with self._ledger.transaction(AccountEntry(name, role, by)) as database:
            row = name, role, _hash(token), time.time()
            database.execute("REPLACE INTO accounts VALUES (?, ?, ?, ?, NULL)", row)
        return token

    def revoke(self, name: str, *, by: str) -> None:
        """Raises `InputError` if there is no such account, or it is revoked already."""
        with self._ledger.transaction(AccountEntry(name, "", by)) as database:
            query = "UPDATE accounts SET revoked = ? WHERE name = ? AND revoked IS NULL"
            if not database.execute(query, (time.time(), name)).rowcount:
                raise InputError(f"no account that is in use has the name {quoted(name)}")

    def listed(self) -> list[Account]:
        return self._where("1 ORDER BY name")

    def named(self, name: str) -> Account | None:
        return next(iter(self._where("name = ?", name)), None)

    def holder_of(self, token: str) -> User | None:
        found = self._where("token_hash = ? AND revoked IS NULL", _hash(token))
        return User(found[0].name, found[0].role) if found else None

    def _where(self, condition: str, *arguments: object) -> list[Account]:
        query = f"SELECT name, role, added, revoked FROM accounts WHERE {condition}"
        return [Account(*row) for row in self._rows(query, *arguments)]


def _hash(token: str) -> bytes:
    """A token has 256 random bits, so it needs no slow hash."""
    return sha256(token.encode(errors="replace")).digest()
