"""A wrapper of Arm's partitioner that records why each CPU node was not delegated."""

import collections
from collections.abc import Iterable
from typing import Any, override

import torch
from executorch.backends.arm.ethosu import EthosUPartitioner
from executorch.backends.arm.operator_support.tosa_supported_operators import tosa_support_factory
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.tosa.specification import TosaLoweringContext
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase
from torch.fx.passes.utils.fuser_utils import validate_partition

from lowerkit.common.lowering.vendor import Job
from lowerkit.common.program.traversal import get_operator_name, iterate_calls
from lowerkit.common.rewrite.ops import get_canonical_op, get_op_name
from lowerkit.common.rewrite.qdq import is_qdq_node

from .compile_spec import create_compile_spec

_LOGICAL_OPS = "any logical_and logical_not logical_or logical_xor"
_POOL_OPS = "avg_pool2d max_pool2d max_pool2d_with_indices"
_UNSERIALIZABLE_OPS = {
    "float": _LOGICAL_OPS,
    "bool": "add amax amin mul prod",
    "int": f"{_LOGICAL_OPS} {_POOL_OPS} addmm bmm convolution linear matmul mm prod relu",
}
"""The operators that the backend cannot serialize to TOSA, by the dtype category of their first operand."""
_UNSERIALIZABLE_OPS_IN_FP_PROFILE = _UNSERIALIZABLE_OPS | {
    "int": f"{_UNSERIALIZABLE_OPS['int']} abs amax amin clamp constant_pad_nd hardtanh maximum minimum neg pad sign"
}
_DEFAULT_REASON = "Its operands are not quantized, or its partition would contain only no-ops."


class ExplainingPartitioner(Partitioner):
    """Partitions with Arm's partitioner, assigns the partitions to `backend_id`, and collects `reasons`."""

    def __init__(self, job: Job, backend_id: str) -> None:
        super().__init__()
        self._support = _SerializableOperatorSupport(job)
        partitioner_class = EthosUPartitioner if job.target.is_npu else TOSAPartitioner
        self._partitioner = partitioner_class(create_compile_spec(job), [self._support])
        self._backend_id = backend_id
        self.reasons: dict[str, str] = {}
        """Why a node runs on the CPU, by node name and by operator name."""

    @override
    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return self._partitioner.transform_for_pre_decomposition(exported_program)

    @override
    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self._partitioner.ops_to_not_decompose(ep)

    @override
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = self._partitioner.partition(exported_program)
        nodes = result.tagged_exported_program.graph.nodes
        if _has_cyclic_partition(nodes):
            # Arm's partitioner untags float nodes after it forms partitions, so one may both feed and use a CPU node.
            self._support.rejected_nodes = {node for node in nodes if not node.meta.pop("delegation_tag", None)}
            result = self._partitioner.partition(result.tagged_exported_program)
        self._record_reasons(result.tagged_exported_program)
        tags = {
            tag: DelegationSpec(self._backend_id, spec.compile_specs) for tag, spec in result.partition_tags.items()
        }
        return PartitionResult(result.tagged_exported_program, tags)

    def _record_reasons(self, program: ExportedProgram) -> None:
        reporter, tosa_spec = _FirstReasonReporter(), self._partitioner.tosa_spec
        with TosaLoweringContext(tosa_spec):
            support = tosa_support_factory(tosa_spec, program, reporter)
            for node, _ in iterate_calls(program.graph_module):
                if not (node.meta.get("delegation_tag") or is_qdq_node(node)):
                    support.is_node_supported(dict(program.graph_module.named_modules()), node)
                    reason = " ".join(reporter.reasons.get(node, _DEFAULT_REASON).split())
                    self.reasons[node.name] = self.reasons[get_operator_name(node)] = reason


def _has_cyclic_partition(nodes: Iterable[Node]) -> bool:
    partitions = collections.defaultdict(list)
    for node in nodes:
        if node.op == "call_function" and (tag := node.meta.get("delegation_tag")):
            partitions[tag].append(node)
    return not all(map(validate_partition, partitions.values()))


class _SerializableOperatorSupport(OperatorSupportBase):
    """Rejects the nodes that Arm's partitioner accepts but its backend cannot serialize."""

    def __init__(self, job: Job) -> None:
        ops = _UNSERIALIZABLE_OPS if job.context.quantized else _UNSERIALIZABLE_OPS_IN_FP_PROFILE
        self._unserializable_ops = {category: set(names.split()) for category, names in ops.items()}
        self.rejected_nodes: set[Node] = set()

    @override
    def is_node_supported(self, submodules: Any, node: Node) -> bool:
        values = [source.meta.get("val") for source in (node, *node.all_input_nodes)]
        # `prepare` folds empty tensors, except those that are mutated in place.
        if node in self.rejected_nodes or any(0 in getattr(value, "shape", ()) for value in values):
            return False
        dtype = getattr(values[1], "dtype", None) if node.op == "call_function" and values[1:] else None
        category = "bool" if dtype == torch.bool else "float" if not dtype or dtype.is_floating_point else "int"
        return get_op_name(get_canonical_op(node.target)) not in self._unserializable_ops[category]


class _FirstReasonReporter(WhyNoPartitionReporter):
    def __init__(self) -> None:
        super().__init__()
        self.reasons: dict[Node, str] = {}

    @override
    def report_reject(self, node: Node, reason: str) -> None:
        self.reasons.setdefault(node, reason)
