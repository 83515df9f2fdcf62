"""`lower`: targets, state, methods, errors and the SDK."""

import copy
import itertools
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeProgramManager
from torch import nn

from lowerkit import qnn
from lowerkit.common.errors import InputError, ToolchainError
from lowerkit.common.program.flatten import flatten_signature
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.qnn import compat
from lowerkit.qnn.targets import TARGETS
from tests.cases import Case, Stateful, dsp, operators
from tests.qnn.assertions import (
    MIN_SQNR,
    assert_fully_delegated_and_close,
    assert_fully_delegated_and_close_in_stock_flow,
    generate_sample,
    run_on_emulator,
)

SUITES = {
    name: [builder for builder in getattr(operators, name).values() if not builder().cpu_allowed]
    for name in ("TRIANGLES", "MASKS", "CONTRACTIONS", "DISTANCES")
}


class DecodeStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(10, 8), nn.Linear(8, 24)
        self.register_buffer("keys", torch.zeros(1, 6, 8))
        self.register_buffer("values", torch.zeros(1, 6, 8))

    def forward(self, token, position):
        query, key, value = self.project(self.embed(token)).chunk(3, -1)
        self.keys.index_copy_(1, position, key)
        self.values[:, position] = value
        return F.scaled_dot_product_attention(query, self.keys, self.values, torch.arange(6) <= position[:, None])


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((4,), 5.0))

    def forward(self, x):
        return self.total.add_(x) * 2


def create_transformer_case():
    model = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    return Case(model, lambda: (torch.randn(1, 8, 16),))


def run_python(code, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in ("QNN_SDK_ROOT", "LD_LIBRARY_PATH")} | variables
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(("suite", "precision"), [*itertools.product(SUITES, ["fp16", "8a8w"]), ("MASKS", "16a8w")])
def test_operator_suite_is_fully_delegated_and_close(suite, precision):
    assert_fully_delegated_and_close(SUITES[suite], precision)


def test_operator_suite_is_fully_delegated_in_stock_flow():
    assert_fully_delegated_and_close_in_stock_flow([*SUITES["CONTRACTIONS"], *operators.FLOAT_ONLY.values()], "fp16")


@pytest.mark.parametrize(("target", "precision"), [("SM8450", "16a8w"), ("SM8350", "8a8w"), ("SM8850", "fp16")])
def test_transformer_runs_on_other_chipsets(target, precision):
    assert_fully_delegated_and_close([create_transformer_case], precision, target)


def test_chipset_without_fp16_rejects_fp16():
    with pytest.raises(InputError, match="precision for SM7675"):
        qnn.lower(nn.ReLU(), (torch.ones(2),), target="SM7675", precision="fp16")


def test_targets_match_backend_chipsets():
    qnn.use_sdk()
    from executorch.backends.qualcomm.utils.utils import get_soc_to_htp_arch_map

    expected_architectures = get_soc_to_htp_arch_map()
    assert {name: TARGETS[name].architecture for name in expected_architectures} == expected_architectures


@pytest.mark.parametrize("precision", MIN_SQNR)
def test_decode_step_preserves_cache_between_runs(precision):
    model, tokens = DecodeStep().eval(), torch.randint(10, (17, 6))
    sequences = [[(token.view(1, 1), torch.tensor([index])) for index, token in enumerate(row)] for row in tokens]
    steps, calibration = sequences[0], list(itertools.chain(*sequences[1:]))
    lowered = qnn.lower(model, calibration[0], precision=precision, calibration=calibration)
    assert len(lowered.report.delegates) == 1
    assert not model.keys.any()
    eager = copy.deepcopy(model)
    with torch.no_grad():
        assert min(compute_sqnr(eager(*step), lowered.run(*step)) for step in steps) > MIN_SQNR[precision]


def slide_window(x, position, window):
    window[:, :8] = window[:, 8:]
    window[:, 8:] = x
    return window.tanh()


def store_in_rank_five(x, position, cache):
    return cache.index_copy_(2, position, x.view(2, 2, 1, 2, 2)) * 2


