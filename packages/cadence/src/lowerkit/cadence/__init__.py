"""Lower unedited PyTorch models to Cadence Xtensa DSPs."""

from lowerkit.common.lowering.flow import Flow

from .passes import CadencePass, CompileTimeTypeDispatchPass, FinalizePipeline, InitializePipeline
from .pipeline import apply_exir_ops_passes, apply_torch_ops_passes
from .registry import (
    CadencePassAttribute,
    create_cadence_pass_filter,
    get_passes_in_default_order,
    register_cadence_pass,
)
from .vendor import VENDOR

_FLOW = Flow(VENDOR)
prepare = _FLOW.prepare
lower = _FLOW.lower
create_quantizer = _FLOW.create_quantizer

__all__ = [
    "CadencePass",
    "CadencePassAttribute",
    "CompileTimeTypeDispatchPass",
    "FinalizePipeline",
    "InitializePipeline",
    "apply_exir_ops_passes",
    "apply_torch_ops_passes",
    "create_cadence_pass_filter",
    "create_quantizer",
    "get_passes_in_default_order",
    "lower",
    "prepare",
    "register_cadence_pass",
]
