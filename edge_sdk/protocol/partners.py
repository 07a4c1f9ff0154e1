"""The two rules that stop a coordinator from isolating a gateway by comparing sums.

1. A gateway is summed only together with all of its partners, until one's key is revoked.
2. Each gateway has a non-zero integer offset for life, and partners' offsets add up to zero.

By the first rule, partners are in exactly the same sums, so nothing tells them apart. By the
second, the offsets of every sum's members add up to zero, and so do those of any linear combination
of sums. A combination that left one gateway would add up to its offset, which is not zero. That
holds through any regrouping. Neither rule needs a history of sums, which a coordinator could fork.
"""

from collections.abc import Collection
from typing import Annotated

from msgspec import Meta

from edge_sdk.trust.encoding import Name, WireStruct

MAX_PARTNERS = 4
MAX_OFFSET = 2**31


class Partners(WireStruct, frozen=True):
    """Gateways that are summed all together or not at all.

    Attributes:
        members: Each one's name and offset, sorted by name.
        batch: Partners with the same value are summed together whenever all are present.
    """

    members: Annotated[tuple[tuple[Name, int], ...], Meta(min_length=2, max_length=MAX_PARTNERS)]
    batch: Name

    def __post_init__(self) -> None:
        offsets = [offset for _, offset in self.members]
        if list(self.names) != sorted(set(self.names)):
            raise ValueError("partners are unsorted or repeat a name")
        if sum(offsets) or not all(0 < abs(offset) <= MAX_OFFSET for offset in offsets):
            raise ValueError("partners' offsets must be non-zero, and add up to zero")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.members)


def may_join(
    name: str, proposed: Partners, held: Partners | None, released: Collection[str]
) -> bool:
    """Whether a gateway that has the partners `held` may be summed with `proposed`.

    Args:
        released: Those of `held` that it need not stay with, because of a revocation.
    """
    if held is None or proposed == held:
        return True
    left_behind = set(held.names) - set(proposed.names)
    same_offset = dict(proposed.members)[name] == dict(held.members).get(name)
    return same_offset and bool(left_behind) and left_behind <= set(released)
