"""The ExecuTorch releases that each workaround applies to."""

from collections.abc import Mapping
from typing import NamedTuple

from lowerkit.common.rewrite import Pass, Rule

from ..compat import EXECUTORCH_RELEASE
from . import backend, quantizer, relu_fusion, rescaling, vela


class ReleaseRange(NamedTuple):
    """The releases that have a defect. The default is every supported release."""

    introduced_in: tuple[int, int] = (1, 5)
    fixed_in: tuple[int, int] | None = None

    @property
    def includes_installed_release(self) -> bool:
        return self.introduced_in <= EXECUTORCH_RELEASE and not (self.fixed_in and self.fixed_in <= EXECUTORCH_RELEASE)


AFFECTED_RELEASES: Mapping[Rule | type[Pass], ReleaseRange] = {
    backend.align_logical_operand_ranks: ReleaseRange(),
    backend.cast_constant_indices_to_int64: ReleaseRange(introduced_in=(1, 6)),
    backend.cast_scalar_in_subgraph: ReleaseRange(),
    backend.convert_one_sided_clamp_to_min_max: ReleaseRange(),
    backend.decompose_sqrt_to_rsqrt: ReleaseRange(),
    backend.move_scalar_operand_to_rhs: ReleaseRange(fixed_in=(1, 6)),
    quantizer.cast_output_to_int64: ReleaseRange(),
    quantizer.convert_rsub_to_sub: ReleaseRange(),
    quantizer.PreserveScalarBuffers: ReleaseRange(introduced_in=(1, 6)),  # 1.5 quantizes no mutable buffer.
    quantizer.RemoveFloat64OutputCasts: ReleaseRange(),
    quantizer.RestoreOutputTypes: ReleaseRange(),
    relu_fusion.replace_fused_relu_with_clamp: ReleaseRange(),
    rescaling.convert_neg_to_mul: ReleaseRange(),
    rescaling.insert_rescale_after_lut: ReleaseRange(),
    vela.convert_min_max_to_reduction: ReleaseRange(fixed_in=(1, 7)),
    vela.flatten_rank5_input_before_slice: ReleaseRange(),
    vela.RemoveNoopViews: ReleaseRange(),
    vela.replace_output_clone_with_mul: ReleaseRange(),
}


def select_required[T: Rule | type[Pass]](*entries: T) -> tuple[T, ...]:
    """Return the rules or passes in `entries`, without the workarounds that the installed release does not need."""
    return tuple(entry for entry in entries if AFFECTED_RELEASES.get(entry, ReleaseRange()).includes_installed_release)
