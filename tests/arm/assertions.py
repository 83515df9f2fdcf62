"""Lowering a case, with `lower` or with `prepare` and the stock flow, and comparing the result with eager."""

import math

import torch

from lowerkit import arm
from lowerkit.arm.vendor import VENDOR
from lowerkit.common.program.flatten import flatten_signature

U55, U85, TOSA_FP = "ethos-u55-128", "ethos-u85-256", "TOSA-1.0+FP"
CALIBRATION_BATCH_COUNT = 32


def build_case(builder):
    """Return the model, its calibration batches, and test inputs that are not among them."""
    torch.manual_seed(0)
    case = builder()
    inputs, *batches = (case.sample() for _ in range(1 + CALIBRATION_BATCH_COUNT))
    return case.model.eval(), batches, inputs


def prepare_case(builder, target=U85, **options):
    """Return the program prepared for 8a8w, the model, and the test inputs."""
    model, batches, inputs = build_case(builder)
    program = torch.export.export(model, batches[0])
    return arm.prepare(program, target=target, precision="8a8w", calibration=batches, **options), model, inputs


def lower_case(builder, target=U85, precision=None, **options):
    """Return the `Lowered`, the model, and the test inputs. The default precision is the target's lowest."""
    model, batches, inputs = build_case(builder)
    # `auto` could hide a fault behind 16 bits.
    precision = precision or arm.VENDOR.create_job(target, None, calibrated=True).precision
    lowered = arm.lower(
        model, batches[0], target=target, precision=precision, calibration=batches, check="off", **options
    )
    return lowered, model, inputs


def compile_with_stock_flow(builder, target=U85, *, prepare=True):
    """Run the stock quantizer and lowering. Return the compile result, and a function that simulates it."""
    model, batches, _ = build_case(builder)
    program = prepare_case(builder, target)[0] if prepare else torch.export.export(model, batches[0])
    job = VENDOR.create_job(target, "8a8w")
    compiled = VENDOR.stock(flatten_signature(program), batches, job)
    simulator = VENDOR.simulator(compiled, job, bytes)
    return compiled, lambda *inputs: simulator("forward", inputs)[0]


def compute_sqnr(expected, actual):
    """Return the SQNR in dB, after asserting that shapes and dtypes are equal."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    noise = (actual.double() - expected.double()).square().sum().item()
    return 10 * math.log10(expected.double().square().sum().item() / noise) if noise else math.inf


def assert_fully_delegated_and_close(builder, target=U85, precision=None, min_sqnr=25):
    """Assert one delegate, no CPU operator, and `min_sqnr` against eager on the reference model."""
    lowered, model, inputs = lower_case(builder, target, precision)
    assert (len(lowered.report.delegates), lowered.report.cpu_operators) == (1, [])
    with torch.no_grad():
        assert compute_sqnr(model(*inputs), lowered.run(*inputs)) >= min_sqnr
    return lowered


def assert_matches_eager(builder, target=U85, **tolerances):
    """Assert `torch.testing.assert_close` between eager and the reference model."""
    lowered, model, inputs = lower_case(builder, target)
    torch.testing.assert_close(lowered.run(*inputs), model(*inputs), **tolerances)
