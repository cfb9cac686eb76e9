"""Norms and softmax, in the one form that the passes know."""

import torch

from fuseline.torch._lowering.site import Lowered, Site, lowers
from fuseline.torch._lowering.term import Term, product


def softmax(x: Term, logarithm: bool = False) -> Term:
    return x.sibling(x.graph.softmax(x.value, logarithm))


@lowers("_softmax", "_log_softmax")
def _softmax(site: Site, x: Term, dim: int, *_: object) -> Term:
    rows = site.term(x if x.rank else x.reshape([1])).swap(dim, -1)
    return softmax(rows, site.name == "_log_softmax").swap(dim, -1)


def _in_one_type(x: Term, *parameters: Term | None) -> Term:
    """A 16-bit tensor may have float32 parameters."""
    return x.wide() if any(p is not None and p.dtype != x.dtype for p in parameters) else x


def _scaled(x: Term, weight: Term | None, bias: Term | None, axis: int) -> Term:
    if weight is not None:
        x *= weight.to(x.dtype).along(axis, x.rank)
    return x if bias is None else x + bias.to(x.dtype).along(axis, x.rank)


def _normalized(site: Site, rows: Term, epsilon: float) -> list[Term]:
    """With the mean and the reciprocal deviation, which only a backward pass usually reads."""
    epsilon, wide, last = site.fixed(epsilon), rows.wide(), [rows.rank - 1]
    return [
        rows.sibling(rows.graph.normalize(rows.value, epsilon, True)),
        wide.reduce("mean", last),
        1 / (wide.reduce("variance", last) + epsilon).apply("Sqrt"),
    ]


@lowers("native_layer_norm")
def _layer_norm(
    site: Site, x: Term, shape: list[int], weight: Term | None, bias: Term | None, epsilon: float
) -> Lowered:
    rows = _in_one_type(x, weight, bias).flatten(x.rank - len(shape), x.rank)
    y, *statistics = _normalized(site, rows, epsilon)
    return _scaled(y, weight, bias, y.rank - 1), *statistics


@lowers("native_group_norm")
def _group_norm(
    site: Site, x: Term, weight: Term | None, bias: Term | None, *options: float
) -> Lowered:
    *_, groups, epsilon = options
    count = site.fixed(groups)
    width = x.shape[1] // count * product(x.shape[2:])
    rows = _in_one_type(x, weight, bias).reshape([x.shape[0], count, width])
    y, *statistics = _normalized(site, rows, epsilon)
    return _scaled(y.reshape(x.shape), weight, bias, 1), *statistics


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    site: Site,
    x: Term,
    weight: Term | None,
    bias: Term | None,
    mean: Term,
    variance: Term,
    _momentum: float,
    epsilon: float,
) -> Lowered:
    x = x.to(torch.promote_types(x.wide().dtype, mean.dtype))
    scale = 1 / (variance.to(x.dtype) + site.term(epsilon, x.dtype)).apply("Sqrt")
    if weight is not None:
        scale *= weight.to(x.dtype)
    return _scaled(x - mean.to(x.dtype).along(1, x.rank), scale, bias, 1), None, None
