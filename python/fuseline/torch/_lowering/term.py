"""A value of the IR, with the arithmetic that lowerings are written in."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch

from fuseline._native import Dim, Graph, Value

Size: TypeAlias = Dim | int
Operand: TypeAlias = "Term | float"

ELEMENTS = {
    getattr(torch, name): name
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64"),
    )
}


def element_of(dtype: torch.dtype) -> str:
    if dtype not in ELEMENTS:
        raise NotImplementedError(f"Fuseline has no {dtype}")
    return ELEMENTS[dtype]


def product(sizes: Iterable[Size]) -> Dim:
    return functools.reduce(Dim.__mul__, sizes, Dim(1))


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch does the arithmetic of `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def number(graph: Graph, value: float, dtype: torch.dtype) -> Term:
    if isinstance(value, complex):
        raise NotImplementedError("Fuseline has no complex numbers")
    if isinstance(value, int) and not dtype.is_floating_point:
        return Term(graph, graph.size(int(value))).to(dtype)
    return Term(graph, graph.real(element_of(dtype), value))


class Term:
    """Operands of its operators have its element type, which Python's numbers take on.

    PyTorch has checked the shapes, but may spell one size in two ways. So where the IR needs equal
    sizes, the methods reshape one operand to the other's spelling.
    """

    def __init__(self, graph: Graph, value: Value) -> None:
        self.graph = graph
        self.value = value
        self.dtype: torch.dtype = getattr(torch, value.element)
        self.shape = value.shape
        self.rank = len(self.shape)

    def sibling(self, value: Value) -> Term:
        return Term(self.graph, value)

    def like(self, operand: Operand) -> Term:
        return operand if isinstance(operand, Term) else number(self.graph, operand, self.dtype)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def to(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        value = self.value
        if self.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            value = self.graph.cast(value, "int64")  # PyTorch wraps where the IR saturates.
        return self.sibling(self.graph.cast(value, element_of(dtype)))

    def wide(self) -> Term:
        return self.to(widened(self.dtype))

    def apply(self, kind: str, *others: Operand) -> Term:
        """The pointwise op of this name, with NumPy's broadcasting."""
        operands = [self, *map(self.like, others)]
        shape = broadcast_shape(operands)
        values = [operand.spelled_as(shape).value for operand in operands]
        return self.sibling(self.graph.pointwise(kind, values))

    def choose(self, if_true: Operand, if_false: Operand) -> Term:
        typed = if_true if isinstance(if_true, Term) else if_false
        assert isinstance(typed, Term)
        return self.apply("Select", typed.like(if_true), typed.like(if_false))

    def __add__(self, other: Operand) -> Term:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Term:
        """Integers round toward zero."""
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply("Neg")

    def __abs__(self) -> Term:
        return self.apply("Abs")

    def __lt__(self, other: Operand) -> Term:
        return self.apply("Less", other)

    def __le__(self, other: Operand) -> Term:
        return self.apply("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Term:
        return self.like(other) <= self

    def __and__(self, other: Operand) -> Term:
        return self.apply("And", other)

    def __or__(self, other: Operand) -> Term:
        return self.apply("Or", other)

    def __xor__(self, other: Operand) -> Term:
        return self.apply("Xor", other)

    def __invert__(self) -> Term:
        return self.apply("Not" if self.dtype == torch.bool else "Complement")

    def equals(self, other: Operand) -> Term:
        return self.apply("Equal", other)

    def is_minus_infinity(self) -> Term:
        return self.equals(-math.inf)

    def reshape(self, shape: Sequence[Size]) -> Term:
        return self.sibling(self.graph.reshape(self.value, shape))

    def flatten(self, start: int, stop: int) -> Term:
        """Merges the axes from `start` up to `stop` into one."""
        shape = self.shape
        return self.reshape([*shape[:start], product(shape[start:stop]), *shape[stop:]])

    def along(self, axis: int, rank: int) -> Term:
        """All elements on one of `rank` axes."""
        return self.reshape([product(self.shape) if i == axis else 1 for i in range(rank)])

    def spelled_as(self, shape: Sequence[Dim]) -> Term:
        """With the sizes of `shape`, which it broadcasts to, on the axes that are not of size 1."""
        wanted = shape[len(shape) - self.rank :]
        spelled = [own if own == 1 else size for own, size in zip(self.shape, wanted, strict=True)]
        return self if spelled == self.shape else self.reshape(spelled)

    def expand(self, shape: Sequence[Dim]) -> Term:
        return self.sibling(self.graph.broadcast(self.spelled_as(shape).value, shape))

    def permute(self, order: Sequence[int]) -> Term:
        return self.sibling(self.graph.transpose(self.value, order))

    def swap(self, a: int, b: int) -> Term:
        a, b = self.axis(a), self.axis(b)
        return self.permute([{a: b, b: a}.get(i, i) for i in range(self.rank)])

    def slice(self, axis: int, start: Size, size: Size, step: int = 1) -> Term:
        return self.sibling(self.graph.slice(self.value, axis, start, size, step))

    def reduce(self, kind: str, axes: Sequence[int]) -> Term:
        """The axes stay, with size 1."""
        return self.sibling(self.graph.reduce(kind, self.value, axes)) if axes else self

    def size(self, size: Size) -> Term:
        """An int64 scalar."""
        return self.sibling(self.graph.size(size))

    def iota(self, size: Size) -> Term:
        return self.sibling(self.graph.iota(size))


def broadcast_shape(operands: Sequence[Term]) -> list[Dim]:
    shape = [Dim(1)] * max(operand.rank for operand in operands)
    for operand in operands:
        for axis, size in enumerate(operand.shape, len(shape) - operand.rank):
            if shape[axis] == 1:
                shape[axis] = size
    return shape


def resized(shape: Sequence[Dim], axis: int, size: Size) -> list[Dim]:
    return [*shape[:axis], Dim(0) + size, *shape[axis + 1 :]]


def concat(parts: Sequence[Term], axis: int) -> Term:
    first = parts[0]
    filled = [part for part in parts if part.shape[axis] != 0] or [first]
    values = [part.reshape(resized(first.shape, axis, part.shape[axis])).value for part in filled]
    return first.sibling(first.graph.concat(values, axis))
