"""The properties that a generated program must have after `prepare`, after Cadence's passes, and on a simulator."""

import collections
import contextlib
import enum
import functools
import importlib
import io
import re
import warnings

import torch
from executorch.exir import EdgeCompileConfig, to_edge

from lowerkit.common import Journal
from lowerkit.common.errors import InputError
from lowerkit.common.program.runner import ProgramRunner
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite import Precision
from lowerkit.common.rewrite.constant_stores import ProgramStore
from tests.fuzz.calibration import create_calibration
from tests.fuzz.execution import (
    clamp_to_envelope,
    clone_tensors,
    create_snapshot,
    execute_in_half_with_random_rounding,
    execute_with_mask_leakage,
    execute_with_random_rounding,
    find_mismatch,
    record_calls,
    run_program,
)

MIN_SIMULATOR_SQNR = {8: 20, 16: 30}
"""By activation bits, the dB that a simulator's output must reach against the compiler's input graph in PyTorch."""
ENVELOPE_RUN_COUNT = 32
UNSPECIFIED_FOR_NONFINITE = r"bilinear|multi_dot|einsum\('[^',]*,[^',]*,|scaled_dot|dist\(.*inf"
"""Operators whose result for infinity or NaN depends on the contraction order, or on torch's fused kernel."""
REQUIRES_PREPARE = r"aten\.(_trilinear|dist)\."
"""Operators that only `prepare` lowers, and that Cadence's Edge pipeline rejects by name."""


class DiscardReason(enum.Enum):
    """Why a check reached no strict verdict, and the largest fraction of programs for which that may happen."""

    NO_REFERENCE = "torch has no stable result or correct export", 0.2
    NO_CALIBRATION = "no calibration data covers the test input", 0.1
    DOCUMENTED_LIMIT = "the program is outside the documented limits", 0.1
    MASK_LEAKAGE = "the mismatch is within the HTP's mask leakage in 8a8w", 0.05
    ROUNDING = "the mismatch is within the rounding envelope", 0.15

    def __init__(self, description, max_fraction):
        self.description, self.max_fraction = description, max_fraction


class Discard(Exception):
    """Ends a check without a failure. The runner counts it against the limit of its `reason`."""

    def __init__(self, reason):
        super().__init__(reason.description)
        self.reason = reason


