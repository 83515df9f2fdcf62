"""Calls that a Python reference accepts, but that a target's C++ kernel would reject or miscompute."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit import cadence
from lowerkit.common.errors import InputError
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cadence.programs import (
    TARGETS,
    count_kernels,
    create_int32,
    create_integers,
    create_module,
    export_to_edge,
    list_kernel_nodes,
    lower_quantized,
    run_edge,
)

ops = torch.ops.cadence


def call_convolution(x, weight, bias, bias_scale):
    geometry = [1, 1], [1, 1], [1, 1], 1
    return ops.quantized_conv2d_nchw.per_tensor(x, weight, bias, *geometry, 3, 0, bias_scale, 0.5, 1, 0, 0)


def call_per_channel_linear(x, weight, bias, zero_point, multiplier, shift):
    return ops.quantized_linear(x, weight, bias, 0, zero_point * 0, multiplier << 26, -shift // 8, 0, None)


def has_per_channel_reference():
    """Return whether the Python reference of `quantized_linear` takes per-channel scales, as from ExecuTorch 1.6."""
    try:
        call_per_channel_linear(create_integers(1, 2), create_integers(2, 2), *map(create_int32, (2, 1, 2, 2)))
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("opt_level", [0, 4])
def test_hifi_convolution_with_scale_above_one_falls_back_to_float(opt_level):
    x, weights = create_integers(1, 1, 4, 4) // 8, [create_integers(2, 1, 3, 3) // 8, create_int32(2)]
    edge = export_to_edge(lambda *operands: call_convolution(*operands, 0.6), x, weights=weights)
    with pytest.raises(InputError, match=r"bias_scale / out_scale is 1\.2"):
        cadence.apply_exir_ops_passes(opt_level, edge, target="hifi", disable=["unfuse_quantized_linear_conv"])
    legal = cadence.apply_exir_ops_passes(opt_level, edge, target="hifi")
    torch.testing.assert_close(run_edge(legal, x), run_edge(edge, x))


@pytest.mark.parametrize("opt_level", [0, 4])
def test_negative_padding_is_converted_to_slice(opt_level):
    x = torch.randn(3, 4)
    edge = export_to_edge(lambda x: F.pad(x, (-1, 2, 0, -1), value=3), x)
    with pytest.raises(InputError, match="negative padding"):
        cadence.apply_exir_ops_passes(opt_level, edge, disable=["convert_negative_pad_to_slice"])
    torch.testing.assert_close(run_edge(cadence.apply_exir_ops_passes(opt_level, edge), x), run_edge(edge, x))


@pytest.mark.parametrize("target", TARGETS)
def test_per_channel_scales_reach_only_a_kernel_that_supports_them(target):
    x, multiplier = create_integers(2, 4), torch.tensor([9, 17, 30]).int()
    weights = [create_integers(3, 4), create_int32(3), create_int32(1), multiplier, create_int32(3)]
    if not has_per_channel_reference():
        weights[3:] = [tensor[:1] for tensor in weights[3:]]
    edge = export_to_edge(call_per_channel_linear, x, weights=weights)
    legal = cadence.apply_exir_ops_passes(4, edge, target=target)
    torch.testing.assert_close(run_edge(legal, x), run_edge(edge, x), atol=1, rtol=0)
    has_kernel = target == "generic" or (target != "fusion_g3" and len(weights[3]) == 1)
    assert ("quantized_linear" in count_kernels(legal)) == has_kernel


def test_int16_add_runs_in_float():
    x = create_integers(9).short() * 100
    edge = export_to_edge(lambda x: ops.quantized_add.per_tensor(x, 0.5, 0, x, 1.5, 0, 1.0, 2), x)
    legal = cadence.apply_exir_ops_passes(4, edge)
    assert "quantized_add" not in count_kernels(legal)
    assert torch.equal(run_edge(legal, x)[0], 2 * x + 2)


def test_multiplier_has_the_sign_of_the_cpp_kernels():
    lowered, _, _ = lower_quantized(nn.Linear(8, 8), (2, 8), opt_level=0)
    [linear] = [node for node in list_kernel_nodes(lowered.edge) if "linear" in node.name]
    assert 2**30 <= linear.args[5] < 2**31


@pytest.mark.parametrize(
    ("target", "kernel"), [("generic", "quantized_conv2d_nhwc_asym8sxsym8s_asym8s"), ("hifi", "quantized_conv2d_nhwc")]
)
def test_typed_nhwc_convolution_is_not_selected_on_hifi(target, kernel):
    lowered, _, _ = lower_quantized(nn.Conv2d(2, 3, 3), (1, 2, 6, 6), target=target)
    assert f"cadence::{kernel}.per_tensor_out" in lowered.report.figures["kernels"]


def test_hifi_uses_typed_add_at_opt_level_zero():
    def fn(x, a, b):
        return F.linear(F.linear(x, a) + F.linear(x, b), a)

    lowered, _, _ = lower_quantized(
        fn, (4, 16), weights=[torch.eye(16), torch.eye(16).flip(0)], target="hifi", opt_level=0
    )
    assert "cadence::quantized_add_asym8sxasym8s_asym8s.per_tensor_out" in lowered.report.figures["kernels"]


@pytest.mark.parametrize("opt_level", [0, 4])
def test_hifi_rectifies_a_tensor_that_is_also_used_before_the_relu(opt_level):
    def fn(x, a, b):
        return (y := F.linear(x, a)) + F.linear(y.relu(), b)

    weights = list(torch.randn(2, 16, 16) / 4)
    lowered, inputs, expected = lower_quantized(fn, (16, 16), weights=weights, target="hifi", opt_level=opt_level)
    assert all(node.args[2] == -128 for node in list_kernel_nodes(lowered.edge) if "quantized_relu" in str(node.target))
    assert compute_sqnr(expected, lowered.run(*inputs)) > 30


@pytest.mark.parametrize(("target", "expected"), [("generic", [-3, -1, -1, 1, 1]), ("vision", [-3, -2, -1, 1, 2])])
def test_simulator_rounds_ties_as_the_target_does(target, expected):
    x = torch.tensor([-1.5, -0.5, 0.5, 1.5, 2.5])
    model = create_module(lambda x: ops.quantize_per_tensor(x, 1.0, -1, -128, 127, torch.int8))
    assert (
        cadence.lower(model, x, target=target, precision="8a8w", calibration=[x], check="off").run(x).tolist()
        == expected
    )


def test_report_lists_the_portable_kernels_that_the_firmware_must_add():
    lowered = cadence.lower(create_module(lambda x: x.sin().sigmoid()), torch.randn(4), target="hifi")
    assert lowered.report.figures["portable_kernels"] == ["aten::sin.out"]


def test_hifi_int64_full_that_is_not_folded_becomes_an_expand():
    x = create_int32(3).long()
    edge = export_to_edge(lambda x: x * torch.full((2, 3), 2**40 + 1), x)
    legal = cadence.apply_exir_ops_passes(0, edge, target="hifi")
    assert count_kernels(legal) == {"expand": 1, "mul": 1}
    assert torch.equal(run_edge(legal, x)[0], x.expand(2, 3) * (2**40 + 1))


def test_fusion_g3_keeps_int8_weights_and_computes_in_float():
    lowered, inputs, expected = lower_quantized(nn.Linear(64, 64), (2, 64), target="fusion_g3")
    assert count_kernels(lowered.edge) == {"dequantize_per_tensor": 1, "addmm": 1}
    assert len(lowered.buffer) < 64 * 64 * 2
    assert compute_sqnr(expected, lowered.run(*inputs)) > 40


def test_operator_without_a_kernel_is_reported_with_its_source_line():
    class Model(nn.Module):
        def forward(self, x):
            return torch.linalg.svdvals(x)

    with pytest.raises(InputError, match=r"hifi cannot run .*svd.*test_legality.py:\d+: return torch.linalg.svdvals"):
        cadence.lower(Model(), torch.randn(3, 3), target="hifi")


def test_cadence_kernel_with_dynamic_shape_is_rejected():
    def fn(x):
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8)

    edge = export_to_edge(fn, torch.randn(4, 2), dynamic_shapes=(({0: torch.export.Dim("n", max=9)},),))
    with pytest.raises(InputError, match="dynamic shape"):
        cadence.apply_exir_ops_passes(4, edge)
