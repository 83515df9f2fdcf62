import operator

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lowerkit.common import RewriteError, aten, merge_decomposed_graph
from tests.programs import export, operators

X = torch.arange(12.0).reshape(3, 4).cos()


def export_and_find_node(fn, op, *inputs):
    module = export(fn, *inputs).module(check_guards=False)
    return module, module.graph.find_nodes(op="call_function", target=op)[0]


def erase_and_recompile(module, target):
    module.graph.erase_node(target)
    module.graph.lint()
    module.recompile()
    return module


def create_remap(decomposition, operands):
    return {node.name: x for node, x in zip(decomposition.graph.find_nodes(op="placeholder"), operands)}


def test_users_move_to_the_result_and_remap_gains_each_node():
    module, target = export_and_find_node(lambda x: x.square().relu(), aten.square.default, X)
    decomposition = make_fx(lambda a, b: a * b)(X, X.clone())
    remap = create_remap(decomposition, [target.args[0]] * 2)
    merge_decomposed_graph(remap, target, module.graph, decomposition)
    assert all(node in remap for node in decomposition.graph.nodes if node.op != "output")
    assert torch.equal(erase_and_recompile(module, target)(X), (X * X).relu())
    assert module.graph.find_nodes(op="call_function", target=aten.mul.Tensor)[0].stack_trace == target.stack_trace


def test_several_outputs_replace_their_getitems():
    module, target = export_and_find_node(lambda x: x.max(1)[1] - x.max(1)[0], aten.max.dim, X)
    pair = make_fx(lambda a: (a.amax(1), a.argmax(1)))(X)
    merge_decomposed_graph(create_remap(pair, target.args), target, module.graph, pair)
    assert torch.equal(erase_and_recompile(module, target)(X), X.argmax(1) - X.amax(1))
    assert operators(module)["argmax"] == 1


def test_tensor_constants_of_two_decompositions_do_not_collide():
    module, _ = export_and_find_node(lambda x: x.neg().neg(), aten.neg.default, X)
    for target, scale in zip(module.graph.find_nodes(op="call_function", target=aten.neg.default), (2.0, 3.0)):
        scaling = export(operator.mul, X, weights=[torch.full((4,), scale)]).module()
        merge_decomposed_graph(create_remap(scaling, target.args), target, module.graph, scaling)
        erase_and_recompile(module, target)
    assert torch.equal(torch.export.export(module, (X,)).module()(X), X * 2 * 3)


def test_rejected_nodes_are_not_copied_and_the_processor_gets_the_output():
    module, target = export_and_find_node(lambda x: x.abs() + 1, aten.abs.default, X)
    decomposition = make_fx(lambda a: (a.sin(), a.cos()))(X)

    def use_second_output(node, output, remap):
        node.replace_all_uses_with(remap[output.args[0][1]])

    remap = create_remap(decomposition, target.args)
    merge_decomposed_graph(
        remap, target, module.graph, decomposition, lambda n: n.target is not aten.sin.default, use_second_output
    )
    assert torch.equal(erase_and_recompile(module, target)(X), X.cos() + 1)
    assert "sin" not in operators(module)


@pytest.mark.parametrize("cause", ["not in remap", "rejected by the predicate"])
def test_missing_operand_raises_before_graph_changes(cause):
    module, target = export_and_find_node(torch.abs, aten.abs.default, X)
    chain, before = make_fx(lambda a: a.exp().sin().cos())(X), str(module.graph)
    remap = {} if "remap" in cause else create_remap(chain, target.args)
    with pytest.raises(RewriteError, match=cause):
        merge_decomposed_graph(remap, target, module.graph, chain, lambda n: n.target is not aten.sin.default)
    assert str(module.graph) == before