class DifferentialTest:
    """A generated program, its export and its eager outputs. Each `check_` method asserts one property."""

    def __init__(self, generated):
        torch.manual_seed(0)
        self.generated, self.inputs = generated, tuple(generated.inputs.values())
        self.fired = collections.Counter()
        try:
            self.expected = record_calls(generated.create_module(), self.inputs)
            self.program = self._export_program()
            has_reference = self._is_stable() and self._is_exported_correctly()
        except Exception as error:  # Only torch has run so far.
            raise Discard(DiscardReason.NO_REFERENCE) from error
        if not has_reference or (not generated.is_finite and re.search(UNSPECIFIED_FOR_NONFINITE, generated.source)):
            raise Discard(DiscardReason.NO_REFERENCE)
        self._original_snapshot = create_snapshot(self.program)

    @functools.cached_property
    def calibration(self):
        if not all(x.isfinite().all() and x.numel() for x in self.expected):
            raise Discard(DiscardReason.DOCUMENTED_LIMIT)
        if (batches := create_calibration(self.program, self.inputs)) is None:
            raise Discard(DiscardReason.NO_CALIBRATION)
        return batches

    def check_prepare(self, vendor, target, precision, check_idempotence=False):
        """Assert that the prepared graph computes eager's outputs, and that the caller's program is not modified."""
        is_quantized = Precision(precision).is_quantized
        if precision == "fp16" and self.generated.underflows_fp16 and "cosine_similarity" in self.generated.source:
            raise Discard(DiscardReason.DOCUMENTED_LIMIT)  # The reciprocal of the norm overflows fp16.
        settings = {"target": target, "precision": precision, "calibration": self.calibration if is_quantized else None}
        prepared = vendor.prepare(self.program, journal=(journal := Journal()), **settings)
        self.fired.update(journal.fired)
        context = f"after {dict(journal.fired)}"
        assert create_snapshot(self.program) == self._original_snapshot, f"the caller's program changed {context}"
        if check_idempotence:
            snapshot = create_snapshot(prepared)
            assert create_snapshot(vendor.prepare(self.program, **settings)) == snapshot, f"two runs differ {context}"
            prepared_twice = vendor.prepare(prepared, journal=(second_journal := Journal()), **settings)
            assert create_snapshot(prepared_twice) == snapshot, f"a second run fires {dict(second_journal.fired)}"
        # Torch does not guard the sizes of an empty tensor.
        if self.generated.is_dynamic and all(x.numel() for x in self.inputs):
            self._check_larger_shapes(prepared, context)

        actual, tolerance = run_program(prepared, self.inputs), 2e-2 if is_quantized else 2e-3
        mismatch = find_mismatch(actual, self.expected, tolerance)
        can_leak = (vendor.VENDOR.name, precision) == ("qnn", "8a8w") and journal.fired["lower_masked_softmax"]
        if mismatch and can_leak:
            runs = [
                run_program(self.program, self.inputs, execute_with_mask_leakage) for _ in range(ENVELOPE_RUN_COUNT)
            ]
            if not find_mismatch(actual, clamp_to_envelope(actual, [self.expected, *runs]), tolerance):
                raise Discard(DiscardReason.MASK_LEAKAGE)
        assert not mismatch, f"{mismatch} {context}"

    def check_lower(self, vendor, target, precision, **options):
        """Lower the program, and check it with `compare_simulator`."""
        self.compare_simulator(self.lower_program(vendor, target, precision, **options))

    def compare_simulator(self, lowered):
        """Assert that the simulator computes eager's outputs in fp32, and else those of the compiler's input graph."""
        actual, precision = lowered.run(*self.inputs), lowered.report.precision
        expected = self.expected[: len(self.generated.outputs)]
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
        if precision == "fp32":
            assert not (mismatch := find_mismatch(actual, expected)), mismatch
            return
        method = lowered._methods["forward"]
        reference = method.create_reference_runner(precision)(self.inputs)
        sqnrs = list(map(compute_sqnr, reference, actual, strict=True))
        min_sqnr = MIN_SIMULATOR_SQNR[Precision(precision).activation_bits]
        if min(sqnrs) >= min_sqnr:
            return
        execute = execute_in_half_with_random_rounding if precision == "fp16" else execute_with_random_rounding
        runs = [ProgramRunner(method.quantized, execute)(self.inputs) for _ in range(ENVELOPE_RUN_COUNT)]
        envelope_sqnrs = list(map(compute_sqnr, clamp_to_envelope(actual, [reference, *runs]), actual))
        assert min(map(max, sqnrs, envelope_sqnrs)) >= min_sqnr, (
            f"the simulator reaches {sqnrs} dB against the {precision} graph in PyTorch, "
            f"and {envelope_sqnrs} dB against its rounding envelope"
        )
        raise Discard(DiscardReason.ROUNDING)

    def check_mask_isolation(self, vendor, target, precision):
        """Lower the program, and check it with `perturb_masked_tokens`."""
        self.perturb_masked_tokens(self.lower_program(vendor, target, precision))

    def perturb_masked_tokens(self, lowered, gain=1):
        """Assert that multiplying a token's key and value by `-gain` changes no simulator row that masks the token.

        The program is from `generate_masked_attention_program`. Eager determines which rows mask a token.
        """
        module = self.generated.create_module()
        (baseline,), compared_row_count = lowered.run(*self.inputs), 0
        for token in range(baseline.shape[-2]):
            perturbed = clone_tensors(self.inputs)
            for key_or_value in perturbed[1:3]:
                key_or_value[..., token, :] *= -gain
            masking_rows = (module(*perturbed)[0] == self.expected[0]).all(-1)
            changed_rows = (lowered.run(*perturbed)[0] != baseline).any(-1) & masking_rows
            assert not changed_rows.any(), f"masked token {token} changes {int(changed_rows.sum())} output rows"
            compared_row_count += int(masking_rows.sum())
        if not compared_row_count:
            raise Discard(DiscardReason.NO_REFERENCE)

    def check_edge(self, cadence, target, precision, **options):
        """Assert that Cadence's Edge pipeline preserves the outputs of the reference kernels."""
        edge, journal = self._edge, Journal()
        try:
            lowered = cadence.apply_exir_ops_passes(edge_prog_manager=edge, target=target, journal=journal, **options)
        except InputError as error:
            if re.search(REQUIRES_PREPARE, str(error)):
                raise Discard(DiscardReason.DOCUMENTED_LIMIT) from error
            raise
        self.fired.update(journal.fired)
        simulator = importlib.import_module("lowerkit.cadence.toolchain.simulator").ReferenceSimulator
        expected, actual = (simulator(manager)("forward", clone_tensors(self.inputs)) for manager in (edge, lowered))
        # A moved or fused kernel may round differently by one LSB, which later nodes amplify.
        mismatch = find_mismatch(actual, expected, 2e-3 if precision == "fp32" else 0.1)
        assert not mismatch, f"{mismatch} after {dict(journal.fired)}"

    def lower_program(self, vendor, target, precision, **options):
        calibration = None if precision == "fp32" else self.calibration
        with warnings.catch_warnings(action="ignore"):
            lowered = vendor.lower(
                self.program, target=target, precision=precision, calibration=calibration, check="off", **options
            )
        for result in lowered.report.rules:
            self.fired[result.rule] += result.count * (result.outcome == "fired")
        return lowered

    @functools.cached_property
    def _edge(self):
        try:
            return to_edge(self.program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
        except Exception as error:
            raise Discard(DiscardReason.NO_REFERENCE) from error

    def _export_program(self):
        shapes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in self.inputs]
        with contextlib.redirect_stderr(io.StringIO()):
            return torch.export.export(
                self.generated.create_module(for_export=True),
                clone_tensors(self.inputs),
                dynamic_shapes=shapes if self.generated.is_dynamic else None,
            )

    def _is_stable(self):
        """Return whether a relative input error of 1e-5 keeps the outputs well within the tolerance of the checks."""
        perturbed = [x * (1 + 1e-5 * torch.randn_like(x)) if x.is_floating_point() else x for x in self.inputs]
        return not find_mismatch(record_calls(self.generated.create_module(), perturbed), self.expected, 5e-4)

    def _is_exported_correctly(self):
        shapes = [node.meta["val"].shape for node in self.program.graph.output_node().args[0]]
        has_eager_shapes = self.generated.is_dynamic or shapes == [x.shape for x in self.expected[: len(shapes)]]
        return has_eager_shapes and not find_mismatch(run_program(self.program, self.inputs), self.expected)

    def _check_larger_shapes(self, prepared, context):
        fake_inputs = [node.meta["val"] for node in ProgramStore(self.program).get_user_inputs()]
        shapes = [
            [size + 2 * isinstance(traced_size, torch.SymInt) for size, traced_size in zip(x.shape, fake.shape)]
            for x, fake in zip(self.inputs, fake_inputs)
        ]
        # Whether `contiguous` copies depends on the dim order, so each input keeps that of its example.
        inputs = [
            torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype).copy_(torch.randn(shape) * 2)
            for shape, x in zip(shapes, self.inputs)
        ]
        try:
            self.program.module()(*clone_tensors(inputs))
        except Exception:
            return  # The guards of the export exclude these shapes.
        finally:
            for name, tensor in self.generated.buffers.items():
                self.program.state_dict[name].copy_(tensor)
        mismatch = find_mismatch(run_program(prepared, inputs), run_program(self.program, inputs))
        assert not mismatch, f"{mismatch} for shapes {shapes} {context}"
