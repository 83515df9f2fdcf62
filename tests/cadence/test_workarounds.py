"""Each workaround: the defect with the rule disabled, and correct results with it.

The ExecuTorch wheels have no C++ kernels, so a defect in one shows as the legality error for the unmodified call.
"""

from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.cadence.aot.quantizer.quantizer import CadenceDefaultQuantizer
from executorch.exir import EdgeProgramManager
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerkit import cadence
from lowerkit.cadence.compat import EDGE_CONFIG, REFERENCES_NEGATE_MULTIPLIER
from lowerkit.cadence.workarounds import fusion_g3, hifi, shared_kernels, vision
from lowerkit.common.errors import InputError
from lowerkit.common.lowering.edge_dialect import convert_to_edge_dialect
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite import Journal, Rule
from lowerkit.common.rewrite.qdq import is_qdq_node
from tests.cadence.programs import create_int32, create_integers, create_module, export_to_edge, run_edge

ops = torch.ops.cadence


class Defect(NamedTuple):
    rule: str
    target: str
    message: str
    fn: Any
    inputs: list


def call_matmul(x, y, transposed=True):
    return ops.quantized_matmul(x, 1, y, -2, None, 1 << 30, -3, 0, transposed)


def create_defects(rule, target, message, *cases):
    return [Defect(rule, target, message, fn, inputs) for fn, *inputs in cases]


def create_booleans(*shape):
    return torch.rand(shape) < 0.5


RANK_6_SHAPE = (2, 3, 2, 3, 2, 3)
DEFECTS = [
    *create_defects(
        "convert_quantized_relu_to_clamp",
        "hifi",
        "clamps at",
        (lambda x: ops.quantized_relu.per_tensor(x, 3, 3, 1 << 30, 1), create_integers(50)),
        (lambda x: ops.quantized_relu.per_tensor(x, 3, -7, 1 << 30, 2), create_integers(50)),
        (lambda x: ops.quantized_relu.per_tensor(x, 9, 4, 1 << 30, 2), create_int32(50).byte()),
    ),
    *create_defects(
        "pad_max_pool_input",
        "hifi",
        "exceeds the image size",
        (
            lambda x: ops.quantized_max_pool2d_nhwc(x, [5, 3], [1, 2], [2, 1], [1, 1], False),
            create_integers(1, 3, 6, 2),
        ),
        (lambda x: ops.quantized_max_pool2d_nhwc(x, [2, 3], [2, 2], [0, 0], [1, 1], True), create_integers(1, 4, 2, 2)),
    ),
    *create_defects(
        "align_bitwise_operand_ranks",
        "hifi",
        "ranks 2 and 1",
        *(
            (fn, create_booleans(3, 8), create_booleans(8))
            for fn in (torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor)
        ),
    ),
    Defect(
        "convert_scaled_sub_to_add",
        "hifi",
        "alpha=3",
        lambda a, b: a.sub(b, alpha=3),
        [torch.randn(()), torch.randn(4)],
    ),
    Defect(
        "replace_int64_full",
        "hifi",
        "32-bit",
        lambda x: torch.full((2, 3), torch.ops.aten._local_scalar_dense(x)),
        [torch.tensor(2**40 + 1)],
    ),
    *create_defects(
        "merge_axes_above_max_rank",
        "fusion_g3",
        "rank 6",
        (lambda x: x.permute(5, 3, 1, 4, 2, 0), torch.randn(RANK_6_SHAPE)),
        (lambda x: x.transpose(1, 4), torch.randn(RANK_6_SHAPE)),
        (lambda a, b: a.sub(b, alpha=2), torch.randn(RANK_6_SHAPE), torch.randn(3, 1, 3, 1, 3)),
        (torch.where, create_booleans(2, 1), torch.randn(RANK_6_SHAPE), torch.randn(())),
        (lambda x: ops.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8), torch.randn(RANK_6_SHAPE)),
    ),
    Defect(
        "split_cat_by_operand_limit",
        "hifi",
        "11 operands",
        lambda x: torch.cat([x + n for n in range(11)]),
        [torch.randn(2)],
    ),
    Defect(
        "transpose_quantized_matmul_rhs",
        "hifi",
        "transposed=False",
        lambda x, y: call_matmul(x, y, False),
        [create_integers(2, 3, 4), create_integers(2, 4, 5)],
    ),
    Defect(
        "swap_quantized_matmul_operands",
        "hifi",
        "9 columns",
        call_matmul,
        [create_integers(1, 4), create_integers(9, 4)],
    ),
    Defect(
        "insert_clamp_after_quantize",
        "hifi",
        "ignores quant_min=-100",
        lambda x: ops.quantize_per_tensor(x, 0.01, 0, -100, 90, torch.int8),
        [torch.randn(50)],
    ),
    Defect("decompose_bmm_to_mm", "hifi", "overrun", torch.bmm, [torch.randn(2, 1, 9), torch.randn(2, 9, 3)]),
    Defect(
        "split_cat_by_operand_limit",
        "hifi",
        "40 operands",
        lambda x: torch.cat([x + n for n in range(40)]),
        [torch.randn(2)],
    ),
    Defect(
        "promote_cat_operands",
        "fusion_g3",
        "without a cast",
        lambda *x: torch.cat(x),
        [create_int32(2), torch.randn(3)],
    ),
    Defect(
        "materialize_default_arguments",
        "hifi",
        "negative axis",
        lambda x: x.permute(-1, 0, 1),
        [create_integers(2, 3, 4)],
    ),
    Defect("broadcast_pow_atan2_operands", "hifi", "broadcast", torch.pow, [torch.rand(3, 4), torch.rand(4)]),
    Defect("decompose_integer_fmod", "hifi", "as float32", torch.fmod, [create_int32(5) - 9, create_int32(5)]),
    Defect("cast_operands_to_float32", "hifi", "as float32", torch.rsqrt, [create_int32(5)]),
    Defect("materialize_mean_dims", "hifi", "explicit axes", lambda x: x.mean([]), [torch.randn(2, 3)]),
    Defect("legalize_add_dtypes", "vision", "only float32", lambda a, b: a.add(b, alpha=3), [create_int32(5)] * 2),
    Defect("legalize_add_dtypes", "vision", "only float32", torch.add, [create_int32(5).byte() * 12 for _ in range(2)]),
    Defect("cast_indices_to_int64", "vision", "as int64", F.embedding, [create_int32(3), torch.randn(20, 2)]),
]


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.rule)
def test_call_is_illegal_without_workaround_and_correct_with_it(defect):
    inputs = [x.clone() for x in defect.inputs]
    # `lower` converts to Edge without retracing. `to_edge` would already cast the operands of a mixed-dtype `cat`.
    program = convert_to_edge_dialect(torch.export.export(create_module(defect.fn), tuple(inputs)), EDGE_CONFIG)
    edge = EdgeProgramManager(program, compile_config=EDGE_CONFIG)
    # Without its workaround, an illegal quantized matmul would fall back to float, and so would a relu.
    disabled = [defect.rule, "unfuse_quantized_matmul", "unfuse_quantized_relu"]
    with pytest.raises(InputError, match=defect.message):
        cadence.apply_exir_ops_passes(0, edge, target=defect.target, disable=disabled)
    for opt_level in 0, 4:
        journal = Journal()
        legal = cadence.apply_exir_ops_passes(opt_level, edge, target=defect.target, journal=journal)
        assert journal.fired[defect.rule]
        torch.testing.assert_close(run_edge(legal, *inputs), run_edge(edge, *inputs))


