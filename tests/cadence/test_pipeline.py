"""The registry, the options and the report."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.cadence.aot.quantizer.quantizer import CadenceDefaultQuantizer
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerkit import cadence
from lowerkit.cadence import compat, registry
from lowerkit.common.errors import InputError
from lowerkit.common.lowering.flow import Flow
from lowerkit.common.lowering.runtime import RuntimeSimulator
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite import Journal, Pipeline, Precision, aten, rule
from lowerkit.common.rules.batch_norm import FoldBatchNorm
from lowerkit.common.rules.contractions import LowerContractions
from lowerkit.common.rules.distances import LowerDistances
from tests.cadence.programs import (
    count_kernels,
    create_module,
    export_to_edge,
    lower_quantized,
    run_edge,
)
from tests.cases import dsp


@pytest.fixture
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "ALL_CADENCE_PASSES", dict(registry.ALL_CADENCE_PASSES))


@rule(aten.sin)
def convert_sin_to_cos(edit, x):
    return edit.call(aten.cos, x)


class LowerkitPass(cadence.CadencePass):
    rules = (convert_sin_to_cos,)


class ExecuTorchPass(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        return super().call_operator(
            ops.edge.aten.cos.default if op is ops.edge.aten.sin.default else op, args, kwargs, meta
        )


@pytest.mark.parametrize("cls", [LowerkitPass, ExecuTorchPass])
def test_registered_pass_runs_from_its_level_unless_disabled(isolated_registry, cls):
    cadence.register_cadence_pass(cadence.CadencePassAttribute(opt_level=2))(cls)
    x, journal = torch.randn(3), Journal()
    edge = export_to_edge(torch.sin, x)
    assert cls in cadence.get_passes_in_default_order()
    assert count_kernels(cadence.apply_exir_ops_passes(1, edge)) == {"sin": 1}
    assert count_kernels(cadence.apply_exir_ops_passes(2, edge, journal=journal)) == {"cos": 1}
    assert cls.__name__ in [run.name for run in journal.passes]
    assert (
        count_kernels(cadence.apply_exir_ops_passes(2, edge, disable=[cls.__name__]))
        == count_kernels(edge)
        == {"sin": 1}
    )
    assert count_kernels(cadence.lower(create_module(torch.sin), x, check="off").edge) == {"cos": 1}
    assert count_kernels(cadence.lower(create_module(torch.sin), x, disable=[cls.__name__]).edge) == {"sin": 1}


def test_filter_follows_the_level_and_the_debug_flag(isolated_registry):
    cadence.register_cadence_pass(cadence.CadencePassAttribute(0, debug_pass=True))(LowerkitPass)
    passes = cadence.get_passes_in_default_order()
    lowest, highest = (list(filter(cadence.create_cadence_pass_filter(level), passes)) for level in (0, 4))
    assert (lowest[0], lowest[-1]) == (cadence.InitializePipeline, cadence.FinalizePipeline)
    assert highest[-1] is cadence.CompileTimeTypeDispatchPass
    assert LowerkitPass not in highest
    assert cadence.create_cadence_pass_filter(0, debug=True)(LowerkitPass)


@pytest.mark.parametrize(
    ("owner", "fn"),
    [
        (FoldBatchNorm, nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))),
        (LowerContractions, lambda x: torch.einsum("bij,bkj->bik", x, x)),
        (LowerDistances, lambda x: torch.cdist(x, x + 1)),
    ],
)
def test_disabling_a_pass_disables_its_rules_in_later_pipelines(owner, fn):
    def list_fired_rules(lowered):
        return [name for run in lowered.report.passes for name in run["fired"] if name in Pipeline([owner]).rule_owners]

    assert list_fired_rules(lower_quantized(fn, (1, 4, 8))[0])
    lowered, inputs, expected = lower_quantized(fn, (1, 4, 8), disable=[owner.__name__])
    assert not list_fired_rules(lowered)
    assert compute_sqnr(expected, lowered.run(*inputs)) > 25


def test_disabling_an_edge_pass_disables_its_rules_in_later_passes():
    edge = export_to_edge(lambda x: torch.cat([x.sin(), x.cos()])[2:], torch.randn(2, 3))
    assert "cat" not in count_kernels(cadence.apply_exir_ops_passes(1, edge))
    assert "cat" in count_kernels(cadence.apply_exir_ops_passes(1, edge, disable=["RemoveRedundantOperators"]))


def test_model_is_legalized_with_quantized_fusion_disabled():
    lowered, inputs, expected = lower_quantized(nn.Linear(8, 8), (4, 8), disable=["FuseQuantizedOps"])
    assert "quantized_linear" not in count_kernels(lowered.edge)
    assert compute_sqnr(expected, lowered.run(*inputs)) > 30


def test_module_with_fp32_precision_is_not_quantized():
    model, (x, *batches) = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), torch.randn(17, 4, 8)
    vendor, calibration = cadence.vendor.VENDOR, [(batch,) for batch in batches]
    job = vendor.create_job("generic", "8a8w")
    job = dataclasses.replace(
        job, context=dataclasses.replace(job.context, precision_overrides={"1": Precision("fp32")})
    )
    program = Pipeline(vendor.passes(job), job.context)(torch.export.export(model, (x,)))
    edge = vendor.compile({"forward": vendor.quantize(program, calibration, job)}, job).edge
    assert count_kernels(edge) == {
        "quantize_per_tensor": 1,
        "quantized_linear": 1,
        "dequantize_per_tensor": 1,
        "addmm": 1,
    }
    assert compute_sqnr(model(x).detach(), run_edge(edge, x)[0]) > 30


@pytest.mark.parametrize("opt_level", [0, 4])
def test_empty_output_runs_on_executorch_runtime(opt_level):
    model, x = create_module(lambda x: (x[:0].sin(), x + x[:0].sum(0))), torch.randn(2, 3)
    lowered = cadence.lower(model, x, opt_level=opt_level, check="off")
    torch.testing.assert_close(tuple(RuntimeSimulator(lowered.buffer)("forward", [x])), model(x))


def test_passes_run_in_the_stock_pass_manager():
    x = torch.randn(3)
    edge = export_to_edge(lambda x: x.clone().sin(), x)
    passes = [cls() for cls in filter(cadence.create_cadence_pass_filter(4), cadence.get_passes_in_default_order())]
    assert count_kernels(edge.transform(passes)) == {"sin": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": 5}, "Unknown opt level: 5"),
        ({"opt_level": "3"}, "Unknown opt level: '3'"),
        ({"target": "hifi5"}, "generic, hifi, fusion_g3, vision"),
        ({"disable": ["fold_relu"]}, "fold_relu_into_producer"),
        ({"enable": ["Im2Row"]}, "ReplaceConvolutionsByIm2Row"),
    ],
)
def test_unknown_setting_raises_input_error(options, message):
    x, settings = torch.randn(2), {"opt_level": 1} | options
    with pytest.raises(InputError, match=message):
        cadence.lower(create_module(torch.sin), x, **settings)
    with pytest.raises(InputError, match=message):
        cadence.apply_exir_ops_passes(edge_prog_manager=export_to_edge(torch.sin, x), **settings)


def test_insufficient_memory_raises_input_error():
    with pytest.raises(InputError, match=r"needs an arena of \d+ bytes, but memory_sizes"):
        cadence.lower(create_module(torch.sin), torch.randn(100), memory_sizes=[64])


def test_report_has_the_kernels_and_the_arena(tmp_path):
    lowered, _, _ = lower_quantized(nn.Linear(32, 16), (1, 32), target="hifi", opt_level=2)
    figures = json.loads(lowered.report.to_json())["figures"]
    assert figures["kernels"] == [
        "cadence::dequantize_per_tensor.out",
        "cadence::quantize_per_tensor.out",
        "cadence::quantized_fully_connected.per_tensor_out",
    ]
    assert (figures["bytes_written"], figures["arena_bytes"]) == (32 + 16 + 16 * 4, 32 * 4 + 32)
    assert lowered.save(tmp_path / "model.pte").read_bytes()[4:8] == b"ET12"


def test_planner_needs_no_kernel_for_a_split_of_the_outermost_axis():
    model, x = create_module(lambda x: torch.mul(*x.sin().chunk(2))), torch.randn(4, 6)
    lowered = cadence.lower(model, x)
    aliased = ["aten::mul.out", "aten::sin.out"]
    assert lowered.report.figures["kernels"] == aliased + ["aten::split_with_sizes_copy.out"] * (
        not compat.PLANNER_SUPPORTS_ALIASING
    )
    torch.testing.assert_close(RuntimeSimulator(lowered.buffer)("forward", [x])[0], model(x))


@pytest.mark.parametrize("sizes", [(600, 500), (4, 1)])
def test_transposed_weight_is_stored_contiguously(sizes):
    model, x = nn.Linear(*sizes).eval(), torch.randn(2, sizes[0])
    torch.testing.assert_close(RuntimeSimulator(cadence.lower(model, x).buffer)("forward", [x])[0], model(x))


def test_two_runs_give_the_same_bytes():
    case = dsp.SUITE["tcn"]()
    batches = [case.sample() for _ in range(2)]
    first, second = (cadence.lower(case.model.eval(), batches[0], calibration=batches).buffer for _ in range(2))
    assert first == second


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.ones(1, 4, 2))
        self.conv = nn.Conv1d(4, 16, 3)

    def forward(self, x):
        window = torch.cat([self.past, x], 2)
        self.past.copy_(window[..., -2:])
        return self.conv(window).relu()


@pytest.mark.parametrize(("precision", "min_sqnr"), [("8a8w", 30), ("fp32", 90)])
def test_mutable_buffer_carries_over(precision, min_sqnr):
    model, (frames, calibration) = Streaming().eval(), torch.randn(70, 1, 4, 2).split([6, 64])
    lowered = cadence.lower(model, frames[0], precision=precision, calibration=list(calibration))
    assert all(compute_sqnr(model(frame).detach(), lowered.run(frame)) > min_sqnr for frame in frames)


def test_branches_of_cond_are_legalized():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda y: F.pad(y, (-1, 1)), lambda y: y * 2, (x,))

    lowered = cadence.lower(create_module(fn), torch.ones(4))
    for x in torch.arange(4.0), -torch.arange(4.0):
        torch.testing.assert_close(lowered.run(x), fn(x))
        torch.testing.assert_close(RuntimeSimulator(lowered.buffer)("forward", [x])[0], fn(x))


def test_float_program_with_dynamic_shape_matches_eager_at_another_size():
    def fn(x):
        return (x.t().t() * 2).mean(1)

    edge = export_to_edge(fn, torch.randn(4, 3), dynamic_shapes=(({0: torch.export.Dim("n", max=9)},),))
    x = torch.randn(7, 3)
    torch.testing.assert_close(run_edge(cadence.apply_exir_ops_passes(4, edge, target="hifi"), x)[0], fn(x))


def test_edge_passes_legalize_3d_operators_and_adaptive_max_pool():
    def fn(x, w):
        return F.conv3d(x, w, padding=1), F.max_pool3d(x, 2), F.avg_pool3d(x, 2), F.adaptive_max_pool2d(x[0], 2)

    inputs = torch.randn(1, 2, 4, 4, 4), torch.randn(3, 2, 2, 3, 1)
    lowered = cadence.apply_exir_ops_passes(0, export_to_edge(fn, *inputs))
    torch.testing.assert_close(tuple(run_edge(lowered, *inputs)), fn(*inputs))


def test_prepare_and_pass_entry_points_work_with_stock_quantizer():
    case = dsp.SUITE["resnet8"]()
    model, inputs, batches = case.model.eval(), case.sample(), [case.sample() for _ in range(4)]
    prepared = cadence.prepare(torch.export.export(model, inputs), target="hifi", calibration=batches)
    observed = prepare_pt2e(prepared.module(check_guards=False), CadenceDefaultQuantizer())
    for batch in batches:
        observed(*batch)
    program = torch.export.export(convert_pt2e(observed), inputs)
    fused = cadence.apply_torch_ops_passes(program, target="hifi")
    edge = to_edge(fused, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    for result in cadence.apply_exir_ops_passes(4, edge, target="hifi"), cadence.lower(program, target="hifi").edge:
        assert sum(count_kernels(result).values()) == 17
        assert compute_sqnr(model(*inputs).detach(), run_edge(result, *inputs)[0]) > 30


def test_quantizer_keeps_a_deep_residual_stream_in_float():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True) for _ in range(3)))
    lowered, inputs, expected = lower_quantized(model, (1, 16, 32), target="hifi")
    [choice] = [row.reason for row in lowered.report.rules if row.rule == "choose_quantizer"]
    assert "was rejected" in choice
    assert "quantized_add" not in count_kernels(lowered.edge)
    assert compute_sqnr(expected, lowered.run(*inputs)) > 36


def test_manual_names_only_rules_that_exist():
    table = (
        (Path(__file__).parents[2] / "docs/cadence.md").read_text().partition("## Equivalents of the stock passes")[2]
    )
    rule_names = {
        name for row in table.splitlines() if "|" in row for name in re.findall(r"`(\w+_\w+)`", row.split("|")[2])
    }
    flow = Flow(cadence.vendor.VENDOR)
    assert len(rule_names) > 50
    assert rule_names - flow.list_disableable_names(flow.create_job("hifi", "fp32", False)) == {"to_executorch"}


def test_lowering_through_to_edge_does_not_modify_shared_config():
    cadence.lower(Streaming().eval(), torch.randn(1, 4, 2))
    assert not compat.EDGE_CONFIG.preserve_ops
