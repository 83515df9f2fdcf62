"""Folding checks for NaN and infinity, which a quantized tensor cannot represent."""

import torch

from ..rewrite import Declined, Editor, Replacement, Value, aten, decline, rule


@rule(aten.isnan, aten.isinf)
def fold_quantized_finiteness_check(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized `isnan` or `isinf` with False if the calibration samples are finite."""
    return fold_predicate_of_finite_input(edit, x) if edit.quantized and not x.is_constant else None


@rule(aten.nan_to_num)
def remove_quantized_nan_to_num(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized `nan_to_num` with its input if the calibration samples are finite."""
    if not edit.quantized or x.is_constant:
        return None
    return x if x.samples and x.looks_finite else _decline_nonfinite_input(x)


NONFINITE_CHECK_RULES = (fold_quantized_finiteness_check, remove_quantized_nan_to_num)


def fold_predicate_of_finite_input(edit: Editor, x: Value, *operands: float) -> Replacement:
    """Fold the root, a predicate with the same result for every finite `x`, if the samples of `x` are finite."""
    if not (x.samples and x.looks_finite):
        return _decline_nonfinite_input(x)
    return edit.call(aten.full, list(x.shape), bool(edit.root.op(torch.zeros(()), *operands)), dtype=torch.bool)


def _decline_nonfinite_input(x: Value) -> Declined:
    return decline(f"calibration does not show that the input of shape {list(x.shape)} is finite")
