"""Ops that read or write at indices. One that PyTorch refuses is out of range in the IR too."""

import functools
import itertools
import operator
from collections.abc import Sequence

import torch

from fuseline._native import Dim
from fuseline.torch._layouts import inverse
from fuseline.torch._lowering.site import Scalar, Site, lowers
from fuseline.torch._lowering.term import Term, broadcast_shape, product, resized

_COMBINATIONS = {"sum": "add", "prod": "mul", "amin": "min", "amax": "max"}


def _never_negative(indices: Term, extent: Dim) -> Term:
    """The IR counts a negative index from the end, so this moves it out of range."""
    indices = indices.to(torch.int64)
    return (indices < 0).choose(indices.size(extent), indices)


def _require_sizes(given: Sequence[int], wanted: Sequence[int], broadcasts: bool = False) -> None:
    """PyTorch checks these sizes only when it runs the op. Comparing them here guards the trace."""
    pairs = itertools.zip_longest(reversed(given), reversed(wanted), fillvalue=1)
    if not all((broadcasts and a == 1) or a == b for a, b in pairs):
        raise NotImplementedError("the sizes of its arguments do not fit together")


def _at_least_a_vector(x: Term) -> Term:
    return x if x.rank else x.reshape([1])


def _take(x: Term, indices: Term, axis: int) -> Term:
    """The elements of `indices`, in a row, take the place of `axis`."""
    return x.sibling(x.graph.gather(x.value, indices.along(axis, x.rank).value, axis))


def _put(x: Term, indices: Term, updates: Term, axis: int, kind: str) -> Term:
    if x.dtype == torch.bool and kind != "replace":
        raise NotImplementedError("it combines booleans")
    updates = updates.to(x.dtype).reshape(resized(x.shape, axis, indices.shape[axis]))
    return x.sibling(x.graph.scatter(x.value, indices.value, updates.value, axis, kind))


@lowers("embedding")
def _embedding(site: Site, table: Term, indices: Term, *_: object) -> Term:
    return _take(table, _never_negative(indices, table.shape[0]), 0)


@lowers("index_select")
def _index_select(site: Site, x: Term, dim: int, indices: Term) -> Term:
    x = _at_least_a_vector(x)
    return _take(x, _never_negative(indices, x.shape[dim]), x.axis(dim))


@lowers("index_add", "index_copy")
def _index_write(
    site: Site, x: Term, dim: int, indices: Term, updates: Term, alpha: Scalar = 1
) -> Term:
    x = _at_least_a_vector(x)
    data, _, chosen, source, *_ = site.fakes
    wanted = [*data.shape] or [1]
    wanted[dim] = chosen.numel()
    _require_sizes(source.shape, wanted)
    if not (isinstance(alpha, int) and alpha == 1):
        updates *= site.term(alpha)
    places = _never_negative(indices, x.shape[dim]).along(x.axis(dim), x.rank)
    return _put(x, places, updates, x.axis(dim), "add" if site.name == "index_add" else "replace")


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(site: Site, x: Term, dim: int, indices: Term, value: Scalar) -> Term:
    x = _at_least_a_vector(x)
    axis = x.axis(dim)
    updates = site.term(value).expand(resized(x.shape, axis, product(indices.shape)))
    return _put(x, indices.along(axis, x.rank), updates, axis, "replace")