def test_every_kernel_workaround_has_a_defect_case():
    members = [member for module in (fusion_g3, hifi, shared_kernels, vision) for member in vars(module).values()]
    assert {member.name for member in members if isinstance(member, Rule)} == {defect.rule for defect in DEFECTS}


def test_constant_quantized_op_is_folded_with_sign_of_cpp_kernel():
    def fn(x, state, weight, bias):
        return x + ops.quantized_linear.per_tensor(state, weight, bias, 0, 0, 1 << 30, 0, 0, None)

    weights = [torch.tensor([[3, 3]]).char(), torch.tensor([[4, 4]]).char(), torch.tensor([6]).int()]
    zero, expected = torch.zeros(1, 1, dtype=torch.int8), (2 * 3 * 4 + 6) / 2
    edge = export_to_edge(fn, zero, weights=weights)
    assert run_edge(cadence.apply_exir_ops_passes(1, edge), zero)[0].item() == expected
    [actual] = run_edge(cadence.apply_exir_ops_passes(1, edge, disable=["fold_constant_quantized_op"]), zero)
    assert actual.item() == (-expected if REFERENCES_NEGATE_MULTIPLIER else expected)


def test_stock_quantizer_skips_nodes_without_source_fn_stack():
    model, (x, *batches) = torch.nn.Linear(8, 8).eval(), [torch.randn(16, 8) for _ in range(9)]

    def quantize_with_stock(disable):
        program = cadence.prepare(torch.export.export(model, (x,)), calibration=batches, disable=disable)
        observed = prepare_pt2e(program.module(check_guards=False), CadenceDefaultQuantizer())
        for batch in batches:
            observed(batch)
        return convert_pt2e(observed)

    assert not any(map(is_qdq_node, quantize_with_stock(["AddSourceFnStack"]).graph.nodes))
    quantized = quantize_with_stock([])
    assert any(map(is_qdq_node, quantized.graph.nodes))
    assert compute_sqnr(model(x).detach(), quantized(x).detach()) > 30
