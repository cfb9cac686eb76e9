"""Ops that combine the elements along some axes."""

import torch

from fuseline.torch._lowering.site import Lowered, Site, lowers
from fuseline.torch._lowering.term import Term, product, widened

Dims = list[int] | int | None

_KINDS = {"prod": "product", "amax": "max", "amin": "min"}


def _axes(x: Term, dims: Dims) -> list[int]:
    """No dims at all stand for every axis."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.axis, listed)) if x.rank else []


def _extreme(x: Term, kind: str, axes: list[int]) -> Term:
    return (x.to(torch.uint8) if x.dtype == torch.bool else x).reduce(kind, axes)


@lowers("sum.dim_IntList", "mean.dim", "prod.dim_int", "amax", "amin")
def _reduce(site: Site, x: Term, dims: Dims, *_: object) -> Term:
    kind = _KINDS.get(site.name, site.name)
    if kind in ("min", "max"):
        return _extreme(x, kind, _axes(x, dims))
    dtype = torch.int64 if site.dtype == torch.bool else site.dtype
    return site.term(x).to(dtype).reduce(kind, _axes(x, dims))


@lowers("sum", "mean", "prod", "max", "min")
def _reduce_all(site: Site, x: Term, *_: object) -> Term:
    return _reduce(site, x, None)


@lowers("any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def _truth(site: Site, x: Term, dims: Dims = None, *_: object) -> Term:
    axes = [] if dims == [] else _axes(x, dims)
    return _extreme(x.to(torch.bool), "max" if site.name == "any" else "min", axes).to(torch.bool)


@lowers("var.correction", "var_mean.correction")
def _variance(site: Site, x: Term, dims: Dims, correction: float | None, *_: object) -> Lowered:
    x = x.wide() if x.rank else x.wide().reshape([1])
    axes = _axes(x, dims)
    variance = x.reduce("variance", axes)
    if correction := 1 if correction is None else site.fixed(correction):
        count = x.size(product(x.shape[axis] for axis in axes)).to(x.dtype)
        variance *= count / (count - correction).apply("Max", 0)
    return variance if site.name == "var" else (variance, x.reduce("mean", axes))


def _index_of_extreme(x: Term, axis: int, is_largest: bool) -> Term:
    """The first NaN, or else the first largest or smallest element."""
    if x.dtype == torch.bool:
        x = x.to(torch.uint8)
    if x.dtype.is_floating_point and not is_largest:
        x, is_largest = -x, True  # NaN sorts above every number.
    _, places = x.graph.top_k(x.swap(axis, -1).value, 1, is_largest)
    return x.sibling(places).swap(axis, -1)


@lowers("argmax", "argmin", "max.dim", "min.dim")
def _find_extreme(site: Site, x: Term, dim: int | None, *_: object) -> Lowered:
    if dim is None or x.rank == 0:
        x, dim = x.along(0, 1), 0
    places = _index_of_extreme(x, dim, site.name.endswith("max"))
    if site.name.startswith("arg"):
        return places
    return _extreme(x, site.name, [x.axis(dim)]), places


@lowers("cumsum")
def _cumulative_sum(site: Site, x: Term, dim: int, *_: object) -> Term:
    if x.rank == 0:
        return x
    rows = site.term(x).to(widened(site.dtype)).swap(dim, -1)
    return x.sibling(x.graph.cumulative_sum(rows.value)).swap(dim, -1)
