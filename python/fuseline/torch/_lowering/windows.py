"""Convolution and pooling."""

from fuseline._native import Window
from fuseline.torch._lowering.site import Lowered, Site, lowers
from fuseline.torch._lowering.term import Term


def _for_each_axis(site: Site, option: list[int], count: int) -> list[int]:
    values: list[int] = site.fixed(option)
    return values * count if len(values) == 1 else values


def _fixed_shape(x: Term, what: str) -> list[int]:
    sizes = [size.constant for size in x.shape]
    if None in sizes:
        raise NotImplementedError(f"the shape of its {what} changes from call to call")
    return [size for size in sizes if size is not None]


@lowers("convolution")
def _convolution(
    site: Site,
    x: Term,
    weights: Term,
    bias: Term | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Term:
    sizes = _fixed_shape(weights, "weights")[2:]
    options = (stride, dilation, padding, output_padding if transposed else [0])
    windows = [
        Window(size, step, spread, pad, pad - extra)
        for size, step, spread, pad, extra in zip(
            sizes, *(_for_each_axis(site, option, len(sizes)) for option in options), strict=True
        )
    ]
    y = x.sibling(x.graph.convolve(x.value, weights.value, windows, site.fixed(groups), transposed))
    return y if bias is None else y + site.term(bias).along(1, y.rank)


def _pool(site: Site, kind: str, x: Term, rounds_up: bool, *options: list[int]) -> Term:
    """`options` are the size, stride, dilation and padding."""
    count = 3 if "3d" in site.name else 2
    windows = [
        Window(size, step, spread, pad, pad + (step - 1) * rounds_up)
        for size, step, spread, pad in zip(
            *(_for_each_axis(site, option or options[0], count) for option in options), strict=True
        )
    ]
    batched = x.reshape([1] * (count + 2 - x.rank) + x.shape)
    y = x.sibling(x.graph.pool(kind, batched.value, windows))
    for axis in range(-count, 0):  # PyTorch drops a window that starts in the padding.
        y = y.slice(y.axis(axis), 0, site.shape[axis])
    return y


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    site: Site,
    x: Term,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    rounds_up: bool,
) -> Lowered:
    return _pool(site, "max", x, rounds_up, size, stride, dilation, padding), None


@lowers("avg_pool2d", "avg_pool3d")
def _average_pool(
    site: Site,
    x: Term,
    size: list[int],
    stride: list[int],
    padding: list[int],
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Term:
    counts_padding = counts_padding and any(site.fixed(padding))
    if divisor is not None or (counts_padding and rounds_up):
        raise NotImplementedError("its divisor is neither the window's size nor its taps inside")
    kind = "padded mean" if counts_padding else "mean"
    return _pool(site, kind, x, rounds_up, size, stride, [1], padding)
