"""What runs on a gateway. The names in `__all__` are the supported interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edge_sdk.detect.costs import Costs
    from edge_sdk.detect.detector import Detector, Verdicts
    from edge_sdk.detect.reasons import Explanation, Reason
    from edge_sdk.errors import BundleError, FedwardError, InputError
    from edge_sdk.flows import read_flows
    from edge_sdk.gateway.lifecycle import Gateway
    from edge_sdk.incidents.events import Incident, Notice

__all__ = [
    "BundleError",
    "Costs",
    "Detector",
    "Explanation",
    "FedwardError",
    "Gateway",
    "Incident",
    "InputError",
    "Notice",
    "Reason",
    "Verdicts",
    "read_flows",
]

# Loaded on first use, lightest first, so that the command line starts without numpy.
_HOMES = ("errors", "flows", "detect.detector", "gateway.lifecycle")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"edge_sdk.{home}"), name, None):
                return found
    raise AttributeError(f"module 'edge_sdk' has no attribute {name!r}")
