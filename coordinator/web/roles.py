"""Who makes a request, and what that person may do."""

from typing import Literal, NamedTuple, get_args

Role = Literal["viewer", "analyst", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)
"""Each may do all that the ones before it may."""


class User(NamedTuple):
    name: str
    role: Role

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)
