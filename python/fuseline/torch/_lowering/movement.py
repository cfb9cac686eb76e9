"""Ops that move elements, or only name them anew. The IR has no strides, so neither matter here."""

from typing import TypeAlias

import torch

from fuseline._native import Dim
from fuseline.torch._lowering.site import Lowered, Scalar, Site, lowers
from fuseline.torch._lowering.term import Term, concat, resized

Integer: TypeAlias = int | torch.SymInt


@lowers("view", "_unsafe_view", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze")
@lowers("alias", "detach", "clone", "lift_fresh_copy", "_to_copy", "prims::convert_element_type")
def _same_elements(site: Site, x: Term, *_: object) -> Term:
    return x


@lowers("expand")
def _expand(site: Site, x: Term, *_: object) -> Term:
    return x.expand(site.shape)


@lowers("copy")
def _copy(site: Site, _target: Term, source: Term, *_: object) -> Term:
    return (
        site.term(source)
        .reshape(source.shape[max(source.rank - len(site.shape), 0) :])
        .expand(site.shape)
    )


@lowers("permute")
def _permute(site: Site, x: Term, order: list[int]) -> Term:
    return x.permute([x.axis(dim) for dim in order])


@lowers("transpose.int", "t")
def _transpose(site: Site, x: Term, a: int = 0, b: int = -1) -> Term:
    return x.swap(a, b)


def _position(site: Site, index: Integer | None, extent: Integer) -> Dim:
    """Python's reading of a slice's start. PyTorch has already guarded on these comparisons."""
    if index is None or index < -extent:
        return Dim(0)
    return site.sizes(index + extent if index < 0 else index if index <= extent else extent)


@lowers("slice.Tensor")
def _slice(site: Site, x: Term, dim: int, start: Integer | None, _: object, step: int) -> Term:
    axis = x.axis(dim)
    size = site.shape[axis]
    first = 0 if size == 0 else _position(site, start, site.fakes[0].shape[axis])
    return x.slice(axis, first, size, site.fixed(step))


@lowers("select.int")
def _select(site: Site, x: Term, dim: int, index: Integer) -> Term:
    return x.slice(x.axis(dim), _position(site, index, site.fakes[0].shape[dim]), 1)


@lowers("split.Tensor", "split_with_sizes")
def _split(site: Site, x: Term, _sizes: object, dim: int) -> Lowered:
    axis, start = x.axis(dim), Dim(0)
    parts = []
    for fake in site.result:
        size = site.sizes.shape_of(fake)[axis]
        parts.append(x.slice(axis, start, size))
        start += size
    return parts


@lowers("unbind.int")
def _unbind(site: Site, x: Term, dim: int) -> Lowered:
    return [x.slice(x.axis(dim), i, 1) for i in range(len(site.result))]


@lowers("flip")
def _flip(site: Site, x: Term, dims: list[int]) -> Term:
    for axis in map(x.axis, dims if x.rank else ()):
        if x.shape[axis] != 0:
            x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("cat")
def _cat(site: Site, parts: list[Term], dim: int) -> Term:
    # An empty vector may stand among parts of any rank.
    rank = len(site.shape)
    return concat([site.term(part) for part in parts if part.rank == rank], dim % rank)


@lowers("repeat")
def _repeat(site: Site, x: Term, counts: list[Integer]) -> Term:
    shape = [Dim(1)] * (len(counts) - x.rank) + x.shape
    tiles = zip(map(site.sizes, counts), shape, strict=True)
    spread = x.reshape([size for own in shape for size in (1, own)])
    return spread.expand([size for tile in tiles for size in tile])


@lowers("constant_pad_nd")
def _pad(site: Site, x: Term, pads: list[Integer], value: Scalar) -> Term:
    for axis, before, after in zip(range(x.rank)[::-1], pads[::2], pads[1::2], strict=False):
        low, high = site.sizes(before), site.sizes(after)
        if before < 0:
            x, low = x.slice(axis, low * -1, x.shape[axis] + low), Dim(0)
        if after < 0:
            x, high = x.slice(axis, 0, x.shape[axis] + high), Dim(0)
        first, last = (site.term(value).expand(resized(x.shape, axis, n)) for n in (low, high))
        x = concat([first, x, last], axis)
    return x


def _spliced(x: Term, part: Term, axis: int, start: Dim) -> Term:
    stop = start + part.shape[axis]
    after = x.slice(axis, stop, x.shape[axis] - stop)
    return concat([x.slice(axis, 0, start), part.to(x.dtype), after], axis)


@lowers("slice_scatter")
def _slice_scatter(
    site: Site, x: Term, part: Term, dim: int, start: Integer | None, _: object, step: int
) -> Term:
    axis = x.axis(dim)
    first = _position(site, start, site.fakes[0].shape[axis])
    if step == 1:
        return _spliced(x, part, axis, first)
    places = x.iota(part.shape[axis]) * site.term(step, torch.int64) + x.size(first)
    updates = site.term(part).reshape(resized(x.shape, axis, part.shape[axis]))
    indices = places.along(axis, x.rank)
    return x.sibling(x.graph.scatter(x.value, indices.value, updates.value, axis, "replace"))


@lowers("select_scatter")
def _select_scatter(site: Site, x: Term, part: Term, dim: int, index: Integer) -> Term:
    axis = x.axis(dim)
    first = _position(site, index, site.fakes[0].shape[axis])
    return _spliced(x, part.reshape(resized(x.shape, axis, 1)), axis, first)
