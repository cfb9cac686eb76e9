"""PyTorch's symbolic sizes as Fuseline's."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_or_false
from torch.utils._sympy import functions

from fuseline._native import Dim
from fuseline.torch._lowering.equalities import Equalities

# Gives a symbol of the IR from a value of the trace. One that may be negative is the difference of
# two that are not.
Part = Callable[[Any], int]


def positive_part(value: int) -> int:
    return max(value, 0)


def negative_part(value: int) -> int:
    return max(-value, 0)


def _fraction(divisor: int) -> Part:
    def fraction(value: int) -> int:
        return value // divisor

    return fraction


_FOLDS: Mapping[type, Callable[[Dim, Dim], Dim]] = {
    sympy.Add: Dim.__add__,
    sympy.Mul: Dim.__mul__,
    functions.FloorDiv: Dim.__floordiv__,
    functions.CleanDiv: Dim.__floordiv__,
    **dict.fromkeys((sympy.Min, functions.Min), Dim.min),
    **dict.fromkeys((sympy.Max, functions.Max), Dim.max),
    **dict.fromkeys((sympy.Mod, functions.Mod, functions.PythonMod), lambda a, b: a - a // b * b),
}


class Sizes:
    """Converts the sizes of one graph, and remembers the symbols that its calls must give."""

    def __init__(
        self, sources: Mapping[sympy.Symbol, torch.fx.Node], equalities: Equalities
    ) -> None:
        self._sources = sources
        self._equalities = equalities
        self.used: dict[str, tuple[torch.fx.Node, Part | None]] = {}

    def __call__(self, size: int | torch.SymInt) -> Dim:
        if isinstance(size, int):
            return Dim(size)
        if not isinstance(size, torch.SymInt):
            raise NotImplementedError("it takes a size from a tensor")
        return self._convert(self._equalities.apply(size.node.expr), size.node.shape_env)

    def measure(self, source: torch.fx.Node, part: Part) -> Dim:
        """A symbol of its own, for which each call applies `part` to the value of `source`."""
        name = f"{source.name}_{part.__name__}"
        self.used[name] = source, part
        return Dim.symbol(name)

    def shape_of(self, tensor: torch.Tensor) -> list[Dim]:
        """An axis that is empty or broadcasts in the trace is guarded to do so in every call."""

        def extent(size: int | torch.SymInt) -> Dim:
            if isinstance(size, torch.SymInt) and size.node.hint in (0, 1):
                return Dim(size.node.hint) if guard_or_false(size == size.node.hint) else self(size)
            return self(size)

        return [extent(size) for size in tensor.shape]

    def _convert(self, expression: sympy.Expr, environment: ShapeEnv) -> Dim:
        def convert(part: sympy.Expr) -> Dim:
            return self._convert(part, environment)

        if expression.is_Integer:
            return Dim(int(expression))
        if expression.is_Symbol:
            return self._symbol(expression, environment)
        if isinstance(expression, functions.Min) and len(expression.args) == 2:
            for least, other in itertools.permutations(expression.args):
                if environment.bound_sympy(other - least).lower >= 0:  # By the trace's guards.
                    return convert(least)
        if fold := _FOLDS.get(type(expression)):
            return functools.reduce(fold, map(convert, expression.args))
        if isinstance(expression, (sympy.Pow, functions.PowByNatural)):
            base, exponent = expression.args
            if exponent.is_Integer and exponent > 0:
                return functools.reduce(Dim.__mul__, [convert(base)] * int(exponent))
        if isinstance(expression, (functions.FloorToInt, functions.CeilToInt)):
            [quotient] = expression.args
            if isinstance(quotient, functions.IntTrueDiv):
                a, b = map(convert, quotient.args)
                is_floor = isinstance(expression, functions.FloorToInt)
                return a // b if is_floor else a * -1 // b * -1
        raise NotImplementedError(f"Fuseline cannot compute the size {expression}")

    def _symbol(self, symbol: sympy.Symbol, environment: ShapeEnv) -> Dim:
        if symbol in self._equalities.fractions:
            whole, divisor = self._equalities.fractions[symbol]
            self.used[symbol.name] = self._sources[whole], _fraction(divisor)
            return Dim.symbol(symbol.name)
        if symbol not in self._sources:
            raise NotImplementedError("its sizes depend on data")
        source = self._sources[symbol]
        if environment.bound_sympy(symbol).lower >= 0:
            self.used[symbol.name] = source, None
            return Dim.symbol(symbol.name)
        self.used[f"{symbol}+"] = source, positive_part
        self.used[f"{symbol}-"] = source, negative_part
        return Dim.symbol(f"{symbol}+") - Dim.symbol(f"{symbol}-")
