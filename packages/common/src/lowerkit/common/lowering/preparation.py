"""Running a vendor's pipeline in two parts, so that the search can repeat the part that depends on the precisions."""

from torch.export import ExportedProgram

from ..program.state import clone_mutable_buffers
from ..rewrite import Phase, Pipeline
from ..rewrite.qdq import is_quantized
from .vendor import Job, Vendor

_EARLY_PHASES = frozenset(phase for phase in Phase if phase < Phase.ASSIGN_PRECISION)


def precondition_program(vendor: Vendor, program: ExportedProgram, job: Job) -> ExportedProgram:
    """Run the phases before `ASSIGN_PRECISION`."""
    return _create_pipeline(vendor, program, job).run_phases(program, _EARLY_PHASES)


def legalize_program(vendor: Vendor, program: ExportedProgram, job: Job) -> ExportedProgram:
    """Run the remaining passes on the result of `precondition_program`."""
    phases = {None, *Phase} - _EARLY_PHASES
    return clone_mutable_buffers(_create_pipeline(vendor, program, job).run_phases(program, phases))


def _create_pipeline(vendor: Vendor, program: ExportedProgram, job: Job) -> Pipeline:
    passes = vendor.get_passes_for_quantized_program(job) if is_quantized(program) else vendor.passes(job)
    return Pipeline(passes, job.context, job.journal)
