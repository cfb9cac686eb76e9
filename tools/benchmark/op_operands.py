"""What the cases of `op_sweep` are made of.

A case is a function of a matrix, from which it makes the operands of its node.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Node:
    """`pytorch` takes the operands that are tensors, and returns the node's first result.

    A tensor is an input of the model, and a parameter a constant. So is a list, an integer or an
    array, and a real, which takes the matrix's type. None leaves an optional operand out.
    """

    pytorch: Callable[..., Tensor]
    operands: tuple[Any, ...]
    attributes: dict[str, Any]


Case = Callable[[Tensor], Node]


def node(pytorch: Callable[..., Tensor], *operands: object, **attributes: object) -> Node:
    return Node(pytorch, operands, attributes)


def of(pytorch: Callable[..., Tensor], *makers: object, **attributes: object) -> Case:
    """Each maker is a function of the matrix, or the operand itself. By default the matrix."""

    def case(x: Tensor) -> Node:
        operands = (make(x) if callable(make) else make for make in makers or [same])
        return node(pytorch, *operands, **attributes)

    return case


def same(x: Tensor) -> Tensor:
    return x


def other(x: Tensor) -> Tensor:
    return x.flip(0, 1)


def positive(x: Tensor) -> Tensor:
    return x.abs() + 1


def truths(x: Tensor) -> Tensor:
    return x > 0


def other_truths(x: Tensor) -> Tensor:
    return other(x) > 0


def integers(x: Tensor) -> Tensor:
    return (x * 256).int()


def small_counts(x: Tensor) -> Tensor:
    return (other(x) * 16).abs().to(torch.uint8) + 1


def first_row(x: Tensor) -> Tensor:
    return x[0]


def first_column(x: Tensor) -> Tensor:
    return x[:, 0]


def columns(x: Tensor) -> Tensor:
    """An index into its row for each element."""
    return torch.randint(x.shape[1], x.shape, device=x.device)


def rows(x: Tensor) -> Tensor:
    """An index of a row for each row."""
    return torch.randint(len(x), x.shape[:1], device=x.device)


def labels(x: Tensor) -> Tensor:
    return columns(x)[:, 0]


def signals(x: Tensor) -> Tensor:
    """Each row as one channel of a signal."""
    return x[None]


def planes(x: Tensor) -> Tensor:
    """Each row as one channel of an image."""
    return x.unflatten(1, (math.gcd(x.shape[1], 1 << x.shape[1].bit_length() // 2), -1))[None]


def tokens(x: Tensor, most: int | None = None) -> Tensor:
    """Each row as a sequence of vectors."""
    return x.unflatten(1, (-1, min(x.shape[1], 64)))[:, :most]


def frames(x: Tensor, most: int) -> Tensor:
    """Long rows cut to `most` values."""
    return x.reshape(-1, min(x.shape[1], most))


def weight(x: Tensor, *shape: int) -> nn.Parameter:
    values = torch.randn(shape, device=x.device, dtype=x.dtype) / math.prod(shape[1:]) ** 0.5
    return nn.Parameter(values, requires_grad=False)


def row_weight(x: Tensor) -> Tensor:
    return weight(x, x.shape[1])


def channel_weight(x: Tensor) -> Tensor:
    return weight(x, len(x))


def copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def blocks(x: Tensor) -> Tensor:
    return planes(x).repeat(1, 1, 2, 2)


def pairs(x: Tensor) -> Tensor:
    return tokens(x).repeat(1, 1, 2)


def few_rows(x: Tensor) -> Tensor:
    return x[:64]


def matrices(x: Tensor) -> Tensor:
    side = min(math.isqrt(x.shape[1]), 128)
    squares = x[:, : x.shape[1] // side**2 * side**2].reshape(-1, side, side).float()
    return squares / 4 + torch.eye(side, device=x.device)


def filters(*shape: int) -> Callable[[Tensor], Tensor]:
    return lambda x: weight(x, *shape)


def images(x: Tensor) -> Tensor:
    """Each row as an image of up to 16 channels."""
    channels = math.gcd(x.shape[1], 16)
    return planes(x.reshape(len(x) * channels, -1))[0].unflatten(0, (-1, channels))


def image_filters(x: Tensor) -> Tensor:
    return weight(x, *[math.gcd(x.shape[1], 16)] * 2, 3, 3)


def grid(x: Tensor) -> Tensor:
    return torch.rand(1, *planes(x).shape[2:], 2, device=x.device, dtype=x.dtype) * 2 - 1


def boxes(x: Tensor, count: int, side: float) -> Tensor:
    corners = torch.rand(count, 2, 2, device=x.device) * side / 2
    return corners.cumsum(1).flatten(1)
