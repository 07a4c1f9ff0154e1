"""Made-up incidents, and a review queue to put them in."""

from contextlib import closing, contextmanager

from msgspec.structs import replace

from coordinator.cases import Cases
from coordinator.ledger import Ledger
from coordinator.state import open_database
from edge_sdk.detect.detector import Reason
from edge_sdk.detect.incidents import Example, Incident
from edge_sdk.detect.reasons import sentence
from edge_sdk.flows.flow import Flow
from edge_sdk.protocol.identity import Authority

START = 1.78e9


def incident(number=1, *, peer="93.184.216.34", port=443, sent=4000, received=9_000_000, **changes):
    flow = Flow(START, 20.0, "tcp", "192.168.7.23", 50123, peer, port, 90, 6000, sent, received)
    top = [Reason("dst_bytes", float(received), 900.0, 2.5)]
    made = Incident(
        id=f"{number:012x}",
        state="opened",
        action="refer",
        class_="exfiltration",
        classes={"exfiltration": 1},
        severity="low",
        host=flow.src_ip,
        sources=[flow.src_ip],
        peers=[peer],
        ports=[port],
        first=START,
        last=START + 20,
        flows=1,
        p=0.4,
        cost=4.0,
        novel=False,
        reason=sentence(top),
        examples=[Example(flow, 0.4, top, 0.9)],
    )
    return replace(made, **changes)


@contextmanager
def review_queue(path, coordinator=None):
    """Yields the cases and their ledger."""
    with open_database(path) as database:
        keeper = coordinator or Authority.create("ward").enrol("coordinator", "coordinator")
        ledger = Ledger(database, keeper)
        with closing(Cases(ledger, path)) as cases:
            yield cases, ledger
