from math import inf

import pytest
import torch
import torch.nn.functional as F

from lowerkit.common.rewrite import Capabilities, Context, Pipeline
from lowerkit.common.rewrite.constant_stores import ProgramStore
from lowerkit.common.rules.attention import SkipMaskedAttentionBlocks
from lowerkit.common.rules.masks import LowerMasks
from lowerkit.common.rules.simplify import Canonicalize, Simplify
from lowerkit.common.rules.triangular import LowerTriangularOps
from tests.programs import export, operators, rewritten, run

LENGTH = 8
LOWEST = torch.finfo(torch.float32).min
PASSES = [Canonicalize, SkipMaskedAttentionBlocks, LowerMasks, LowerTriangularOps, Simplify]
NATIVE_SOFTMAX = Capabilities()
DECOMPOSED_SOFTMAX = Capabilities(has_softmax=False, has_select=False, has_bool=False)
parametrize_targets = pytest.mark.parametrize(
    "target", [NATIVE_SOFTMAX, DECOMPOSED_SOFTMAX], ids=["native", "decomposed"]
)


def create_causal_mask():
    return torch.ones(LENGTH, LENGTH).tril()


CONSTANT_MASKS = {
    "masked_fill": lambda s: s.masked_fill(create_causal_mask() == 0, -inf),
    "mask_then_scale": lambda s: s.masked_fill(~create_causal_mask().bool(), -1e4) / 4,
    "where": lambda s: torch.where(torch.arange(LENGTH)[:, None] >= torch.arange(LENGTH), s, torch.tensor(-65504.0)),
    "where_scalar": lambda s: torch.where(create_causal_mask() == 0, LOWEST, s),
    "add": lambda s: torch.full((LENGTH, LENGTH), -inf).triu(1) + s,
    "subtract": lambda s: s - 1e9 * (1 - create_causal_mask()),
    "bias_and_mask": lambda s: (
        s + (torch.arange(LENGTH) * -0.1).expand(LENGTH, LENGTH).masked_fill(create_causal_mask() == 0, -100)
    ),
    "cast": lambda s: (s + (1 - create_causal_mask()) * -1e4).double().float(),
    "view": lambda s: (s.view(1, 2, 2, LENGTH, LENGTH) + (1 - create_causal_mask()) * -100).view(2, 2, LENGTH, LENGTH),
    "floored": lambda s: torch.max(s + (1 - create_causal_mask()) * LOWEST, torch.tensor(LOWEST)),
    "masked_row_inf": lambda s: s.masked_fill(create_causal_mask().tril(-1) == 0, -inf),
    "masked_row_replaced": lambda s: s.masked_fill(create_causal_mask().tril(-1) == 0, -1e4),
    "masked_row_added": lambda s: s + (1 - create_causal_mask().tril(-1)) * -1e4,
    "masked_row_absorbed": lambda s: s + (1 - create_causal_mask().tril(-1)) * LOWEST,
}
PADDING = torch.tensor([[1.0] * 5 + [0.0] * 3, [0.0] * LENGTH])[:, None, None]
RUNTIME_MASKS = {
    "bool": (lambda s, m: s.masked_fill(~m, -inf), PADDING.bool()),
    "float_compared": (lambda s, m: s.masked_fill(m == 0, -1e9), PADDING),
    "int_bias": (lambda s, m: s + (1.0 - m.float()) * LOWEST, PADDING.long()),
    "moderate_bias": (lambda s, m: s + (1.0 - m) * -1e4, PADDING),
    "where_bias": (lambda s, m: s + torch.where(m & create_causal_mask().bool(), 0.0, LOWEST), PADDING.bool()),
    "with_causal": (lambda s, m: s.masked_fill(create_causal_mask() == 0, -inf).masked_fill(m == 0, -1e9), PADDING),
    "additive_input": (lambda s, m: s + m, (1 - PADDING) * -1e4),
    "infinite_input": (lambda s, m: s + m, PADDING.log()),
}


