"""The precision of a node: the bit widths of its activations and weights."""

import re
from typing import Self

from torch.fx import Node

_METADATA_KEY = "lowerkit_precision"
_FLOAT_BITS = {"fp32": 32, "fp16": 16}
_QUANTIZED_NAME = re.compile(r"(?P<float>fp)?(?P<activation>\d+)a(?P<weight>\d+)w")


class Precision(str):
    """A precision name such as `fp16`, `16a8w` or `fp32a8w`, with the bit widths that it states.

    A name in no such form, which a third-party vendor may define, counts as 8-bit activations and weights.
    """

    is_quantized: bool
    """Whether a quantizer runs: False only for `fp32` and `fp16`."""
    has_float_activations: bool
    activation_bits: int
    weight_bits: int

    def __new__(cls, name: str) -> Self:
        self = super().__new__(cls, name)
        self.is_quantized = name not in _FLOAT_BITS
        self.has_float_activations = not self.is_quantized
        self.activation_bits = self.weight_bits = _FLOAT_BITS.get(name, 8)
        if match := _QUANTIZED_NAME.match(name):
            self.has_float_activations = bool(match["float"])
            self.activation_bits, self.weight_bits = int(match["activation"]), int(match["weight"])
        return self

    def has_integer_activations(self, bits: int) -> bool:
        """Return whether activations are quantized to integers of `bits` bits."""
        return not self.has_float_activations and self.activation_bits == bits

    @property
    def is_half(self) -> bool:
        """Whether activations are float16."""
        return self.has_float_activations and self.activation_bits == 16

    @property
    def is_single(self) -> bool:
        """Whether activations are float32."""
        return self.has_float_activations and self.activation_bits == 32


FP32 = Precision("fp32")


def get_node_precision(node: Node, default: Precision) -> Precision:
    """Return the precision that was assigned to `node`, or `default` if none was."""
    name = node.meta.get("custom", {}).get(_METADATA_KEY)
    return Precision(name) if name else default


def set_node_precision(node: Node, precision: str) -> None:
    """Store `precision` in the `custom` metadata, which the editor, export and the quantizers carry over."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _METADATA_KEY: str(precision)}
