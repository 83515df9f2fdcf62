"""Complete models, at every opt level and on every target."""

import functools
from typing import NamedTuple

import pytest
import torch

from lowerkit import cadence
from lowerkit.cadence.toolchain import baseline
from lowerkit.common.lowering.runtime import RuntimeSimulator
from lowerkit.common.program.runner import ProgramRunner
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite.interpreter import execute_node
from tests.cadence.programs import OPT_LEVELS, TARGETS, count_kernels, export_to_edge, list_kernel_nodes, run_edge
from tests.cases import dsp, semantics


class Limits(NamedTuple):
    max_calls: int
    """On HiFi. Stock needs 21 to 146 calls."""
    min_sqnr: float
    """Against eager, on inputs that calibration did not see."""


LIMITS = {
    "dscnn": Limits(13, 25),
    "resnet8": Limits(17, 36),
    "mobilenetv1": Limits(32, 20),
    "autoencoder": Limits(12, 20),
    "lstm": Limits(49, 50),
    "gru": Limits(57, 50),
    "tcn": Limits(22, 28),
    "conformer": Limits(88, 35),
    "transformer": Limits(42, 40),
}
MIN_SQNR_AGAINST_QUANTIZED_GRAPH = 45
"""Only rounding ties can differ. A constant output reaches at most 19 dB on these models."""
INACCURATE_IN_8A8W = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="Per-tensor 8-bit quantization of its 27 convolutions reaches 8 dB against eager.",
)


class ExportedCase(NamedTuple):
    program: torch.export.ExportedProgram
    calibration: list
    test_inputs: list
    expected: torch.Tensor


@functools.cache
def export_case(name):
    torch.manual_seed(0)
    case = dsp.SUITE[name]()
    calibration, test_inputs = [case.sample() for _ in range(8)], [case.sample() for _ in range(4)]
    with cadence.vendor.VENDOR.exporting(), torch.no_grad():
        program = torch.export.export(case.model.eval(), calibration[0])
        return ExportedCase(program, calibration, test_inputs, torch.stack([case.model(*x) for x in test_inputs]))


@functools.cache
def lower_for_hifi(name):
    case = export_case(name)
    return cadence.lower(case.program, target="hifi", precision="8a8w", calibration=case.calibration, check="off")


def run_test_inputs(run, name):
    return torch.stack([run(*inputs) for inputs in export_case(name).test_inputs])


def execute_with_int32_bias(node, args, kwargs):
    """Round the bias of a quantized layer to the accumulator's scale, at which the kernels store it."""
    if node.target in (torch.ops.aten.linear.default, torch.ops.aten.convolution.default):
        x, weight = node.args[:2]
        if x.target is weight.target is torch.ops.cadence.dequantize_per_tensor.default and args[2] is not None:
            scale = x.args[1] * weight.args[1]
            args[2] = (args[2] / scale).round() * scale
    return execute_node(node, args, kwargs)


@pytest.mark.parametrize("name", LIMITS)
def test_call_count_is_within_limit(name):
    lowered = lower_for_hifi(name)
    assert len(list_kernel_nodes(lowered.edge)) == lowered.report.figures["calls"] <= LIMITS[name].max_calls


@pytest.mark.parametrize("name", LIMITS)
def test_kernels_match_quantized_graph(name):
    lowered = lower_for_hifi(name)
    runner = ProgramRunner(lowered._methods["forward"].quantized, execute_with_int32_bias)
    expected = run_test_inputs(lambda *inputs: runner(inputs)[0], name)
    assert compute_sqnr(expected, run_test_inputs(lowered.run, name)) >= MIN_SQNR_AGAINST_QUANTIZED_GRAPH


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=INACCURATE_IN_8A8W if name == "mobilenetv1" else ()) for name in LIMITS]
)
def test_quantized_model_matches_eager(name):
    actual = run_test_inputs(lower_for_hifi(name).run, name)
    assert compute_sqnr(export_case(name).expected, actual) >= LIMITS[name].min_sqnr


