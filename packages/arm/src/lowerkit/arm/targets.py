"""The capabilities of each Arm target."""

from dataclasses import dataclass, replace

from lowerkit.common.rewrite import Capabilities


@dataclass(frozen=True)
class ArmTarget(Capabilities):
    """The capabilities of an Ethos-U configuration or a TOSA profile."""

    has_softmax: bool = False
    is_npu: bool = True
    """Whether Vela compiles for the target. For a TOSA profile, the delegate contains the TOSA graph."""
    precisions: tuple[str, ...] = ("8a8w", "16a8w")
    has_argmax: bool = True
    has_large_strides: bool = True
    """Whether a stride may exceed 3, and the kernel of a padded average pool 8."""
    has_matmul: bool = True
    """Whether the MAC array multiplies two activations. Otherwise a `matmul` takes one cycle per multiplication."""
    fuses_rescales: bool = True
    """Whether an elementwise `maximum` or `mul` is one NPU operation, instead of several on 32-bit values."""
    fuses_transposes: bool = False
    """Whether Vela fuses a transpose into the convolution that produces its operand."""
    weights_in_flash: bool = False
    """Whether the default memory mode reads constants from flash."""


ETHOS_U55 = ArmTarget(
    max_rank=4,
    has_select=False,
    has_bool=False,
    has_gather=False,
    has_argmax=False,
    has_large_strides=False,
    has_matmul=False,
    weights_in_flash=True,
    fuses_rescales=False,
    attention_block=16,
    weight_block=16384,
)
ETHOS_U85 = ArmTarget(max_rank=4, has_conv3d=True, attention_block=64, fuses_transposes=True, weight_block=16384)

TARGETS = {
    target.name: target
    for target in [
        *(replace(ETHOS_U55, name=f"ethos-u55-{mac_count}") for mac_count in (32, 64, 128, 256)),
        *(replace(ETHOS_U55, name=f"ethos-u65-{mac_count}") for mac_count in (256, 512)),
        *(replace(ETHOS_U85, name=f"ethos-u85-{mac_count}") for mac_count in (128, 256, 512, 1024, 2048)),
        ArmTarget("TOSA-1.0+INT", max_rank=6, has_conv3d=True, is_npu=False),
        ArmTarget("TOSA-1.0+FP", max_rank=6, has_conv3d=True, is_npu=False, precisions=("fp32",)),
    ]
}
