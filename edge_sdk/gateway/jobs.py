"""What a gateway and its training process say to each other, as MessagePack on pipes."""

from msgspec import Struct

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.protocol.tasks import Task


class Job(Struct, frozen=True, kw_only=True):
    """Answer `task`, or with none, learn a detector, or with `costs` personalise the fleet's.

    Attributes:
        runs: The packed sample.
        lessons: Analysts' answers: a label and packed cells for each.
        fleet: The fleet's detector, which helps to screen the sample.
        has_own: The gateway has learned a detector before.
        prepared: `JobResult.prepared` of an earlier task, if the sample has not changed since.
    """

    runs: list[bytes]
    lessons: list[tuple[str, bytes]]
    fleet: Model | None
    trusted: list[str]
    has_own: bool = False
    task: Task | None = None
    prepared: bytes = b""
    seed: int = 0
    labelled: str = ""
    state: str = ""
    min_rows: int = 1
    epsilon: float | None = None
    site_epsilon: float | None = None
    costs: Costs | None = None


class JobResult(Struct, kw_only=True):
    """With no `counts`, a task was declined. With no `model`, personalising did not help.

    Attributes:
        error: For the site's operator. It may name files and hosts.
        refusal: What is wrong with the task itself, which the coordinator may hear.
        remarks: Damage found in the labelled files.
        set_aside: Sentences on traffic that was not learned as ordinary.
    """

    error: str = ""
    refusal: str = ""
    remarks: list[str] = []
    set_aside: list[str] = []
    model: bytes = b""
    flows: int = 0
    counts: bytes = b""  # int64
    update: bytes = b""  # float32
    prepared: bytes = b""