@pytest.mark.parametrize(
    ("update", "initial_state"),
    [
        (slide_window, torch.zeros(2, 16)),
        (lambda x, position, mean: mean.mul_(0.5).add_(x) * 2, torch.zeros(2, 8)),
        (lambda x, position, count: count.add_(1) * x, torch.tensor(0)),
        (store_in_rank_five, torch.zeros(2, 2, 4, 2, 2)),
    ],
    ids=["sliding_window", "running_mean", "counter", "cache_of_rank_five"],
)
def test_quantized_state_persists_with_one_delegate(update, initial_state):
    def generate_steps(amplitude):
        return [(torch.empty(2, 8).uniform_(-amplitude, amplitude), torch.tensor([index])) for index in range(4)]

    model, calibration, steps = Stateful(update, initial_state).eval(), generate_steps(1.0), generate_steps(0.7)
    lowered, eager = qnn.lower(model, calibration[0], precision="8a8w", calibration=calibration), copy.deepcopy(model)
    assert (len(lowered.report.delegates), lowered.report.cpu_operators) == (1, [])
    assert min(compute_sqnr(eager(*step), lowered.run(*step)) for step in steps) > MIN_SQNR["8a8w"]


def test_state_persists_with_conv1d():
    model = Stateful(
        lambda x, total: F.conv1d(total.mul_(0.5).add_(x), torch.ones(1, 2, 3)), torch.ones(1, 2, 8)
    ).eval()
    x, eager = torch.randn(1, 2, 8), copy.deepcopy(model)
    lowered = qnn.lower(model, x)
    assert min(compute_sqnr(eager(x), lowered.run(x)) for _ in range(3)) > MIN_SQNR["fp16"]


@pytest.mark.parametrize("activation", [torch.tanh, torch.atan], ids=["without_retracing", "retraced"])
def test_write_only_buffer_stays_outside_delegate(activation):
    def store_input(x, buffer):
        buffer.copy_(x * 2)
        return activation(x)

    x = torch.randn(4)
    lowered = qnn.lower(Stateful(store_input, torch.zeros(4)).eval(), (x,), check="off")
    assert compute_sqnr(activation(x), lowered.run(x)) > MIN_SQNR["fp16"]


def test_rotary_embedding_of_runtime_positions_is_one_delegate():
    frequencies, weight = 1e4 ** -(torch.arange(8) / 8), torch.randn(8, 8)

    def apply_rotary(x, positions):
        angles = (frequencies[None, :, None] @ positions[:, None].float()).mT
        return (x @ weight * angles.cos() + x * angles.sin()) @ weight

    first_position = 3000 if compat.KEEPS_ROTARY_ON_CPU else 0
    inputs = torch.randn(1, 4, 8), torch.arange(4)[None] + first_position
    lowered = qnn.lower(apply_rotary, inputs, check="off")
    assert len(lowered.report.delegates) == 1
    assert compute_sqnr(apply_rotary(*inputs), lowered.run(*inputs)) > MIN_SQNR["fp16"]
    assert all("run-time position" in operator.reason for operator in lowered.report.cpu_operators)


def test_buffer_starts_from_stored_value():
    x = torch.ones(4)
    lowered = qnn.lower(Accumulator(), (x,))
    assert [lowered.run(x)[0].item() for _ in range(2)] == pytest.approx([12, 14])
    lowered.reset()
    assert lowered.run(x)[0].item() == pytest.approx(12)


@pytest.mark.parametrize("share_weights", [False, True])
def test_methods_share_weights_on_request(share_weights):
    model, x = nn.Linear(512, 512).eval(), torch.randn(4, 512)
    lowered = qnn.lower({"many": (model, (x,)), "one": (model, (x[:1],))}, share_weights=share_weights)
    assert (
        compute_sqnr(model(x), lowered.method("many")(x))
        > 50
        < compute_sqnr(model(x[:1]), lowered.method("one")(x[:1]))
    )
    assert len(lowered.buffer) // (2 * model.weight.numel()) == (1 if share_weights else 2)


def test_methods_with_different_partition_counts_compile():
    x = torch.randn(4, 8)

    def apply_erf(x):
        return (x * 2).erf().exp()

    lowered = qnn.lower({"delegated": (nn.Tanh(), (x,)), "split": (apply_erf, (x,))})
    assert sorted(delegate.method for delegate in lowered.report.delegates) == ["delegated", "split", "split"]
    assert compute_sqnr(apply_erf(x), lowered.method("split")(x)) > 50
    [cpu_operator] = lowered.report.cpu_operators
    assert cpu_operator.operator == "aten.erf.default"
    assert "no builder" in cpu_operator.reason


def test_rejection_reason_includes_validator_message():
    x, rows = torch.randn(4, 8, 2), torch.tensor([0, 1])
    [cpu_operator] = [
        op for op in qnn.lower(lambda x, i: x[i, i] * 2, (x, rows)).report.cpu_operators if "index" in op.operator
    ]
    assert cpu_operator.reason.startswith("the HTP rejects it: ")


