import pytest
import torch

from lowerkit import cadence
from lowerkit.common.lowering.runtime import RuntimeSimulator
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cadence.programs import OPT_LEVELS, TARGETS, count_kernels
from tests.cadence.random_graphs import RandomGraph


def generate_program(seed, batch_count):
    model = RandomGraph(seed).eval()
    batches = [(torch.randn(model.shape),) for _ in range(batch_count)]
    with torch.no_grad():
        return model, torch.export.export(model, batches[0]), batches


@torch.no_grad()
def stack_outputs(run, batches):
    return [torch.stack(outputs) for outputs in zip(*(run(*batch) for batch in batches))]


@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["8a8w"] * 24 + ["fp32a8w"] * 4)))
def test_higher_opt_level_preserves_int8_outputs_and_adds_no_calls(seed, precision):
    (model, program, batches), target = generate_program(seed, 36), TARGETS[seed % 4]
    test_inputs, calibration = batches[:4], batches[4:]
    results = [
        cadence.lower(
            program, target=target, precision=precision, calibration=calibration, opt_level=level, check="off"
        )
        for level in OPT_LEVELS
    ]
    call_counts = [lowered.report.figures["calls"] for lowered in results]
    assert call_counts == sorted(call_counts, reverse=True)
    unoptimized, *optimized = (stack_outputs(lowered.run, test_inputs) for lowered in results)
    assert min(map(compute_sqnr, stack_outputs(model, test_inputs), unoptimized)) > 20
    assert all(min(map(compute_sqnr, unoptimized, outputs)) >= 50 for outputs in optimized)
    edge = results[-1].edge
    assert count_kernels(cadence.apply_exir_ops_passes(4, edge, target=target)) == count_kernels(edge)


@pytest.mark.parametrize("seed", range(100, 120))
def test_float_pte_equals_eager_on_executorch_runtime(seed):
    model, program, [inputs] = generate_program(seed, 1)
    lowered = cadence.lower(program, target=TARGETS[seed % 4], opt_level=seed % 5, check="off")
    actual = RuntimeSimulator(lowered.buffer)("forward", inputs)
    torch.testing.assert_close(actual, list(model(*inputs)), atol=1e-4, rtol=1e-4)
