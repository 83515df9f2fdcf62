"""Lower unedited PyTorch models to Qualcomm's HTP."""

from lowerkit.common.lowering.flow import Flow

from .passes import DecomposeCDist, DecomposeEinsum, DecomposeTriu
from .toolchain.sdk import use_sdk
from .vendor import VENDOR

_FLOW = Flow(VENDOR)
prepare = _FLOW.prepare
lower = _FLOW.lower
create_quantizer = _FLOW.create_quantizer

__all__ = ["DecomposeCDist", "DecomposeEinsum", "DecomposeTriu", "create_quantizer", "lower", "prepare", "use_sdk"]
