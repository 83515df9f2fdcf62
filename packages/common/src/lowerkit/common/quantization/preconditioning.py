"""The passes that leave a model's float outputs unchanged, and make its tensors easier to quantize."""

from typing import override

from ..rewrite import GraphModulePass, Journal
from ..rewrite.region import Region
from .algorithms.equalization import equalize_channels, fold_norm_affine
from .algorithms.rotation import rotate_residual_stream
from .algorithms.saturation import clamp_saturating_input


class PreconditioningPass(GraphModulePass):
    """A pass that decides from calibration statistics, and so runs only in a quantized precision with calibration."""

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        context = region.context
        return context.quantized and context.calibration is not None and super().apply(region, journal)


class RotateResidualStream(PreconditioningPass):
    """Spreads the outlier channels of a pre-norm residual stream over all channels (SliceGPT, QuaRot)."""

    rules = (rotate_residual_stream,)


class ClampSaturatingInputs(PreconditioningPass):
    """Narrows a layer's output range to the interval in which the activation after it is not constant."""

    rules = (clamp_saturating_input,)


class FoldNormAffine(PreconditioningPass):
    """Moves the weight and bias of a norm into the layers that read it."""

    rules = (fold_norm_affine,)


class EqualizeChannels(PreconditioningPass):
    """Shifts and scales channels between layers (SmoothQuant, Outlier Suppression+, cross-layer equalization)."""

    rules = (equalize_channels,)


PRECONDITIONING_PASSES = (RotateResidualStream, ClampSaturatingInputs, FoldNormAffine, EqualizeChannels)
"""For `Phase.PRECONDITION`, after `FoldBatchNorm`. They share one calibration run until one of them changes values."""
