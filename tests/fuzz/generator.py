"""Generating a program as Python source from a seed. Each line is validated by running it in eager."""

import math
import re
from dataclasses import dataclass
from random import Random

import torch
import torch.nn.functional as F

from tests.fuzz.grammar import EDGE_CASE_PRODUCTIONS, PRODUCTIONS, generate_masked_scores
from tests.fuzz.quantized import dq, q

MAX_OPERAND_ELEMENTS = 20000
MIN_NORMAL_FP16 = 2**-14


def run_branch(condition, true_fn, false_fn, operands):
    """Evaluate `torch.cond` as a Python conditional, which avoids compilation."""
    return (true_fn if condition else false_fn)(*operands)


GLOBALS = {
    "torch": torch,
    "F": F,
    "inf": math.inf,
    "LOWEST": torch.finfo(torch.float32).min,
    "q": q,
    "dq": dq,
    "run_branch": run_branch,
}


@dataclass(repr=False)
class Program:
    seed: int | str
    lines: list[str]
    outputs: list[str]
    inputs: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]
    has_edge_cases: bool
    """Whether it may contain infinities, NaN, empty tensors or control flow, which cannot be quantized."""
    is_dynamic: bool
    is_finite: bool
    """Whether every input, buffer and variable is finite."""
    underflows_fp16: bool
    """Whether a nonzero variable has no element in the normal range of fp16."""

    @property
    def source(self):
        body = [re.sub(r"\b([ws]\d+)\b", r"self.\1", line) for line in self.lines]
        return "\n    ".join(
            [f"def forward(self, {', '.join(self.inputs)}):", *body, f"return {', '.join(self.outputs)},"]
        )

    def create_module(self, for_export=False):
        source = self.source if for_export else self.source.replace("torch.cond(", "run_branch(")
        exec(source, scope := dict(GLOBALS))
        module = type("Generated", (torch.nn.Module,), {"forward": scope["forward"]})().eval()
        for name, tensor in self.buffers.items():
            module.register_buffer(name, tensor.clone())
        return module

    def __repr__(self):
        tensors = (f"{name}: {str(x.dtype)[6:]}{list(x.shape)}" for name, x in (self.inputs | self.buffers).items())
        flags = ", dynamic" * self.is_dynamic + ", edge cases" * self.has_edge_cases
        return f"# seed {self.seed!r}, {', '.join(tensors)}{flags}\n{self.source}"


