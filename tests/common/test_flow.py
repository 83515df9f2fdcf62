import json
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lowerkit.common import (
    AccuracyError,
    Flow,
    GraphModulePass,
    InputError,
    Simplify,
    ToolchainError,
    aten,
    quantize_module,
    rule,
)
from lowerkit.common.diagnostics.bisection import find_first_failing_rule
from lowerkit.common.diagnostics.comparison import compare_with_stock
from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.program.signature import Signature
from lowerkit.common.quantization.calibration import Calibration
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cases import Fn
from tests.programs import export

DATA = torch.arange(96.0).reshape(6, 2, 8).cos()
BATCHES = [(x,) for x in DATA]


def create_mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(10, 8), nn.Linear(8, 8)
        self.register_buffer("cache", torch.ones(4, 8))

    def forward(self, token, *, position, scale=1.0):
        self.cache.index_copy_(0, position, self.project(self.embed(token)))
        return {"state": self.cache.sum(0) * scale, "unused": None, "index": (self.cache.sum(1).argmax(),)}

    def encode(self, token):
        return self.project(self.embed(token))


def test_quantized_model_runs_saves_and_reports(xnnpack, tmp_path):
    model = create_mlp()
    lowered = xnnpack.lower(model, BATCHES[0], target="CPU", calibration=iter(BATCHES))
    edge = str(lowered.edge.exported_program().graph)
    assert 30 < compute_sqnr(model(DATA[1]), lowered.run(DATA[1].double().numpy())) < 60
    assert lowered.save(tmp_path / "m.pte").read_bytes()[4:8] == b"ET12"
    assert str(lowered.edge.exported_program().graph) == edge
    report = json.loads(lowered.report.to_json())
    assert (report["precision"], report["cpu_operators"]) == ("8a8w", [])
    assert [(delegate["bytes_in"], delegate["bytes_out"]) for delegate in report["delegates"]] == [(64, 32)]
    assert report["accuracy"]["measured_on"] == "on the simulator"
    assert {"export", "prepare", "quantize", "compile", "check"} <= report["seconds"].keys()


@pytest.mark.parametrize(("precision", "min_sqnr"), [("fp32", 90), ("8a8w", 30)])
def test_keyword_inputs_dict_outputs_and_cache_match_eager_over_several_steps(xnnpack, precision, min_sqnr):
    model = Decoder().eval()
    steps = [{"token": torch.tensor([i + 3]), "position": torch.tensor([i])} for i in range(4)]
    lowered = xnnpack.lower(model, {**steps[0], "scale": 2.0}, precision=precision, calibration=steps)
    assert (model.cache == 1).all()
    for step in steps:
        actual, expected = lowered.run(step["token"], position=step["position"]), model(**step, scale=2.0)
        assert (actual["unused"], actual["index"]) == (None, expected["index"])
        assert compute_sqnr(expected["state"], actual["state"]) > min_sqnr
    with pytest.raises(InputError, match=r"fixed input 'scale' at 2\.0"):
        lowered.run(**steps[0], scale=3.0)
    assert any("index_copy_" in fallback.source and fallback.advice for fallback in lowered.report.cpu_operators)


def test_running_prepared_program_does_not_modify_model_buffers(xnnpack):
    model, token, position = Decoder().eval(), torch.tensor([1]), torch.tensor([0])
    xnnpack.prepare(torch.export.export(model, (token,), {"position": position})).module()(token, position=position)
    assert (model.cache == 1).all()


def test_several_methods_share_one_file_but_no_state(xnnpack):
    model, token = Decoder().eval(), torch.tensor([1])
    step = torch.export.export(model, (token,), {"position": torch.tensor([0])})
    lowered = xnnpack.lower({"step": step, "encode": (model.encode, (token,))})
    torch.testing.assert_close(lowered.method("encode")(token), model.encode(token))
    assert lowered.edge.methods == {"step", "encode"}
    with pytest.raises(InputError, match="several methods"):
        lowered.run(token)
    with pytest.raises(InputError, match="each method has its own copy"):
        xnnpack.lower({"first": step, "second": step})


def test_same_example_tensor_for_two_inputs_exports_two_inputs(xnnpack):
    assert torch.equal(xnnpack.lower(Fn(torch.sub), (DATA[0],) * 2).run(DATA[1], DATA[2]), DATA[1] - DATA[2])


def test_quantized_module_needs_no_calibration(xnnpack):
    module = quantize_module(export(create_mlp(), DATA[0]), xnnpack.VENDOR.quantizer(None), BATCHES)
    lowered = xnnpack.lower(module, BATCHES[0])
    assert (lowered.report.precision, lowered.report.fallbacks) == ("8a8w", 0)
    assert compute_sqnr(module(DATA[1]), lowered.run(DATA[1])) > 35


