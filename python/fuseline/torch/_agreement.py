"""The check of a traced module against the original.

It looks for a wrong trace, and is no measure of precision: the original rounds too, on a GPU to
TF32 in its convolutions and recurrent layers.
"""

from typing import Any

import torch
from torch import Tensor

from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._structure import tensors_in


def require_agreement(actual: Any, expected: Any) -> None:
    for i, (ours, theirs) in enumerate(zip(tensors_in(actual), tensors_in(expected), strict=True)):
        if difference := _difference(ours.to(theirs.device), theirs):
            raise UnsupportedModuleError(f"on the example, result {i} {difference}")


def _difference(ours: Tensor, theirs: Tensor) -> str | None:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"is {_type_of(ours)}, but the module gives {_type_of(theirs)}"
    if not theirs.is_floating_point() or theirs.numel() == 0:
        return None if torch.equal(ours, theirs) else "is not equal to the module's"
    largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
    allowed = _tolerance(theirs) * largest
    if torch.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True):
        return None
    error = float((ours - theirs).nan_to_num(0).abs().max())
    return (
        f"differs from the module's by {error if error > allowed else 'a NaN':.5}, among values "
        f"up to {largest:.3}. Does the module keep state, or draw random numbers?"
    )


def _tolerance(tensor: Tensor) -> float:
    """As a share of the largest magnitude."""
    if tensor.element_size() == 2:
        return 5e-2
    return 2e-2 if tensor.is_cuda else 1e-3


def _type_of(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