class ProgramBuilder:
    """The random choices and the variables that are available to a production."""

    def __init__(self, seed, include_edge_cases):
        """If `include_edge_cases` is None, it is true for half of the seeds."""
        self.seed, self.random = seed, Random(seed)
        self.include_edge_cases = self.choice(False, True) if include_edge_cases is None else include_edge_cases
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.scope, self.inputs, self.buffers, self.lines, self.variables = dict(GLOBALS), {}, {}, [], []
        self.operand = None

    def choice(self, *options):
        return self.random.choice(options)

    def randint(self, low, high):
        return self.random.randint(low, high)

    def choose_size(self):
        return self.choice(2, 3, 4, 5, 1, 8, 6, *[0] * (self.include_edge_cases and self.randint(0, 3) == 3))

    def choose_shape(self, rank):
        return [self.choose_size() if rank < 5 else self.choice(2, 3, 1) for _ in range(rank)]

    @property
    def shape(self):
        """The shape of the current operand."""
        return list(self.scope[self.operand].shape)

    @property
    def has_ties(self):
        """Whether the current operand has equal elements, for which the indices of `topk` are unspecified."""
        return self.scope[self.operand].unique().numel() < self.scope[self.operand].numel()

    def choose_dim(self, extra_dim_count=0):
        rank = len(self.shape) + extra_dim_count
        return self.randint(-rank, rank - 1) if rank else 0

    def choose_order(self):
        """Return a permutation of the current operand's dims, some of them negative."""
        rank = len(self.shape)
        return [dim - self.choice(0, 0, rank) for dim in self.random.sample(range(rank), rank)]

    def choose_tensor(self, *shape):
        """Return the name of a new input, a new weight, or an existing value of this shape."""
        existing = [name for name in [*self.variables, *self.inputs] if self.scope[name].shape == shape]
        add_tensor = self.choice(self.add_input, self.add_weight, *[None] * (2 * bool(existing)))
        return add_tensor(*shape) if add_tensor else self.choice(*existing)

    def choose_broadcastable(self):
        """Return the name of a tensor that broadcasts to the current operand."""
        shape = [self.choice(size, size, 1) for size in self.shape]
        return self.choose_tensor(*shape[self.choice(0, 0, self.randint(0, len(shape))) :])

    def choose_operand(self, *ranks):
        """Set the current operand to a value with one of `ranks`, usually the latest, or else to a new input."""
        names = [name for name in [*self.inputs, *self.variables] if not ranks or self.scope[name].ndim in ranks]
        if names:
            self.operand = self.choice(names[-1], names[-1], self.choice(*names))
        else:
            self.operand = self.add_input(*self.choose_shape(self.choice(*(ranks or (2, 3, 4, 1, 5, 6)))))
        return self.operand

    def add_input(self, *shape, kind=None):
        if kind is None:
            kind = self.choice("float", "float", "float", "special", "int") if self.include_edge_cases else "float"
        tensor = self._generate_tensor(shape, kind)
        if self.include_edge_cases and len(shape) > 1 and self.randint(0, 4) == 4:
            tensor = tensor.mT.contiguous().mT
        return self._register_tensor(self.inputs, "x", tensor)

    def add_weight(self, *shape, kind="float"):
        return self._register_tensor(self.buffers, "w", self._generate_tensor(shape, kind))

    def add_buffer(self, *shape):
        return self._register_tensor(self.buffers, "s", self._generate_tensor(shape, "float"))

    def add_line(self, production):
        """Assign the expression of `production` to a new variable, unless torch rejects its arguments."""
        name = f"v{len(self.lines)}"
        try:
            line = f"{name} = {production(self)}"
            exec(line.replace("torch.cond(", "run_branch("), self.scope)
        except RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, AssertionError:
            return
        self.lines.append(line)
        self.variables += [name] * (self.scope[name].numel() <= MAX_OPERAND_ELEMENTS)

    def build_program(self):
        """Return the program whose outputs are the unused variables."""
        text = " ".join(self.lines)
        inputs = {name: x for name, x in self.inputs.items() if re.search(rf"\b{name}\b", text)} or {"x": torch.ones(1)}
        buffers = {name: x for name, x in self.buffers.items() if re.search(rf"\b{name}\b", text)}
        unused = [name for name in self.variables if len(re.findall(rf"\b{name}\b", text)) == 1]
        aliased = [self.choice(*self.variables, *inputs)] * (self.include_edge_cases and self.randint(0, 3) == 3)
        # `inputs` and `buffers` have the initial values, and `scope` the values after in-place updates.
        values = [*inputs.values(), *buffers.values(), *self.scope.values()]
        variables = [self.scope[name] for name in self.variables]
        return Program(
            self.seed,
            self.lines,
            [*(unused or self.variables[-1:]), *aliased],
            inputs,
            buffers,
            has_edge_cases=self.include_edge_cases,
            is_dynamic=self.include_edge_cases and self.randint(0, 5) == 5,
            is_finite=all(x.isfinite().all() for x in values if isinstance(x, torch.Tensor)),
            underflows_fp16=any(x.any() and x.double().abs().max() < MIN_NORMAL_FP16 for x in variables),
        )

    def _generate_tensor(self, shape, kind):
        values = torch.randn(shape, generator=self.generator)
        if kind == "bool":
            return values > -0.5
        if kind == "int":
            return (values * 3).to(self.choice(torch.int64, torch.int32))
        if kind == "index":
            return torch.randint(4, shape, generator=self.generator, dtype=self.choice(torch.int64, torch.int32))
        if kind == "transposed":
            return values.mT.contiguous().mT
        if kind == "lowest":
            return values.masked_fill(values < 0, -1e6)
        if kind == "special" and values.numel():
            values.view(-1)[self.randint(0, values.numel() - 1)] = self.choice(-math.inf, math.inf, math.nan, 0.0)
        return values.abs() + 0.5 if kind == "positive" else values

    def _register_tensor(self, tensors, prefix, tensor):
        name = f"{prefix}{len(self.inputs) + len(self.buffers)}"
        tensors[name], self.scope[name] = tensor, tensor.clone()
        return name


def generate_program(seed, include_edge_cases=None, productions=None, extra_productions=()):
    """Return a program of up to seven lines. `productions` replaces the grammar, and `extra_productions` extends it."""
    builder = ProgramBuilder(seed, include_edge_cases)
    edge_cases = EDGE_CASE_PRODUCTIONS * 2 * builder.include_edge_cases
    productions = productions or [*PRODUCTIONS, *edge_cases, *extra_productions]
    for _ in range(builder.randint(2, 7)):
        builder.add_line(builder.choice(*productions))
    if not builder.variables:
        builder.add_line(lambda g: f"{g.add_input(3)} * 2")
    return builder.build_program()


def generate_masked_attention_program(seed, token_count=None):
    """Return attention over the inputs `x0` (query), `x1` (key) and `x2` (value), whose second line is the mask."""
    builder = ProgramBuilder(seed, include_edge_cases=False)
    token_count = token_count or builder.choice(8, 12, 16)
    query, key, value = (builder.add_input(1, 2, token_count, 16) for _ in range(3))
    builder.add_line(lambda _: f"{query} @ {key}.mT * 0.25")
    builder.add_line(lambda g: generate_masked_scores(g, "v0", token_count, token_count))
    builder.add_line(lambda _: f"v1.softmax(-1) @ {value}")
    return builder.build_program()
