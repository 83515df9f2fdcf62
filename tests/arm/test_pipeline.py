"""The phases of Arm's pipeline, and its two routes to the Edge dialect."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit.arm.pipeline import PRE_COMPILATION_PASSES
from lowerkit.arm.toolchain.compiler import compile_by_renaming, compile_with_retracing
from lowerkit.arm.vendor import VENDOR
from lowerkit.common.program.flatten import flatten_signature
from lowerkit.common.rewrite import Journal, Pipeline
from tests.arm.assertions import TOSA_FP, U55, U85, build_case, prepare_case
from tests.cases import Case, case
from tests.programs import operators


def build_conv_batch_norm():
    return Case(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)), lambda: (torch.randn(1, 2, 5, 5),))


def get_applied_rules(builder, **options):
    journal = Journal()
    prepare_case(builder, journal=journal, **options)
    return set(journal.fired)


@pytest.mark.parametrize(
    ("pass_name", "builder"),
    [
        ("FoldBatchNorm", build_conv_batch_norm),
        ("LowerContractions", case(lambda a, b: torch.einsum("ij,kj->ik", a, b), (3, 4), (5, 4))),
        ("LowerDistances", case(torch.cdist, (3, 4), (5, 4))),
    ],
)
def test_disabling_a_pass_disables_its_rules_in_later_passes(pass_name, builder):
    owners = Pipeline(VENDOR.passes(VENDOR.create_job(U85, "8a8w"))).rule_owners
    assert pass_name in {owners.get(name) for name in get_applied_rules(builder)}
    assert pass_name not in {owners.get(name) for name in get_applied_rules(builder, disable=[pass_name])}


def test_disabling_an_optimization_keeps_the_workarounds_that_it_includes():
    program, _, _ = prepare_case(case(lambda x: -x.relu(), (3, 4)), disable=["FoldIntoLinears"])
    assert operators(program) == {"relu": 1, "mul": 1}


@pytest.mark.parametrize(("target", "violation_count"), [(U55, 1), (U85, 0)])
def test_legality_check_reports_unsupported_nodes(target, violation_count):
    journal = Journal()
    prepare_case(case(F.embedding, lambda: torch.randint(4, (3,)), weights=[(4, 2)]), target, journal=journal)
    assert sum("has_gather=False" in event.reason for event in journal.events) == violation_count


def apply_conv_and_attention(x, kernel, weight):
    features = F.max_pool2d(F.conv2d(x, kernel, padding=1).relu(), 2)
    tokens = F.layer_norm(features.flatten(2).mT, [8])
    return tokens + (tokens @ F.silu(F.linear(tokens, weight)).mT).softmax(-1) @ tokens


@pytest.mark.parametrize("target", [U55, U85, TOSA_FP])
def test_renaming_and_retracing_give_equal_outputs(target):
    model, batches, inputs = build_case(case(apply_conv_and_attention, (1, 2, 4, 4), weights=[(8, 2, 3, 3), (8, 8)]))
    job = VENDOR.create_job(target, None, calibrated=True)
    program = flatten_signature(torch.export.export(model, batches[0]))
    program = Pipeline(VENDOR.passes(job), job.context, calibration=batches)(program)
    if job.precision.is_quantized:
        program = VENDOR.quantize(program, batches, job)
    programs = {"forward": Pipeline(PRE_COMPILATION_PASSES, job.context)(program)}
    renamed, retraced = compile_by_renaming(programs, job), compile_with_retracing(programs, job)
    assert renamed is not None
    assert (len(renamed.tosa_graphs), renamed.figures) == (len(retraced.tosa_graphs), retraced.figures)
    actual, expected = (VENDOR.simulator(compiled, job, bytes)("forward", inputs) for compiled in (renamed, retraced))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
