"""Collecting the data for the diagrams of the HTML report."""

from ..reporting.graph_layout import compute_graph_layout
from ..reporting.html import ReportDetails
from .lowered import Lowered
from .vendor import Vendor
from .verification import find_first_drop


def collect_report_details(lowered: Lowered, vendor: Vendor) -> ReportDetails:
    """Return the graph layout of `lowered`, and the per-layer SQNR of its least accurate method.

    If no search has estimated the sensitivities of the report, they are added to it.
    """
    if lowered.report.precisions and not lowered.report.sensitivities:
        lowered.report.sensitivities = lowered.estimate_sensitivities(lowered.least_accurate_method)
    layers = lowered.layers(lowered.least_accurate_method)
    boxes = compute_graph_layout(lowered.edge, vendor.delegates)
    return ReportDetails(boxes, layers, find_first_drop(layers, lowered.report.precision))