class LargeOffset(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second((self.first(x) + 1000).add(-1000))


def test_low_sqnr_raises_with_advice_and_auto_falls_back_to_float(xnnpack):
    model = LargeOffset().eval()
    with pytest.raises(AccuracyError, match=r"(?s)first drops at .*add\(-1000\).*Use precision auto, or fp32") as error:
        xnnpack.lower(model, BATCHES[0], precision="8a8w", calibration=BATCHES)
    assert "in 8a8w, below the accuracy floor of 15 dB" in str(error.value.lowered.report)
    assert xnnpack.lower(model, BATCHES[0], calibration=BATCHES).report.precision == "fp32"
    with pytest.raises(AccuracyError, match="below min_sqnr=90 dB"):
        xnnpack.lower(create_mlp(), BATCHES[0], calibration=BATCHES, min_sqnr=90, check="eager")


def export_with_dynamic_shape():
    return export(create_mlp(), DATA[0], dynamic_shapes=({0: torch.export.Dim("rows")},))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (create_mlp, {"precision": "8a8w"}, "needs calibration"),
        (create_mlp, {"target": "gpu"}, "Unknown xnnpack target: 'gpu'. Choose from: cpu"),
        (create_mlp, {"precision": "int4"}, "Choose from: 8a8w, fp32"),
        (create_mlp, {"disable": ["fuse_consecutive_permute"]}, "nearest are: fuse_consecutive_permutes"),
        (create_mlp, {"unknown_option": 1}, "Unknown option"),
        (create_mlp, {"calibration": []}, "no samples"),
        (create_mlp, {"calibration": [*BATCHES, (torch.ones(2, 9),)]}, r"batch 6.*shape \[2, 9\].*expected \[2, 8\]"),
        (create_mlp, {"calibration": [(DATA[0] * torch.nan,)]}, "contains NaN"),
        (create_mlp, {"calibration": [(DATA[0], DATA[0])]}, "2 inputs were given"),
        (create_mlp, {"calibration": [(DATA[0].byte(),)]}, "preprocess"),
        (lambda: nn.Dropout(), {}, r"training mode.*model\.eval"),
        (lambda: nn.BatchNorm1d(8), {}, "training mode"),
        (lambda: create_mlp().state_dict(), {}, "state dict"),
        (lambda: nn.Linear(3, 3), {}, "cannot capture"),
        (lambda: Fn(lambda x: x[x > 0]), {}, "depends on the data"),
        (lambda: export(create_mlp().bfloat16(), DATA[0].bfloat16()), {}, r"bfloat16.*model\.float"),
        (export_with_dynamic_shape, {}, "dynamic shape"),
    ],
)
def test_invalid_input_raises_error_with_cause(xnnpack, model, settings, message):
    with pytest.raises(InputError, match=message):
        xnnpack.lower(model(), BATCHES[0], **settings)


@pytest.mark.parametrize(
    "source",
    [
        lambda: (x for x in DATA),
        lambda: DATA,
        lambda: DATA.flatten(0, 1).numpy().astype(">f8"),
        lambda: [{"input": x, "label": 1} for x in DATA],
        lambda: DataLoader(TensorDataset(DATA.flatten(0, 1), torch.zeros(12)), batch_size=4),
    ],
)
def test_calibration_formats_yield_same_batches_on_each_iteration(source):
    calibration = Calibration(source(), Signature(export(create_mlp(), DATA[0])))
    for _ in range(2):
        assert torch.equal(torch.stack([x for (x,) in calibration]), DATA)


def test_token_ids_may_be_int32_but_not_fractions():
    signature = Signature(export(nn.Embedding(9, 2), torch.tensor([1, 2])))
    assert next(iter(Calibration([np.array([3, 4], np.int32)], signature)))[0].dtype is torch.int64
    with pytest.raises(InputError, match="cannot represent"):
        Calibration([np.array([0.5, 4])], signature)


def test_subprocess_crash_raises_error_with_step_name():
    assert isolated("Adding", lambda: 1 + 1) == 2
    with pytest.raises(ToolchainError, match=r"Compiling crashed \(SIGKILL\)"):
        isolated("Compiling", lambda: os.kill(os.getpid(), signal.SIGKILL))


def test_comparison_reports_crash_of_stock_flow(xnnpack):
    class CrashingVendor(xnnpack.Xnnpack):
        def stock(self, program, calibration, job):
            os._exit(7)

    comparison = compare_with_stock(Flow(CrashingVendor()), export(create_mlp(), DATA[0]))
    assert "stock crashed (exit status 7)" in str(comparison)
    assert comparison.lowerkit.report.accuracy.sqnr > 90


def test_bisect_names_the_rule_that_changed_the_result(xnnpack):
    @rule(aten.relu)
    def replace_relu_with_abs(edit, x):
        return edit.call(aten.abs, x)

    class FaultyVendor(xnnpack.Xnnpack):
        def passes(self, job):
            return [Simplify, type("ReplaceRelu", (GraphModulePass,), {"rules": [replace_relu_with_abs]}), Simplify]

    program = export(lambda x: x.T.T.flatten().relu().exp(), DATA[0])
    assert find_first_failing_rule(Flow(FaultyVendor()), program).rule == "replace_relu_with_abs"
    assert find_first_failing_rule(Flow(xnnpack.VENDOR), program).rule is None
