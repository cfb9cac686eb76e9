"""Takes the tensors out of nested arguments and results, and puts others in their places.

PyTorch's pytree knows all containers, but is too slow for each call, so tuples go around it.
"""

import enum
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fuseline.torch._errors import UnsupportedModuleError

_CONSTANTS = (type(None), int, float, str, enum.Enum, torch.dtype, torch.device)


def flatten(values: tuple[Any, ...], tensors: list[Tensor]) -> Hashable:
    """Appends the tensors in `values`, and returns all else about them but their sizes and data."""
    kinds: list[object] = []
    for value in values:
        if type(value) is tuple:
            kinds.append(flatten(value, tensors))
        elif type(value) is Tensor or isinstance(value, Tensor):  # The first test is far quicker.
            tensors.append(value)
            kinds += value.dtype, value.ndim, value.is_cuda
        elif isinstance(value, _CONSTANTS):
            kinds += type(value), value
        else:
            kinds += _flatten_container(value, tensors)
    return tuple(kinds)


def _flatten_container(value: Any, tensors: list[Tensor]) -> tuple[str, Hashable]:
    leaves, layout = pytree.tree_flatten(value)
    if layout.is_leaf():
        raise UnsupportedModuleError(
            f"an argument or result has the type {type(value).__name__}; Fuseline takes only "
            "tensors, numbers, strings and None, in containers that torch.utils._pytree knows"
        )
    return repr(layout), flatten(tuple(leaves), tensors)


def tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    flatten((value,), tensors)
    return tensors


def rebuilder(value: Any, names: Iterator[str]) -> Callable[[Mapping[str, Tensor]], Any]:
    """A function that makes a value like this from tensors, which have `names` in their order."""
    if type(value) is tuple:
        if len(value) > 1 and all(isinstance(part, Tensor) for part in value):
            return itemgetter(*itertools.islice(names, len(value)))
        parts = [rebuilder(part, names) for part in value]
        return lambda tensors: tuple([part(tensors) for part in parts])
    if isinstance(value, Tensor):
        return itemgetter(next(names))
    if isinstance(value, _CONSTANTS):
        return lambda tensors: value
    leaves, layout = pytree.tree_flatten(value)
    rebuild_leaves = rebuilder(tuple(leaves), names)
    return lambda tensors: pytree.tree_unflatten(rebuild_leaves(tensors), layout)
