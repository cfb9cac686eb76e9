"""Views that cut an open axis into windows, such as `x.view(n // 32, 32, -1)`.

PyTorch would spell the result's 32 as `n // (n // 32)`, and each further view would nest that
deeper, until a trace takes minutes. Here the result has the sizes that were asked for.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch import SymInt, Tensor, _refs
from torch._prims_common import extract_shape_from_varargs
from torch.utils._sympy.functions import FloorDiv

from fuseline.torch._symbols import follows_from_a_size

Size: TypeAlias = int | SymInt


@contextlib.contextmanager
def window_views_as_written() -> Iterator[None]:
    own = _refs._reshape_view_helper

    def view(x: Tensor, *sizes: Any, allow_copy: bool) -> Tensor:
        shape = extract_shape_from_varargs(sizes, validate=False)
        result = _view(x, [*shape]) if _has_windows([*x.shape, *shape]) else None
        return own(x, *sizes, allow_copy=allow_copy) if result is None else result

    with mock.patch.object(_refs, "_reshape_view_helper", view):
        yield


def _has_windows(sizes: Sequence[Size]) -> bool:
    nodes = [size.node for size in sizes if isinstance(size, SymInt)]
    return any(node.expr.has(FloorDiv) for node in nodes) and all(node.hint for node in nodes)


def _hint(size: Size) -> int:
    return size if isinstance(size, int) else size.node.hint


def _view(x: Tensor, shape: list[Size]) -> Tensor | None:
    """None if PyTorch must copy or raise."""
    have, want = [*map(_hint, x.shape)], [*map(_hint, shape)]
    unknown = next((axis for axis, size in enumerate(shape) if size == -1), None)
    if 0 in have or 0 in want:
        return None
    if unknown is not None:
        want[unknown] = shape[unknown] = math.prod(have) // -math.prod(want)
    if min(want, default=1) < 1 or math.prod(want) != math.prod(have):
        return None
    for size in shape:
        _fix_window(size)

    strides: list[Size] = [1] * len(shape)
    for old, new in zip(_runs(x.shape, have, want), _runs(shape, want, have), strict=True):
        if any(x.stride(a) != x.stride(b) * x.shape[b] for a, b in itertools.pairwise(old)):
            return None
        count = math.prod(x.shape[axis] for axis in old)
        if unknown in new:
            shape[unknown] = count // math.prod(shape[axis] for axis in new if axis != unknown)
        torch._check(count == math.prod(shape[axis] for axis in new))
        stride = x.stride(old[-1])
        for axis in reversed(new):
            strides[axis], stride = stride, stride * shape[axis]
    for axis in reversed(range(len(shape) - 1)):
        if want[axis] == 1:
            strides[axis] = strides[axis + 1] * shape[axis + 1]
    return x.as_strided(shape, strides, x.storage_offset())


def _runs(shape: Sequence[Size], hints: list[int], other: list[int]) -> Iterator[list[int]]:
    """The axes longer than 1, in runs that end where an axis of the `other` shape ends too."""
    ends, run = set(itertools.accumulate(other, operator.mul)), []
    for axis, count in enumerate(itertools.accumulate(hints, operator.mul)):
        if shape[axis] != 1:
            run.append(axis)
            if count in ends:
                yield run
                run = []


def _fix_window(size: Size) -> None:
    """A Python integer that divides a size is a setting, and another value is traced anew."""
    if not isinstance(size, SymInt):
        return
    environment = size.node.shape_env
    for symbol in {s for part in size.node.expr.atoms(FloorDiv) for s in part.args[1].free_symbols}:
        if not follows_from_a_size(symbol, environment):
            environment.evaluate_expr(symbol)
