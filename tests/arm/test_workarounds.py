"""Each workaround is necessary and sufficient. If a defect no longer reproduces, update `AFFECTED_RELEASES`."""

import importlib
import pkgutil
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from lowerkit.arm import compat, workarounds
from lowerkit.arm.workarounds.releases import AFFECTED_RELEASES
from lowerkit.common.compat import pytree
from lowerkit.common.errors import ToolchainError
from lowerkit.common.rewrite import Pass, Rule
from tests.arm.assertions import TOSA_FP, U55, U85, compute_sqnr, lower_case
from tests.cases import Case, Stateful, case

MISMATCH = "differs from eager"


class Defect(NamedTuple):
    builder: object
    target: str
    symptom: str
    """A pattern for the error that occurs without the workaround."""
    redundant_workarounds: tuple[str, ...] = ()
    """Other workarounds that correct the same case in `lower`. They are disabled in both tests."""


def generate_booleans(*shape):
    return lambda: torch.rand(shape) > 0.5


def generate_integers(*shape, dtype=torch.int32):
    return lambda: torch.randint(4, shape, dtype=dtype)


def build_counter():
    return Case(Stateful(lambda x, count: count.add_(0.125) * x, torch.tensor(2.0)), lambda: (torch.randn(8),))


def upsample_convolution(x, weight):
    return F.interpolate(F.conv1d(x, weight, dilation=2, padding=2), scale_factor=2)


DEFECTS = {
    "align_logical_operand_ranks": Defect(
        case(torch.logical_and, generate_booleans(3, 4), generate_booleans(4)), U85, "Rank does not match"
    ),
    "cast_constant_indices_to_int64": Defect(
        case(upsample_convolution, (1, 6, 4), weights=[(2, 6, 2)]), U85, f"{MISMATCH}|has 12 elements"
    ),
    "cast_scalar_in_subgraph": Defect(
        case(lambda x: torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y * 2, (x,)), (3, 4)), TOSA_FP, "(?i)int64"
    ),
    "convert_one_sided_clamp_to_min_max": Defect(
        case(F.relu, lambda: torch.cat([torch.randn(3), torch.tensor([torch.inf])])), TOSA_FP, MISMATCH
    ),
    "decompose_sqrt_to_rsqrt": Defect(case(torch.sqrt, (3, 4)), TOSA_FP, "TOSA_UNPREDICTABLE"),
    "move_scalar_operand_to_rhs": Defect(
        case(lambda x, scalar, w: F.linear((scalar * x).mT, w), (2, 6, 8), weights=[(1, 1, 1), (4, 6)]), U85, MISMATCH
    ),
    "cast_output_to_int64": Defect(
        case(lambda x, n: (x * 2, n.reshape(3, 2)), (3, 4), generate_integers(2, 3, dtype=torch.int64)),
        U85,
        MISMATCH,
        redundant_workarounds=("RestoreOutputTypes",),
    ),
    "convert_rsub_to_sub": Defect(case(lambda x: 1 - x, (3, 4)), U85, "missing value for argument 'other'"),
    "PreserveScalarBuffers": Defect(build_counter, U85, "too few dimensions"),
    "RemoveFloat64OutputCasts": Defect(case(lambda x: (x.double() + 1).relu(), (3, 4)), U85, "torch.float64"),
    "RestoreOutputTypes": Defect(case(lambda x: (x * 2, torch.arange(3)), (3, 4)), U85, MISMATCH),
    "replace_fused_relu_with_clamp": Defect(
        case(lambda x, w: torch.cat([F.linear(x, w).relu(), x]), (16, 4), weights=[(4, 4)]), U85, MISMATCH
    ),
    "convert_neg_to_mul": Defect(
        case(lambda x: -x[:, :2], lambda: torch.rand(16, 4) * torch.tensor([1, 1, 1.5, 1.5])), U85, MISMATCH
    ),
    "insert_rescale_after_lut": Defect(
        case(lambda x: F.avg_pool2d(x.asinh(), 2), (1, 2, 8, 8)), U85, "Unsupported input dtype torch.float32"
    ),
    "convert_min_max_to_reduction": Defect(
        case(lambda x, y: torch.minimum(x, 3 * y), (16, 16), (16, 16)), U55, "could not run on NPU"
    ),
    "flatten_rank5_input_before_slice": Defect(case(lambda x: x[0].relu(), (2, 2, 4, 5, 4)), U55, "Vela crashed"),
    "RemoveNoopViews": Defect(
        case(lambda index, x: (F.embedding(index, x), x.sigmoid()), generate_integers(3), (4, 2)), U55, "any writers"
    ),
    "replace_output_clone_with_mul": Defect(
        case(lambda x, n: (x * 2, n.clone()), (3, 4), generate_integers(3)), U85, "any writers"
    ),
}


def get_name(workaround):
    return workaround.name if isinstance(workaround, Rule) else workaround.__name__


REQUIRED = {get_name(entry) for entry, releases in AFFECTED_RELEASES.items() if releases.includes_installed_release}
UNSUPPORTED = () if compat.QUANTIZES_MUTABLE_BUFFERS else ("PreserveScalarBuffers",)


def assert_outputs_match(defect, disable=()):
    lowered, model, inputs = lower_case(
        defect.builder, defect.target, disable=[*disable, *defect.redundant_workarounds]
    )
    actual_outputs = pytree.tree_leaves(lowered.run(*inputs))
    for actual, expected in zip(actual_outputs, pytree.tree_leaves(model(*inputs)), strict=True):
        if defect.target == TOSA_FP or not expected.is_floating_point():
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=MISMATCH)
        else:
            assert compute_sqnr(expected, actual) > 30, MISMATCH


@pytest.mark.parametrize("name", sorted(REQUIRED))
def test_defect_reproduces_without_workaround(name):
    with pytest.raises((AssertionError, ToolchainError), match=DEFECTS[name].symptom):
        assert_outputs_match(DEFECTS[name], disable=[name])


@pytest.mark.parametrize("name", [name for name in DEFECTS if name not in UNSUPPORTED])
def test_result_is_correct_by_default(name):
    """This also runs on the releases that omit the workaround."""
    assert_outputs_match(DEFECTS[name])


def test_every_workaround_has_affected_releases_and_a_test_case():
    defined = set()
    for module_info in pkgutil.iter_modules(workarounds.__path__, f"{workarounds.__name__}."):
        for value in vars(importlib.import_module(module_info.name)).values():
            is_workaround = isinstance(value, Rule) or (isinstance(value, type) and issubclass(value, Pass))
            if is_workaround and getattr(value, "function", value).__module__ == module_info.name:
                defined.add(get_name(value))
    assert defined == set(map(get_name, AFFECTED_RELEASES)) == DEFECTS.keys()
