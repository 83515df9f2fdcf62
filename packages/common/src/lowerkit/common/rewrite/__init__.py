"""The rewrite engine: rules indexed by operator, a worklist driver, and an editor that edits in place."""

from .context import Capabilities, Context
from .editor import Editor
from .merge import merge_decomposed_graph
from .ops import aten
from .passes import ExportedProgramPass, GraphModulePass, Pass, Passes, Pipeline
from .phases import Phase
from .precision import Precision
from .rule import ANY, Declined, Replacement, Rule, decline, rule
from .shape_inference import is_same_shape, is_same_size
from .statistics import Journal
from .value import Call, Value

__all__ = [
    "ANY",
    "Call",
    "Capabilities",
    "Context",
    "Declined",
    "Editor",
    "ExportedProgramPass",
    "GraphModulePass",
    "Journal",
    "Pass",
    "Passes",
    "Phase",
    "Pipeline",
    "Precision",
    "Replacement",
    "Rule",
    "Value",
    "aten",
    "decline",
    "is_same_shape",
    "is_same_size",
    "merge_decomposed_graph",
    "rule",
]