def assert_mask_value_is_removed(mask, target, *mask_inputs):
    def compute_attention(q, k, v, *mask_inputs):
        return mask(q @ k.mT, *mask_inputs).softmax(-1) @ v

    torch.manual_seed(0)
    inputs = (*torch.randn(3, 2, 2, LENGTH, 4), *mask_inputs)
    result = Pipeline(PASSES, target=target, precision="8a8w", calibration=[inputs])(export(compute_attention, *inputs))
    torch.testing.assert_close(run(result, *inputs), compute_attention(*inputs).nan_to_num(), atol=0.02, rtol=0.02)
    store = ProgramStore(result)
    # A mask value that is concatenated to an input only widens the range of that input's observer.
    constants = [store.get_tensor(n) for n in store.graph.nodes if any("cat" not in user.name for user in n.users)]
    assert all(tensor.float().abs().max() < 100 for tensor in constants if tensor is not None)
    assert target.has_select or not {"where", "masked_fill"} & operators(result).keys()


@parametrize_targets
@pytest.mark.parametrize("name", CONSTANT_MASKS)
def test_constant_mask_value_is_removed(name, target):
    assert_mask_value_is_removed(CONSTANT_MASKS[name], target)


@parametrize_targets
@pytest.mark.parametrize("name", RUNTIME_MASKS)
def test_runtime_mask_value_is_removed(name, target):
    mask, mask_input = RUNTIME_MASKS[name]
    assert_mask_value_is_removed(mask, target, mask_input)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "8a8w"])
@pytest.mark.parametrize("mask", [None, PADDING.bool(), PADDING.log(), create_causal_mask().bool()])
def test_decomposed_sdpa_matches_eager(mask, precision):
    def compute_attention(q, k, v, *mask_arguments):
        return F.scaled_dot_product_attention(q, k, v, *mask_arguments, is_causal=not mask_arguments, enable_gqa=True)

    inputs = (torch.randn(2, 4, LENGTH, 4), *torch.randn(2, 2, 2, LENGTH, 4), *([] if mask is None else [mask]))
    result, _ = rewritten(
        PASSES, compute_attention, *inputs, target=DECOMPOSED_SOFTMAX, precision=precision, calibration=[inputs]
    )
    assert "scaled_dot_product_attention" not in operators(result)


def test_mask_value_is_finite_in_fp16():
    result, _ = rewritten(
        PASSES,
        lambda s: CONSTANT_MASKS["masked_row_absorbed"](s).softmax(-1),
        torch.randn(LENGTH, LENGTH),
        precision="fp16",
    )
    assert all(tensor.half().isfinite().all() for tensor in (result.constants | result.state_dict).values())


def test_mask_value_that_reaches_output_is_preserved():
    x = torch.randn(LENGTH, LENGTH)
    for precision in ("fp16", "8a8w"):
        rewritten(
            PASSES,
            CONSTANT_MASKS["where_scalar"],
            x,
            target=DECOMPOSED_SOFTMAX,
            precision=precision,
            calibration=[(x,)],
        )


@parametrize_targets
def test_masked_exp_becomes_mul_by_indicator(target):
    x = torch.randn(LENGTH, LENGTH) + 200 * (1 - create_causal_mask())
    settings = {"target": target, "precision": "8a8w", "calibration": [(x,)]}
    result, _ = rewritten(PASSES, lambda x: CONSTANT_MASKS["masked_fill"](x).exp(), x, **settings)
    assert operators(result) == {"mul": 2, "exp": 1}


@pytest.mark.parametrize(("band", "matmul_count"), [(32, 8), (4, 8), (None, 2)])
def test_masked_attention_blocks_are_skipped(band, matmul_count):
    indicator = torch.ones(32, 32).tril().triu(-band) if band else 1 - torch.eye(32)

    def compute_attention(q, k, v):
        return (q @ k.mT / 2).masked_fill(indicator == 0, -inf).softmax(-1) @ v

    inputs = tuple(torch.randn(3, 2, 32, 4))
    target = Capabilities(has_softmax=False, attention_block=8)
    result, _ = rewritten(PASSES, compute_attention, *inputs, target=target, precision="8a8w", calibration=[inputs])
    assert operators(result)["matmul"] == matmul_count