def test_default_precision_keeps_mobilenetv1_accurate():
    """Its random weights amplify even the error of per-channel int8 beyond the floor, so the search ends in fp32."""
    program, calibration, _, expected = export_case("mobilenetv1")
    lowered = cadence.lower(program, target="hifi", calibration=calibration)
    assert compute_sqnr(expected, run_test_inputs(lowered.run, "mobilenetv1")) >= LIMITS["mobilenetv1"].min_sqnr


@pytest.mark.parametrize("name", ["dscnn", "resnet8", "autoencoder", "tcn"])
def test_convolutional_model_is_int8_from_input_to_output(name):
    dtypes = [node.meta["val"].dtype for node in list_kernel_nodes(lower_for_hifi(name).edge)]
    assert dtypes == [torch.int8] * (len(dtypes) - 1) + [torch.float32]


@pytest.mark.parametrize(("name", "target"), zip(["transformer", "resnet8", "gru", "tcn"], TARGETS))
def test_higher_opt_level_preserves_outputs_and_adds_no_calls(name, target):
    program, calibration, _, expected = export_case(name)
    results = [
        cadence.lower(program, target=target, precision="8a8w", calibration=calibration, opt_level=level, check="off")
        for level in OPT_LEVELS
    ]
    call_counts = [lowered.report.figures["calls"] for lowered in results]
    outputs = [run_test_inputs(lowered.run, name) for lowered in results]
    assert call_counts == sorted(call_counts, reverse=True)
    assert compute_sqnr(expected, outputs[0]) >= LIMITS[name].min_sqnr
    assert min(compute_sqnr(outputs[0], output) for output in outputs) >= 50


@pytest.mark.parametrize("name", ["resnet8", "lstm", "tcn", "transformer"])
def test_edge_passes_accept_output_of_stock_quantizer(name):
    program, calibration, test_inputs, expected = export_case(name)

    def measure_sqnr(edge):
        return compute_sqnr(expected[0], run_edge(edge, *test_inputs[0])[0])

    stock_edge = baseline.quantize_to_edge(program, calibration)
    min_sqnr = min(measure_sqnr(stock_edge), 36) - 1
    for target in TARGETS:
        results = [cadence.apply_exir_ops_passes(level, stock_edge, target=target) for level in OPT_LEVELS]
        call_counts = [len(list_kernel_nodes(edge)) for edge in results]
        assert call_counts == sorted(call_counts, reverse=True)
        assert min(map(measure_sqnr, results)) >= min_sqnr
    assert "quantized_relu" not in count_kernels(cadence.apply_exir_ops_passes(1, stock_edge))


@pytest.mark.parametrize("name", semantics.SUITE)
def test_float_program_equals_eager_at_every_opt_level(name):
    case = semantics.SUITE[name]()
    inputs = case.sample()
    expected, edge = case.model(*inputs), export_to_edge(case.model, *inputs)
    for target in TARGETS:
        for level in OPT_LEVELS:
            [actual] = run_edge(cadence.apply_exir_ops_passes(level, edge, target=target), *inputs)
            torch.testing.assert_close(actual, expected)
    for level in OPT_LEVELS:
        lowered = cadence.lower(case.model, inputs, opt_level=level, check="off")
        torch.testing.assert_close(RuntimeSimulator(lowered.buffer)("forward", inputs)[0], expected)


@pytest.mark.parametrize("name", ["resnet8", "lstm", "conformer"])
def test_float_pte_runs_on_executorch_runtime(name):
    program, _, test_inputs, expected = export_case(name)
    lowered = cadence.lower(program, target="hifi", precision="fp32", check="off")
    assert compute_sqnr(expected[0], RuntimeSimulator(lowered.buffer)("forward", test_inputs[0])[0]) > 90
