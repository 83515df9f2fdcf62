"""Einsum and related operators, compared with eager."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import einsum, randn
from torch.export import Dim

from lowerkit.common.compat import FakeTensorMode
from lowerkit.common.errors import InputError
from lowerkit.common.rewrite import Capabilities, Context, Pipeline, aten
from lowerkit.common.rules.contractions import LowerContractions
from lowerkit.common.rules.simplify import Canonicalize, Simplify
from tests.programs import export, operators, rewritten, run

PASSES = [Canonicalize, LowerContractions, Simplify]
DETERMINISTIC_SETTINGS = settings(max_examples=400, derandomize=True, database=None, deadline=None)
LETTERS = "abcdXY"


def lower_contractions(fn, *inputs, **options):
    return rewritten(PASSES, fn, *inputs, tolerance=1e-4, **options)[0]


def build_einsum_graph(equation, operands, constants=(), path=None):
    """Build a graph of one einsum without export, which is fast and lets a malformed equation reach the pass."""
    root, graph = torch.nn.Module(), torch.fx.Graph()
    mode = FakeTensorMode()
    for i, operand in enumerate(operands):
        if i in constants:
            root.register_buffer(f"w{i}", operand)
        else:
            graph.placeholder(f"x{i}").meta["val"] = mode.from_tensor(operand)
    inputs = iter(list(graph.nodes))
    nodes = [graph.get_attr(f"w{i}") if i in constants else next(inputs) for i in range(len(operands))]
    call = graph.call_function(aten.einsum.default, (equation, nodes), {"path": path})
    try:
        call.meta["val"] = mode.from_tensor(aten.einsum(equation, operands, path=path))
    except RuntimeError:
        call.meta["val"] = mode.from_tensor(torch.zeros(()))
    graph.output((call,))
    return torch.fx.GraphModule(root, graph)


def find_nodes_of(program, op):
    return program.graph.find_nodes(op="call_function", target=op)


@st.composite
def generate_equation(draw):
    """Generate a valid equation and small integer-valued operands, whose sums are exact in any order."""
    sizes = {letter: draw(st.integers(1, 3)) for letter in LETTERS}
    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    terms, shapes = [], []
    for _ in range(draw(st.integers(1, 4))):
        operand_sizes = sizes | dict.fromkeys(draw(st.lists(st.sampled_from(LETTERS), max_size=1)), 1)
        parts = [(letter, [operand_sizes[letter]]) for letter in draw(st.lists(st.sampled_from(LETTERS), max_size=5))]
        if draw(st.booleans()):
            axis_sizes = [draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]]
            parts.insert(draw(st.integers(0, len(parts))), ("...", axis_sizes))
        terms.append(draw(st.sampled_from(["", " "])).join(text for text, _ in parts))
        shapes.append([size for _, axis_sizes in parts for size in axis_sizes])
    equation = ",".join(terms)
    if draw(st.integers(0, 3)):
        shuffled = draw(st.permutations([*sorted(set(equation) & set(LETTERS)), "..."]))
        equation += "->" + "".join(shuffled[draw(st.integers(0, len(shuffled))) :])
    generator = torch.Generator().manual_seed(0)
    return equation, [torch.randint(-2, 3, shape, generator=generator).double() for shape in shapes]


@DETERMINISTIC_SETTINGS
@given(
    generate_equation(), st.sets(st.integers(0, 3)), st.sampled_from([None, 4, 5]), st.sampled_from(["fp32", "8a8w"])
)
def test_generated_equation_matches_eager_within_max_rank(case, constants, max_rank, precision):
    equation, operands = case
    module = build_einsum_graph(equation, operands, constants)
    target = Capabilities(max_rank=max_rank, weight_block=64)
    assert LowerContractions(Context(target, precision))(module).modified
    (result,) = module(*(x for i, x in enumerate(operands) if i not in constants))
    torch.testing.assert_close(result, einsum(equation, *operands), atol=0, rtol=0)
    assert "einsum" not in operators(module)
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target not in (aten.reshape.default, aten.clone.default):
            is_matmul = node.target in (aten.matmul.default, aten.linear.default)
            assert node.meta["val"].ndim <= (4 if is_matmul else max_rank or 99)
        if node.target is aten.permute.default:
            non_unit_order = [axis for axis in node.args[1] if node.args[0].meta["val"].shape[axis] > 1]
            assert non_unit_order != sorted(non_unit_order)


@DETERMINISTIC_SETTINGS
@given(generate_equation(), st.data())
def test_mutated_equation_is_rejected_exactly_when_torch_rejects_it(case, data):
    equation, operands = case
    start = data.draw(st.integers(0, len(equation)))
    mutation = data.draw(st.sampled_from(["", *LETTERS, "z", ",", ".", "...", "->", "-", ">", " ", "1", "é", "\t"]))
    equation = equation[:start] + mutation + equation[start + data.draw(st.integers(0, 1)) :]
    module = build_einsum_graph(equation, operands)
    try:
        expected = aten.einsum(equation, operands)
    except RuntimeError as error:
        original_code = module.code
        with pytest.raises(InputError) as raised:
            LowerContractions()(module)
        assert str(raised.value) == str(error)
        assert module.graph.python_code("self").src == original_code
    else:
        LowerContractions()(module)
        torch.testing.assert_close(module(*operands)[0], expected)


@pytest.mark.parametrize("path", [[0, 0, 0, 1], [0, 3, 0, 1], [0, 1], [0, 1, 1, 2], [-1, 1, 0, 1]])
def test_invalid_path_is_rejected(path):
    with pytest.raises(InputError, match=r"einsum\(\)"):
        LowerContractions()(build_einsum_graph("ij,jk,kl", [randn(2, 2)] * 3, path=path))


@pytest.mark.parametrize(
    ("path", "intermediate_numel"), [(None, 16 * 2), ([0, 1, 0, 1], 16 * 16), ([1, 2, 0, 1], 16 * 2)]
)
def test_contraction_order_is_cheapest_unless_path_is_given(path, intermediate_numel):
    module = build_einsum_graph("ij,jk,kl", [randn(16, 16), randn(16, 16), randn(16, 2)], path=path)
    LowerContractions()(module)
    assert find_nodes_of(module, aten.matmul.default)[0].meta["val"].numel() == intermediate_numel


def test_einsum_attention_lowers_to_same_ops_as_matmul_attention():
    def attend_with_einsum(q, k, v):
        return einsum("bhqk,bkhd->bqhd", einsum("bqhd,bkhd->bhqk", q, k).softmax(-1), v)

    def attend_with_matmul(q, k, v):
        return ((q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)

    for batch in 1, 2:
        inputs = [randn(batch, 16, 3, 4) for _ in range(3)]
        assert operators(lower_contractions(attend_with_einsum, *inputs)) == operators(
            lower_contractions(attend_with_matmul, *inputs)
        )


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda a, b: einsum("ij,jk->ik", a, b), [(3, 4), (4, 5)]),
        (lambda a, b: einsum("jk,ij->ik", a, b), [(4, 5), (3, 4)]),
        (lambda a, b: einsum("ji,kj->ki", a, b), [(4, 3), (5, 4)]),
        (lambda a, b: einsum("ji,jk->ki", a.T, b).T, [(3, 4), (4, 5)]),
        (lambda a, b: einsum("ij,bjk->bik", a, b), [(3, 4), (2, 4, 5)]),
        (lambda a, b: einsum("bhgqd,bhdk->bhgqk", a, b), [(2, 3, 2, 4, 5), (2, 3, 5, 6)]),
        (lambda a, b, c: einsum("ij,jk,kl->il", a, b, c), [(3, 4), (4, 5), (5, 2)]),
    ],
)
def test_compatible_layout_emits_no_permute(fn, shapes):
    assert set(operators(lower_contractions(fn, *map(randn, shapes)))) <= {"matmul", "reshape"}


@pytest.mark.parametrize(
    ("fn", "shape", "weights"),
    [
        (lambda x, w: einsum("bsd,dhk->bshk", x, w), (2, 6, 8), [(8, 3, 4)]),
        (lambda x, w: einsum("hkd,bshk->bsd", w, x), (2, 6, 3, 4), [(3, 4, 8)]),
        (lambda x, a, s, b: einsum("bi,ij,j,jk->bk", x, a, s, b), (1, 4), [(4, 6), (6,), (6, 3)]),
        (lambda x, w: x @ w, (2, 3, 4), [(4, 5)]),
        (lambda x, w: x @ w.T, (4,), [(5, 4)]),
        (lambda x, w: x @ w, (2, 3, 4), [(4,)]),
        (lambda x, w, b: x @ w + b, (2, 3, 4), [(4, 5), (5,)]),
        (lambda x, w, b: einsum("bd,dhk->bhk", x, w) + b, (2, 8), [(8, 3, 4), (3, 1)]),
        (lambda x, w: torch.bmm(x, w.expand(2, 4, 5)), (2, 3, 4), [(4, 5)]),
        (lambda x, w, b: torch.addmm(b, x, w), (3, 4), [(4, 5), (5,)]),
        (lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=-2), (3, 4), [(4, 5), (1, 5)]),
        (lambda x, w: (x * w).sum(-1), (3, 4), [(4,)]),
        (lambda x, w: (x[:, None] * w).sum(-1), (3, 4), [(5, 4)]),
        (lambda x, w: torch.tensordot(x, w, ([-1, 1], [0, 1])), (2, 3, 4), [(4, 3, 5)]),
    ],
)
def test_contraction_with_constant_becomes_one_linear(fn, shape, weights):
    program = lower_contractions(fn, randn(shape), weights=list(map(randn, weights)))
    assert {op: n for op, n in operators(program).items() if op != "reshape"} == {"linear": 1}
    assert all(arg.op == "placeholder" for arg in find_nodes_of(program, aten.linear.default)[0].args[1:])


@pytest.mark.parametrize(
    ("precision", "weight_block", "linear_count"), [("8a8w", 300, 1), ("8a8w", 48, 3), ("8a8w", 0, 0), ("fp16", 300, 0)]
)
@pytest.mark.parametrize("fn", [lambda x, w: einsum("bdh,hde->beh", x, w), lambda x, w: x.permute(2, 0, 1) @ w])
def test_quantized_per_head_weights_become_block_diagonal_linears(fn, precision, weight_block, linear_count):
    target = Capabilities(weight_block=weight_block)
    program = lower_contractions(fn, randn(2, 3, 5), weights=[randn(5, 3, 4)], precision=precision, target=target)
    assert (operators(program)["linear"], operators(program)["matmul"]) == (linear_count, not linear_count)


def test_head_axis_before_row_axis_gives_one_linear_per_head():
    target = Capabilities(weight_block=300)
    program = lower_contractions(
        torch.matmul, randn(2, 5, 2, 3), weights=[randn(5, 3, 4)], precision="8a8w", target=target
    )
    assert operators(program) == {"slice": 5, "linear": 5, "cat": 1}


def test_low_rank_weight_pair_is_not_folded():
    program = lower_contractions(
        lambda x, a, b: einsum("bi,ir,ro->bo", x, a, b), randn(2, 32), weights=[randn(32, 2), randn(2, 32)]
    )
    assert operators(program) == {"linear": 2}


def test_mask_is_not_folded_into_bias():
    mask = torch.tensor([0, -1e9, -torch.inf])
    program = lower_contractions(lambda x, w, b: x @ w + b, randn(2, 4), weights=[randn(4, 3), mask])
    assert operators(program) == {"linear": 1, "add": 1}


def test_per_row_bias_remains_add():
    program = lower_contractions(lambda x, w, b: torch.addmm(b, x, w), randn(3, 4), weights=[randn(4, 3), randn(3, 1)])
    assert operators(program) == {"linear": 1, "add": 1}


RELATED_OPS = {
    "sublists": (lambda a, b: einsum(a, [..., 0, 1], b, [1, 40], [..., 40, 0]), [(2, 3, 4), (4, 5)]),
    "empty_sum": (lambda a, b: einsum("ij,jk", a, b), [(3, 0), (0, 5)]),
    "empty_result": (lambda a, b: einsum("ij,jk", a, b), [(0, 3), (3, 5)]),
    "expanded": (lambda a, b: einsum("ij,jk->k", a.expand(3, 4), b.expand(4, 5)), [(1, 1), (5,)]),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 2), [(3, 4, 5), (4, 5, 6)]),
    "tensordot_none": (lambda a, b: torch.tensordot(a, b, 0), [(3, 4), (2,)]),
    "tensordot_broadcast": (lambda a, b: torch.tensordot(a, b, ([0], [-1])), [(1, 4), (2, 3)]),
    "inner": (torch.inner, [(2, 3, 4), (5, 4)]),
    "inner_scalar": (torch.inner, [(), (5, 4)]),
    "outer": (torch.outer, [(3,), (4,)]),
    "kron": (torch.kron, [(2, 3, 2), (3, 2, 4)]),
    "kron_ranks": (torch.kron, [(3,), (2, 4)]),
    "bilinear": (F.bilinear, [(2, 3, 4), (2, 3, 5), (6, 4, 5), (6,)]),
    "trace": (torch.trace, [(4, 4)]),
    "multi_dot": (lambda *xs: torch.linalg.multi_dot(xs), [(3,), (3, 4), (4, 5), (5, 2)]),
    "dot": (torch.dot, [(4,), (4,)]),
    "mv": (torch.mv, [(3, 4), (4,)]),
    "addmv": (lambda c, a, b: torch.addmv(c, a, b, beta=2, alpha=3), [(3,), (3, 4), (4,)]),
    "addbmm": (torch.addbmm, [(5,), (2, 3, 4), (2, 4, 5)]),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c / 0, a, b, beta=0, alpha=0.5), [(1,), (2, 3, 4), (2, 4, 5)]),
    "vecdot": (torch.linalg.vecdot, [(3, 1, 4), (5, 4)]),
}


@pytest.mark.parametrize("name", RELATED_OPS)
def test_related_op_lowers_to_basic_ops(name):
    fn, shapes = RELATED_OPS[name]
    basic_ops = {"matmul", "mul", "add", "sum", "reshape", "permute", "expand", "cat", "slice"}
    assert set(operators(lower_contractions(fn, *map(randn, shapes)))) <= basic_ops


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda c, b: (c[:, :, :, None] * b[:, :, None]).sum(-1), [(1, 2, 4, 3, 8), (1, 2, 5, 3, 8)]),
        (lambda m, h: (m[..., None] * h[:, :, None]).sum(dim=3), [(1, 2, 4, 5, 3), (1, 2, 5, 3, 6)]),
        (lambda a, b: (a[:, None] * b).mean((-1, -2), keepdim=True), [(3, 4, 2), (5, 4, 2)]),
        (lambda a, w, b: (a[:, None] * b * w).sum(2), [(3, 4), (4,), (5, 4)]),
    ],
)
def test_sum_of_broadcast_mul_does_not_materialize_mul(fn, shapes):
    inputs = list(map(randn, shapes))
    program = lower_contractions(fn, *inputs)
    assert operators(program)["matmul"] == 1
    max_numel = max(x.numel() for x in (*inputs, fn(*inputs)))
    assert all(node.meta["val"].numel() <= max_numel for node in find_nodes_of(program, aten.mul.Tensor))


def test_many_dot_products_become_mul_and_sum():
    program = lower_contractions(lambda a, b: einsum("bhd,hbd->bh", a, b), randn(8, 6, 4), randn(6, 8, 4))
    assert set(operators(program)) - {"permute", "reshape"} == {"mul", "sum"}


def test_mul_with_another_user_is_not_contracted():
    def return_sum_and_products(a, b):
        products = a[:, None] * b
        return products.sum(-1), products

    assert "matmul" not in operators(lower_contractions(return_sum_and_products, randn(3, 4), randn(5, 4)))


@pytest.mark.parametrize("equation", ["ij,jk", "ii,ij->j", "ij,kl->ik", "ij,ji->ij"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64, torch.complex64])
def test_einsum_preserves_dtype(equation, dtype):
    a, b = (randn(3, 3).mul(3).to(dtype) for _ in range(2))
    assert "einsum" not in operators(lower_contractions(lambda a, b: einsum(equation, a, b), a, b))


def test_diagonal_ignores_off_diagonal_infinities():
    x = torch.full((3, 3), torch.inf).fill_diagonal_(2)
    assert run(lower_contractions(lambda x: einsum("ii", x), x), x) == 6


@pytest.mark.parametrize(
    "equation", ["bqhd,bkhd->bhqk", "bqhd,bkhd->bqk", "bqhd,bkhe->hdbe", "bqhd,bkhd->kq", "bqhd,bqhd->bh"]
)
def test_dynamic_sizes_are_preserved(equation):
    b, q = Dim("b"), Dim("q")
    shapes = {"inputs": ({0: b, 1: q}, {0: b, 1: q})}
    program = export(lambda x, y: einsum(equation, x, y), randn(2, 5, 3, 4), randn(2, 5, 3, 4), dynamic_shapes=shapes)
    program = Pipeline(PASSES)(program)
    assert "einsum" not in operators(program)
    for batch, length in (1, 1), (3, 7), (4, 4):
        x, y = randn(batch, length, 3, 4), randn(batch, length, 3, 4)
        torch.testing.assert_close(run(program, x, y), einsum(equation, x, y), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("equation", ["bii->bi", "bij,bjj->i"])
def test_diagonal_of_dynamic_square_matrix_matches_eager(equation):
    def compute_einsum(x):
        return einsum(equation, *[x] * (equation.count(",") + 1))

    shapes = {"inputs": ({0: Dim("b"), 1: (n := Dim("n")), 2: n},)}
    program, x = Pipeline(PASSES)(export(compute_einsum, randn(2, 3, 3), dynamic_shapes=shapes)), randn(4, 5, 5)
    assert "einsum" not in operators(program)
    torch.testing.assert_close(run(program, x), compute_einsum(x))


def test_constant_operand_becomes_linear_with_dynamic_rows():
    w, shapes = randn(8, 3, 4), {"inputs": ({0: Dim("b"), 1: Dim("s")},)}
    program = export(lambda x, w: einsum("bsd,dhk->bshk", x, w), randn(2, 5, 8), weights=[w], dynamic_shapes=shapes)
    program, x = Pipeline(PASSES)(program), randn(3, 9, 8)
    assert operators(program)["linear"] == 1
    torch.testing.assert_close(run(program, x), einsum("bsd,dhk->bshk", x, w))


def test_pass_is_idempotent():
    def compute_outputs(x, y, w):
        return einsum("bij,bjk,bkl->bil", x, y, w) @ w[0] + x.sum()

    program = lower_contractions(compute_outputs, randn(2, 3, 4), randn(2, 4, 5), weights=[randn(2, 5, 5)])
    assert not LowerContractions()(program.module(check_guards=False)).modified


def test_empty_sum_times_infinity_is_nan():
    x = torch.tensor([1.0, torch.inf])
    result, _ = rewritten(PASSES, lambda x, y: torch.einsum("i,ij->i", x, y), x, torch.ones(2, 0))
    assert "einsum" not in operators(result)
