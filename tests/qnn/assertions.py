"""Running cases on the HTP emulator, through `lower` or through `prepare` and the stock flow."""

import itertools
import math
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.quantization.pt2e import MinMaxObserver

from lowerkit import qnn
from lowerkit.common.compat import pytree
from lowerkit.common.program.flatten import flatten_signature
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.quantization.pt2e import quantize_pt2e
from lowerkit.common.reporting.delegation import list_cpu_operators, list_delegates

MIN_SQNR = {"fp16": 50, "16a8w": 35, "8a8w": 25}
_CALIBRATION_BATCH_COUNT = 6
_MAX_CANDIDATE_COUNT = 64


class Sample(NamedTuple):
    model: torch.nn.Module
    calibration: list[tuple[torch.Tensor, ...]]
    inputs: tuple[torch.Tensor, ...]
    """A batch that is not in `calibration`."""


def generate_sample(*builders):
    """Combine the cases into one model, since each compilation has a fixed cost.

    The observers clip what exceeds the calibrated ranges, which is not what these tests measure. So `inputs` is the
    new batch whose activations exceed those ranges least.
    """
    samples = [_generate_case_sample(builder()) for builder in builders]
    if len(samples) == 1:
        return samples[0]
    model = _ParallelModels([sample.model for sample in samples], [len(sample.inputs) for sample in samples])
    calibration = [tuple(itertools.chain(*batches)) for batches in zip(*(sample.calibration for sample in samples))]
    return Sample(model.eval(), calibration, tuple(x for sample in samples for x in sample.inputs))


def lower_sample(sample, precision, **options):
    model, calibration, _ = sample
    return qnn.lower(model, calibration[0], precision=precision, calibration=calibration, check="off", **options)


def assert_fully_delegated_and_close(builders, precision, target="SM8650"):
    """Assert that `lower` gives one delegate and no CPU operator, and that the emulator agrees with eager."""
    sample = generate_sample(*builders)
    lowered = lower_sample(sample, precision, target=target)
    assert (len(lowered.report.delegates), lowered.report.cpu_operators) == (1, []), lowered.report.cpu_operators
    mismatches = find_mismatches(lowered.run(*sample.inputs), sample, precision)
    assert not mismatches, mismatches


def assert_fully_delegated_and_close_in_stock_flow(builders, precision):
    """Assert the same for `prepare`, followed by Qualcomm's quantizer and `to_edge_transform_and_lower_to_qnn`.

    The quantizer has its default settings, except for `MinMaxObserver`: the default observer stays near the range of
    the first calibration batch, and would clip any other input.
    """
    sample = generate_sample(*builders)
    program = torch.export.export(sample.model, sample.calibration[0])
    prepared = qnn.prepare(program, precision=precision, calibration=sample.calibration)
    job = qnn.VENDOR.create_job("SM8650", precision)
    qnn.VENDOR.check_toolchain(job)
    prepared = flatten_signature(prepared)
    if job.context.quantized:
        from lowerkit.qnn.toolchain import backend

        quantizer = backend.quantizer.QnnQuantizer(soc_model=backend.get_chipset("SM8650"))
        quant_dtype = backend.quantizer.QuantDtype[f"use_{precision}"]
        quantizer.set_default_quant_config(quant_dtype, is_conv_per_channel=True, act_observer=MinMaxObserver)
        prepared = quantize_pt2e(prepared, quantizer, sample.calibration)
    compiled = qnn.VENDOR.stock(prepared, None, job)
    assert_fully_delegated(compiled)
    mismatches = find_mismatches(run_on_emulator(compiled, job, sample.inputs), sample, precision)
    assert not mismatches, mismatches


def assert_fully_delegated(compiled):
    assert list_cpu_operators(compiled.edge, compiled.reasons, {}) == []
    assert len(list_delegates(compiled.edge)) == 1


def run_on_emulator(compiled, job, inputs):
    return qnn.VENDOR.simulator(compiled, job, lambda: qnn.VENDOR.serialize(compiled, job))("forward", inputs)


def find_mismatches(actual_outputs, sample, precision):
    """Return the SQNR, by output index, of each output below the threshold. Integer outputs must be exact."""
    pairs = zip(pytree.tree_leaves(sample.model(*sample.inputs)), pytree.tree_leaves(actual_outputs), strict=True)
    mismatches = {}
    for index, (expected, actual) in enumerate(pairs):
        sqnr = compute_sqnr(expected, actual)  # -inf for another shape or dtype
        if not sqnr >= (MIN_SQNR[precision] if expected.is_floating_point() else math.inf):
            mismatches[index] = sqnr
    return mismatches


def _generate_case_sample(case):
    model = case.model.eval()
    batches = [case.sample() for _ in range(_CALIBRATION_BATCH_COUNT)]
    limits = torch.stack([_measure_bounds(model, batch) for batch in batches]).amax(0)
    candidates = []
    while len(candidates) < _MAX_CANDIDATE_COUNT and (not candidates or candidates[-1][0] > 0):
        inputs = case.sample()
        excess = (_measure_bounds(model, inputs) - limits).relu() / (limits.sum(1, keepdim=True) + 1e-9)
        candidates.append((float(excess.sum()), inputs))
    return Sample(model, batches, min(candidates, key=lambda candidate: candidate[0])[1])


def _measure_bounds(model, inputs):
    """Return `(-min, max)` of each input and activation, extended to contain zero as a quantized range is."""
    # oneDNN would run an LSTM as one operator, without its intermediate activations.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False), _ActivationRecorder() as recorder:
        model(*inputs)
    tensors = [x.double().nan_to_num(0, 0, 0) for x in (*inputs, *recorder.activations) if x.numel()]
    return torch.tensor([(-x.min(), x.max()) for x in tensors]).relu()


class _ActivationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.activations = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **kwargs or {})
        self.activations += [x.clone() for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor)]
        return outputs


class _ParallelModels(torch.nn.Module):
    def __init__(self, models, input_counts):
        super().__init__()
        self.models, self.input_counts = torch.nn.ModuleList(models), input_counts

    def forward(self, *inputs):
        starts = [sum(self.input_counts[:index]) for index in range(len(self.models))]
        return [
            model(*inputs[start : start + count]) for model, start, count in zip(self.models, starts, self.input_counts)
        ]