def test_edge_program_is_usable_in_parent_process():
    model, x = nn.Linear(8, 4).eval(), torch.randn(2, 8)
    lowered = qnn.lower(model, (x,))
    assert isinstance(lowered.edge, EdgeProgramManager)
    assert lowered.report.figures["ddr_bytes"] > 0
    assert compute_sqnr(model(x), lowered.edge.exported_program().module()(x)) > 90
    assert len(lowered.edge.to_executorch().buffer) == len(lowered.buffer)


def test_prequantized_model_is_fully_delegated():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), torch.randn(4, 8)
    qnn.use_sdk()
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    observed = prepare_pt2e(torch.export.export(model, (x,)).module(check_guards=False), QnnQuantizer())
    observed(torch.randn(256, 8))
    lowered = qnn.lower(convert_pt2e(observed), (x,))
    assert lowered.report.cpu_operators == []
    assert compute_sqnr(model(x), lowered.run(x)) > 25


def test_emulator_crash_raises_toolchain_error():
    x = torch.ones(4)
    lowered = qnn.lower(torch.nn.Tanh(), (x,), check="off")
    lowered.run(x)
    os.kill(lowered._simulator._process.pid, signal.SIGSEGV)
    with pytest.raises(ToolchainError, match=r"HTP emulator crashed .*SIGSEGV"):
        lowered.run(x)
    lowered.reset()
    assert compute_sqnr(x.tanh(), lowered.run(x)) > 50


def test_compiler_failure_raises_toolchain_error():
    with pytest.raises(ToolchainError, match="HTP compiler failed for SM8650 in fp16"):
        qnn.lower(lambda x: x.select(2, -1) * 2, (torch.randn(2, 1, 2, 2, 1),), disable="merge_to_rank_four")


def test_only_lower_requires_sdk(tmp_path):
    code = """
import os, sys, torch
sys.modules["onnxruntime_qnn"] = None
from lowerkit import qnn
program = qnn.prepare(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
for _ in range(2):
    try:
        qnn.lower(program)
    except RuntimeError as error:
        print(error)
    os.environ.pop("QNN_SDK_ROOT", None)
assert "executorch.backends.qualcomm" not in sys.modules
"""
    invalid_sdk_error, missing_wheel_error = run_python(code, QNN_SDK_ROOT=str(tmp_path)).splitlines()
    assert f"The QNN SDK at {tmp_path} cannot be loaded" in invalid_sdk_error
    assert "not installed. Run `pip install 'onnxruntime-qnn" in missing_wheel_error


def test_qnn_sdk_root_takes_priority(tmp_path):
    (tmp_path / "lib").symlink_to(qnn.use_sdk() / "lib")
    code = "import torch; from lowerkit import qnn; qnn.lower(torch.nn.Tanh(), (torch.ones(2),), min_sqnr=50)"
    assert run_python(f"{code}; print(qnn.use_sdk())", QNN_SDK_ROOT=str(tmp_path)).strip() == str(tmp_path)


@pytest.mark.parametrize(
    ("builder", "precision"),
    [(dsp.SUITE["tcn"], "8a8w"), (dsp.SUITE["transformer"], "fp16"), (create_transformer_case, "16a8w")],
    ids=["tcn", "dsp_transformer", "encoder_layer"],
)
def test_lower_by_renaming_matches_to_edge_transform_and_lower(builder, precision, monkeypatch):
    model, calibration, inputs = generate_sample(builder)
    job = qnn.VENDOR.create_job("SM8650", precision)
    qnn.VENDOR.check_toolchain(job)
    program = torch.export.export(model, calibration[0])
    program = flatten_signature(qnn.prepare(program, precision=precision, calibration=calibration))
    if job.context.quantized:
        program = qnn.VENDOR.quantize(program, calibration, job)
    stock = qnn.VENDOR.stock(program, None, job)
    # Without this function, `compile` fails instead of falling back to `to_edge_transform_and_lower_to_qnn`.
    monkeypatch.delattr("lowerkit.qnn.toolchain.edge_lowering._lower_with_retracing")
    renamed = qnn.VENDOR.compile({"forward": program}, job)
    assert renamed.figures["ddr_bytes"] == stock.figures["ddr_bytes"]
    actual, expected = (run_on_emulator(compiled, job, inputs) for compiled in (renamed, stock))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
