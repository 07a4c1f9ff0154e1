"""The messages between a gateway and its training process, sent as MessagePack on pipes."""

from msgspec import Struct

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.costs import Costs
from edge_sdk.devices.findings import Suspect
from edge_sdk.protocol.tasks import Task


class SiteData(Struct, frozen=True):
    """What every job learns from.

    Attributes:
        runs: The packed sample.
        answered_rows: A label and packed cells for each of the analysts' answers.
        labelled: The folder of labelled files, if there is one.
        fleet: The fleet's detector, which helps to screen the sample.
    """

    runs: list[bytes]
    answered_rows: list[tuple[str, bytes]]
    labelled: str
    fleet: Model | None
    trusted: list[str]
    home_networks: list[str]


class LearnJob(Struct, frozen=True, tag="learning"):
    """Learn the gateway's own detector. With `has_own`, it has learned one before."""

    data: SiteData
    has_own: bool


class PersonaliseJob(Struct, frozen=True, tag="personalising"):
    """Fit the fleet's detector to the site's labelled rows."""

    data: SiteData
    costs: Costs


class TaskJob(Struct, frozen=True, tag="training", kw_only=True):
    """Answer a task. `prepared` is from an earlier result, if the sample has not changed since."""

    data: SiteData
    task: Task
    prepared: bytes
    seed: int
    state: str
    min_rows: int
    epsilon: float | None
    site_epsilon: float | None


Job = LearnJob | PersonaliseJob | TaskJob
"""A job's tag is also the kind of the alarm for its failure."""


class JobResult(Struct, kw_only=True):
    """With no `counts`, a task was declined. With no `model`, personalising did not help.

    Attributes:
        error: For the site's operator. It may name files and hosts.
        refusal: What is wrong with the task itself, which the coordinator may be told.
        file_problems: Damage found in the labelled files.
        set_aside: Traffic that was not learned as ordinary.
    """

    error: str = ""
    refusal: str = ""
    file_problems: list[str] = []
    set_aside: list[Suspect] = []
    model: bytes = b""
    flows: int = 0
    counts: bytes = b""  # int64
    update: bytes = b""  # float32
    prepared: bytes = b""
