"""Files and sensors to columnar batches."""

from edge_sdk.flows.layout import BENIGN, FLOWS, Batch, Layout
from edge_sdk.flows.problems import Problem
from edge_sdk.flows.reader import read_flows, read_labelled

__all__ = ["BENIGN", "FLOWS", "Batch", "Layout", "Problem", "read_flows", "read_labelled"]
