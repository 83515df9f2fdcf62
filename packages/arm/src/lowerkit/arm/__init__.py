"""Lower unedited PyTorch models to Arm Ethos-U and TOSA."""

from lowerkit.common.lowering.flow import Flow

from .rules.tril import DecomposeTrilPass, get_ops
from .vendor import VENDOR

_FLOW = Flow(VENDOR)
prepare = _FLOW.prepare
lower = _FLOW.lower
create_quantizer = _FLOW.create_quantizer

__all__ = ["DecomposeTrilPass", "create_quantizer", "get_ops", "lower", "prepare"]
