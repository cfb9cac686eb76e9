"""Ops that make a tensor from numbers."""

import torch

from fuseline.torch._lowering.site import Scalar, Site, lowers
from fuseline.torch._lowering.term import Term, widened


@lowers("scalar_tensor")
def _scalar(site: Site, value: Scalar, *_: object) -> Term:
    return site.term(value)


@lowers("full", "full_like", "fill.Scalar", "fill.Tensor")
def _full(site: Site, _like: object, value: Scalar, *_: object) -> Term:
    return site.term(value).expand(site.shape)


@lowers("new_full")
def _new_full(site: Site, _like: Term, _shape: object, value: Scalar, *_: object) -> Term:
    return site.term(value).expand(site.shape)


@lowers("ones", "ones_like", "new_ones")
def _ones(site: Site, *_: object) -> Term:
    return site.term(1).expand(site.shape)


@lowers("zeros", "zeros_like", "new_zeros")
@lowers("empty.memory_format", "empty_like", "new_empty", "empty_strided", "empty_permuted")
def _zeros(site: Site, *_: object) -> Term:
    return site.term(0).expand(site.shape)


def _progression(site: Site, start: Scalar, step: Scalar) -> Term:
    is_whole = all(isinstance(x, int | torch.SymInt) for x in (start, step))
    dtype = torch.int64 if is_whole or not site.dtype.is_floating_point else torch.float64
    steps = Term(site.graph, site.graph.iota(site.shape[0])).to(dtype)
    if not (isinstance(step, int) and step == 1):
        steps *= site.term(step, dtype)
    return steps if isinstance(start, int) and start == 0 else steps + site.term(start, dtype)


@lowers("linspace")
def _linspace(site: Site, start: Scalar, end: Scalar, *_: object) -> Term:
    """Each half is counted from its own end, as in PyTorch."""
    if not site.dtype.is_floating_point:
        raise NotImplementedError("it rounds its steps to integers")
    first, last = (site.term(x, widened(site.dtype)) for x in (start, end))
    count = site.shape[0]
    steps, places = first.size((count - 1).max(1)).to(first.dtype), first.iota(count)
    step, done = (last - first) / steps, places.to(first.dtype)
    is_early = places < first.size((count // 2).max(1))
    return is_early.choose(first + step * done, last - step * (steps - done))


@lowers("arange")
def _arange(site: Site, *_: object) -> Term:
    return _progression(site, 0, 1)


@lowers("arange.start")
def _arange_from(site: Site, start: Scalar, *_: object) -> Term:
    return _progression(site, start, 1)


@lowers("arange.start_step", "prims::iota")
def _arange_by(site: Site, first: Scalar, second: Scalar, step: Scalar, *_: object) -> Term:
    return _progression(site, second if site.name == "iota" else first, step)