@lowers("unfold")
def _unfold(site: Site, x: Term, dim: int, _size: int, step: int) -> Term:
    if x.rank == 0:
        return x.expand(site.shape)
    axis = x.axis(dim)
    count, size = site.shape[axis], site.shape[-1]
    places = x.iota(count).reshape([count, 1]) * site.term(step, torch.int64) + x.iota(size)
    windows = _take(x, places, axis).reshape([*x.shape[:axis], count, size, *x.shape[axis + 1 :]])
    return windows.permute([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


def _corner(x: Term, shape: list[Dim]) -> Term:
    for axis, size in enumerate(shape):
        x = x.slice(axis, 0, size)
    return x


@lowers("gather")
def _gather(site: Site, x: Term, dim: int, indices: Term, *_: object) -> Term:
    x, indices = _at_least_a_vector(x), _at_least_a_vector(indices)
    axis = x.axis(dim)
    x = _corner(x, resized(indices.shape, axis, x.shape[axis]))
    return x.sibling(x.graph.gather(x.value, _never_negative(indices, x.shape[axis]).value, axis))


@lowers("scatter.src", "scatter.value", "scatter_add", "scatter_reduce.two")
def _scatter(
    site: Site,
    x: Term,
    dim: int,
    indices: Term,
    source: Scalar,
    reduce: str | None = None,
    include_self: bool = True,
) -> Term:
    if reduce == "mean":
        raise NotImplementedError("it takes a mean")
    x, indices = _at_least_a_vector(x), _at_least_a_vector(indices)
    if product(indices.shape) == 0:
        return x
    axis = x.axis(dim)
    updates = site.term(source)
    updates = _corner(updates, indices.shape) if updates.rank else updates.expand(indices.shape)
    places = _never_negative(indices, x.shape[axis])
    if resized(indices.shape, axis, 0) != resized(x.shape, axis, 0):
        # The indices cover only a corner, so address single elements.
        steps = [x.iota(size).along(i, x.rank) for i, size in enumerate(indices.shape)]
        steps[axis] = places
        places = _linear_index(steps, x.shape).along(0, 1)
        x, axis = x.along(0, 1), 0
    if not include_self:
        neutral = site.term(_neutral(str(reduce), x.dtype)).expand(updates.shape)
        x = _put(x, places, neutral, axis, "replace")
    kind = "add" if site.name == "scatter_add" else _COMBINATIONS.get(str(reduce), "replace")
    return _put(x, places, updates, axis, kind)


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce in ("sum", "prod") or dtype == torch.bool:
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return float("inf" if reduce == "amin" else "-inf")
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


def _linear_index(indices: list[Term], extents: list[Dim]) -> Term:
    """One index into the flattened axes, which is out of range if any of these is."""
    if len(indices) == 1:
        return indices[0].to(torch.int64)
    linear, checks = None, []
    for given, extent in zip(indices, extents, strict=True):
        index, size = given.to(torch.int64), given.size(extent)
        index = (index < 0).choose(index + size, index)
        checks.append((index >= 0) & (index < size))
        linear = index if linear is None else linear * size + index
    assert linear is not None
    return functools.reduce(operator.and_, checks).choose(linear, linear.size(product(extents)))


class _AdvancedIndex:
    """`x[indices]`, as one index along `axis` of `data`, in which the indexed axes are merged."""

    def __init__(self, x: Term, indices: list[Term | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise NotImplementedError("it takes a mask, whose data decides a size")
        axes = list(given)
        # NumPy's rule: indexed axes that are not neighbours come first.
        self.axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        others = [axis for axis in range(x.rank) if axis not in given]
        self.order = others[: self.axis] + axes + others[self.axis :]
        self.ordered = x.permute(self.order)
        self.data = self.ordered.flatten(self.axis, self.axis + len(axes))
        self.places = _linear_index(list(given.values()), [x.shape[axis] for axis in axes])
        shape = self.data.shape
        self.shape = shape[: self.axis] + broadcast_shape([self.places]) + shape[self.axis + 1 :]


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(site: Site, x: Term, indices: list[Term | None]) -> Term:
    index = _AdvancedIndex(x, indices)
    return _take(index.data, index.places, index.axis)


@lowers("index_put")
def _index_put(site: Site, x: Term, indices: list[Term | None], values: Term, adds: bool) -> Term:
    *skipped, mask = indices
    data, chosen, source, _ = site.fakes
    if mask and mask.dtype == torch.bool and not any(skipped) and product(values.shape) == 1:
        _require_sizes(chosen[-1].shape, data.shape[len(skipped) :][: mask.rank])
        value = site.term(values).reshape([])
        mask = mask.reshape([*mask.shape, *[1] * (x.rank - len(skipped) - mask.rank)])
        return mask.choose(x + value if adds else value, x)
    index = _AdvancedIndex(x, indices)
    _require_sizes(source.shape, torch.ops.aten.index(data, chosen).shape, broadcasts=True)
    updates = values.reshape(values.shape[max(values.rank - len(index.shape), 0) :])
    places = index.places.along(index.axis, index.data.rank)
    kind = "add" if adds else "replace"
    written = _put(index.data, places, updates.expand(index.shape), index.axis, kind)
    return written.reshape(index.ordered.shape).permute(inverse(index.order))
