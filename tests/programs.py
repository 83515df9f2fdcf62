"""Exporting small functions, and checking rewritten programs against eager."""

import collections

import torch
from executorch.exir import EdgeCompileConfig, to_edge

from lowerkit.common.rewrite import Pipeline
from lowerkit.common.rewrite.ops import get_canonical_op, get_packet
from tests.cases import Fn


def export(fn, *inputs, weights=(), edge=False, **options):
    """Export `fn`, which is a module, or a function of the inputs followed by the weights."""
    model = fn if isinstance(fn, torch.nn.Module) else Fn(fn, weights)
    program = torch.export.export(model.eval(), inputs, **options)
    if edge:
        return to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False)).exported_program()
    return program


def operators(program):
    """Count the nodes of a program or a graph module by canonical operator name."""
    nodes = (node for node in program.graph.nodes if node.op == "call_function")
    return collections.Counter(get_packet(get_canonical_op(node.target)).__name__ for node in nodes)


def run(program, *inputs):
    return program.module(check_guards=False)(*torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, inputs))


def rewritten(passes, fn, *inputs, weights=(), edge=False, tolerance=1e-5, **context):
    """Run `passes`, assert that the outputs match eager's, and return the new program and the journal."""
    program = export(fn, *inputs, weights=weights, edge=edge)
    pipeline = Pipeline(passes, **context)
    result = pipeline(program)
    expected = run(program, *inputs)
    torch.testing.assert_close(run(result, *inputs), expected, equal_nan=True, atol=tolerance, rtol=tolerance)
    return result, pipeline.journal
