"""4-bit weights, with scales that minimize the rounding error and that the HTP represents exactly."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase

from lowerkit.common.rewrite import Precision, aten
from lowerkit.common.rewrite.merge import add_attribute
from lowerkit.common.rewrite.qdq import fake_quantize

from ..targets import Htp
from .ranges import MIN_INT4_CLIP_RATIO

_QUANT_MAX = 7
_LIMITS = (-_QUANT_MAX, _QUANT_MAX)
_MAX_BLOCK_MULTIPLIER = 16
_MIN_SCALE = 4e-7
_CLIP_RATIOS = torch.linspace(1, MIN_INT4_CLIP_RATIO, 13).tolist()
_LAYER_OPS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default)


class Int4ChannelObserver(FakeQuantizeBase):
    """Gives each output channel the scale with the least squared error. With `is_qat`, it also fake-quantizes."""

    dtype, qscheme, ch_axis, is_dynamic = torch.int8, torch.per_channel_symmetric, 0, False
    quant_min, quant_max = _LIMITS
    scale: torch.Tensor
    """`[out_channels, blocks, 1]`, where a channel is one block unless a subclass splits it."""

    def __init__(self, is_qat: bool, weight_shape: Sequence[int], block_count: int = 1, **spec_fields: Any) -> None:
        super().__init__()
        self.enable_fake_quant(is_qat)
        self.register_buffer("scale", torch.ones(weight_shape[0], block_count, 1))
        self._is_qat = is_qat

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        if self.observer_enabled[0]:
            self.fit_scales(weight.detach(), torch.ones(1, weight[0].numel()))
            self.enable_observer(self._is_qat)  # Only training changes a weight.
        if not self.fake_quant_enabled[0]:
            return weight
        rounded = fake_quantize(self._split_blocks(weight.detach()), self.scale, 0, _LIMITS).reshape(weight.shape)
        return rounded + (weight - weight.detach())  # The straight-through estimator.

    def fit_scales(self, weight: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        """Implement `ScaleFitter`."""
        blocks = self._split_blocks(weight)
        self.scale = self._search_scales(blocks, self._split_blocks(importance))
        return self.scale.expand_as(blocks).flatten(1)

    def calculate_qparams(self, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        scale = self.get_channel_scales()
        return scale, torch.zeros_like(scale, dtype=torch.int64)

    def get_channel_scales(self) -> torch.Tensor:
        """Return the scale of the integers that the HTP multiplies, for each output channel."""
        return self.scale.flatten()

    def _split_blocks(self, x: torch.Tensor) -> torch.Tensor:
        return x.reshape(len(x), self.scale.shape[1], -1)

    def _search_scales(self, blocks: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        unclipped = blocks.abs().amax(-1, keepdim=True).div(_QUANT_MAX).clamp(min=_MIN_SCALE)
        scale = _select_scales(blocks, importance, (unclipped * ratio for ratio in _CLIP_RATIOS))
        # A channel of zeros needs an ordinary scale too, or its bias would not fit in int32.
        is_zero = unclipped.amax((1, 2)) <= _MIN_SCALE
        if not is_zero.all():
            scale[is_zero] = scale[~is_zero].median()
        return scale


class Int4BlockObserver(Int4ChannelObserver):
    """Gives each block of input channels of a 1x1 convolution its own scale.

    The HTP stores it as an integer from 1 to 16, times a sixteenth of the largest scale of the output channel.
    """

    def __init__(
        self, is_qat: bool, weight_shape: Sequence[int], block_size: Sequence[int], **spec_fields: Any
    ) -> None:
        super().__init__(is_qat, weight_shape, weight_shape[1] // block_size[1])
        self.block_size = list(block_size)

    def get_channel_scales(self) -> torch.Tensor:
        return self.scale.amax((1, 2)) / _MAX_BLOCK_MULTIPLIER

    def convert(self, module: GraphModule, node: Node) -> None:
        """Replace the observer's `node` with the quantized weight and its dequantization. `convert_pt2e` calls this."""
        weight = operator.attrgetter(str(node.all_input_nodes[0].target))(module).detach()
        quantized = (self._split_blocks(weight) / self.scale).round_().clamp_(*_LIMITS).to(self.dtype)
        graph, scale = module.graph, self.scale[..., None]
        tensors = quantized.reshape(weight.shape), scale, torch.zeros_like(scale, dtype=torch.int32)
        with graph.inserting_before(node):
            stored_weight, *qparams = [graph.get_attr(add_attribute(module, tensor)) for tensor in tensors]
            arguments: Any = (stored_weight, self.block_size, *qparams, self.dtype, *_LIMITS)
            dequantized = graph.call_function(torch.ops.torchao.dequantize_affine.default, arguments)
        node.replace_all_uses_with(dequantized)
        graph.erase_node(node)

    def _search_scales(self, blocks: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        scale = super()._search_scales(blocks, importance)
        unit = scale.amax(1, keepdim=True) / _MAX_BLOCK_MULTIPLIER
        multipliers = ((scale / unit).ceil(), (scale / unit).floor().clamp(min=1))
        return _select_scales(blocks, importance, (unit * multiplier for multiplier in multipliers))


def annotate_int4_weight(layer: Node, target: Htp, precision: Precision, is_qat: bool) -> None:
    """Narrow the per-channel weight of `layer` to 4 bits, if it is a linear or a convolution that is not depthwise."""
    specs = getattr(layer.meta.get("quantization_annotation"), "input_qspec_map", {})
    weight: Any = layer.args[1] if layer.target in _LAYER_OPS else None
    if weight not in specs or weight.op != "get_attr":
        return
    shape = tuple(weight.meta["val"].shape)
    if len(shape) < 2 or shape[1] == 1:
        return
    is_ungrouped_1x1 = shape[2:] == (1, 1) and layer.all_input_nodes[0].meta["val"].shape[-3] == shape[1]
    if is_ungrouped_1x1 and (block_size := target.get_weight_block_size(precision, shape[1])):
        observer = Int4BlockObserver.with_args(is_qat=is_qat, weight_shape=shape, block_size=(1, block_size, 1, 1))
    else:
        observer = Int4ChannelObserver.with_args(is_qat=is_qat, weight_shape=shape)
    specs[weight] = dataclasses.replace(
        specs[weight], quant_min=-_QUANT_MAX, quant_max=_QUANT_MAX, observer_or_fake_quant_ctr=observer
    )


def _select_scales(blocks: torch.Tensor, importance: torch.Tensor, candidates: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return, for each block, the first candidate with the least squared error, weighted by `importance`."""
    scales = torch.stack(list(candidates))
    errors = [
        fake_quantize(blocks, scale, 0, _LIMITS).sub_(blocks).square_().mul_(importance).sum(-1) for scale in scales
    ]
    return scales.gather(0, torch.stack(errors).argmin(0)[None, ..., None])[0]
