"""Parsing and validating einsum equations."""

import re
from collections.abc import Sequence
from typing import NoReturn

import torch

from ..errors import InputError
from ..rewrite import is_same_size
from .axes import Shape

type Labels = tuple[int, ...]
"""One integer per axis: the code point of a letter, or a negative index for an axis of the ellipsis."""

_SUBSCRIPTS_PATTERN = re.compile(r"([A-Za-z ]*)(?:(\.\.\.)([A-Za-z ]*))?")


def parse_equation(
    equation: str, shapes: Sequence[Shape], path: Sequence[int] | None = None
) -> tuple[list[Labels], Labels]:
    """Return the labels of each operand and of the output. An invalid equation raises PyTorch's error message."""
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    inputs = [_parse_labels(term, len(shape) - sum(map(str.isalpha, term))) for term, shape in zip(terms, shapes)]
    if len(terms) != len(shapes) or any(len(labels or ()) != len(shape) for labels, shape in zip(inputs, shapes)):
        _raise_invalid_equation(equation, shapes, path)
    operand_labels = [labels for labels in inputs if labels is not None]
    used_labels = [label for labels in operand_labels for label in labels]
    if arrow:
        output = _parse_labels(right, -min([0, *used_labels]))
    else:
        output = tuple(sorted({label for label in used_labels if label < 0 or used_labels.count(label) == 1}))
    if output is None or len(operand_labels) < len(inputs) or len(set(output) & set(used_labels)) < len(output):
        _raise_invalid_equation(equation, shapes, path)
    if not (_has_consistent_sizes(operand_labels, shapes) and _is_valid_path(path, len(shapes))):
        _raise_invalid_equation(equation, shapes, path)
    return operand_labels, output


def get_matmul_subscripts(a: Shape, b: Shape) -> tuple[list[Labels], Labels]:
    """Return the einsum labels that are equivalent to `matmul` on operands of shapes `a` and `b`."""
    left, rows = ("...ik", "i") if len(a) > 1 else ("k", "")
    right, columns = ("...kj", "j") if len(b) > 1 else ("k", "")
    return parse_equation(f"{left},{right}->...{rows}{columns}", [a, b])


def _parse_labels(subscripts: str, ellipsis_rank: int) -> Labels | None:
    if not (match := _SUBSCRIPTS_PATTERN.fullmatch(subscripts)):
        return None
    before, ellipsis, after = (part.replace(" ", "") for part in match.groups(""))
    return (*map(ord, before), *range(-ellipsis_rank if ellipsis else 0, 0), *map(ord, after))


def _has_consistent_sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> bool:
    """Size 1 broadcasts between operands, but not within one. Export has already checked dynamic sizes."""
    global_sizes: dict[int, int] = {}
    for labels, shape in zip(inputs, shapes):
        operand_sizes: dict[int, int] = {}
        for label, size in zip(labels, shape):
            if isinstance(size, int) and operand_sizes.setdefault(label, size) != size:
                return False
            if isinstance(size, int) and not is_same_size(size, 1) and global_sizes.setdefault(label, size) != size:
                return False
    return True


def _is_valid_path(path: Sequence[int] | None, operand_count: int) -> bool:
    if path is None or len(path) != max(2 * (operand_count - 1), 1):
        return path is None
    pairs = zip(path[::2], path[1::2], range(operand_count, 1, -1))
    return all(i != j and 0 <= i < remaining_count and 0 <= j < remaining_count for i, j, remaining_count in pairs)


def _raise_invalid_equation(equation: str, shapes: Sequence[Shape], path: Sequence[int] | None) -> NoReturn:
    try:
        torch.ops.aten.einsum(equation, [torch.empty(tuple(shape), device="meta") for shape in shapes], path=path)
    except RuntimeError as error:
        raise InputError(str(error)) from error
    raise InputError(f"einsum(): the equation '{equation}' does not match operands of shapes {list(shapes)}")