@parametrize_targets
def test_large_mask_is_stored_once(target):
    def apply_layers(x):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return x

    x = torch.randn(1, 300, 4)
    result = Pipeline(PASSES, target=target, precision="8a8w", calibration=[(x,)])(export(apply_layers, x))
    assert sum(tensor.numel() for tensor in (result.constants | result.state_dict).values()) == 300 * 300


@pytest.mark.parametrize(
    "mask", [CONSTANT_MASKS["masked_fill"], CONSTANT_MASKS["masked_row_inf"], lambda s: s.masked_fill(s > 1, -1e9)]
)
def test_masked_amax_is_lowered_unless_row_is_fully_masked(mask):
    x = torch.linspace(-3, 2, LENGTH * LENGTH).view(LENGTH, LENGTH).T
    result, _ = rewritten(PASSES, lambda x: mask(x).amax(-1), x, precision="8a8w", calibration=[(x,)])
    assert ("masked_fill" in operators(result)) == (mask is CONSTANT_MASKS["masked_row_inf"])


@parametrize_targets
@pytest.mark.parametrize(
    "fn", [lambda x: (x - 100).exp(), lambda x: (x * -1).masked_fill(create_causal_mask() == 0, -100).softmax(-1)]
)
def test_value_within_score_range_is_not_treated_as_mask(fn, target):
    x = 100 + torch.randn(LENGTH, LENGTH)
    rewritten(PASSES, fn, x, target=target, precision="8a8w", calibration=[(x,)], tolerance=1e-4)


def test_masked_nan_propagates_to_its_row_as_in_eager():
    q, k, v = torch.randn(3, 1, 2, LENGTH, 4)
    k[0, 0, -1, 0] = torch.nan
    rewritten(PASSES, lambda *qkv: F.scaled_dot_product_attention(*qkv, create_causal_mask().bool()), q, k, v)


@pytest.mark.parametrize("has_softmax", [False, True])
def test_calibration_iteration_count_is_independent_of_layer_count(has_softmax):
    class CountingList(list):
        iteration_count = 0

        def __iter__(self):
            self.iteration_count += 1
            return super().__iter__()

    def count_iterations(layer_count):
        def compute_attention(x):
            for _ in range(layer_count):
                x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
            return x

        batches = CountingList((torch.randn(1, 2, 8, 4),) for _ in range(12))
        context = Context(Capabilities("npu", has_softmax=has_softmax), "8a8w", calibration=batches)
        assert "scaled_dot_product_attention" not in operators(
            Pipeline([LowerMasks], context)(export(compute_attention, *batches[0]))
        )
        return batches.iteration_count

    assert count_iterations(6) == count_iterations(1)


@pytest.mark.parametrize("is_rule_applied", [False, True])
def test_mask_input_is_annotated_only_if_rule_applies(is_rule_applied):
    class AnnotatedTarget(Capabilities):
        def get_activation_qspec(self, precision):
            return torch.uint8, 0, 255

    # `lower_masked_amax` extracts the mask, and then declines if a row is fully masked.
    mask = (PADDING[:1] if is_rule_applied else PADDING).log()
    inputs = torch.randn(2, 1, 1, LENGTH), mask
    pipeline = Pipeline([LowerMasks], target=AnnotatedTarget(), precision="8a8w", calibration=[inputs])
    program = pipeline(export(lambda scores, mask: (scores + mask).amax(-1), *inputs))
    assert [event.fired for event in pipeline.journal.events] == [is_rule_applied]
    assert any("quantization_annotation" in node.meta for node in program.graph.nodes) == is_rule_applied


def test_sdpa_is_decomposed_with_block_skipping_disabled():
    def compute_attention(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    disabled = frozenset({"SkipMaskedAttentionBlocks"})
    result, _ = rewritten(PASSES, compute_attention, torch.randn(1, LENGTH, 4), disabled=disabled)
    assert operators(result)["matmul"] == 2
