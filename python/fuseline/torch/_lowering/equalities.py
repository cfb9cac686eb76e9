"""What a trace's guards say of its sizes, where PyTorch has not acted on it.

PyTorch replaces a symbol by an equal one, but by nothing that holds a quotient. So after
`x.view(n // 32, 32)` it has several spellings of one size, across which the IR fuses nothing.
"""

from collections.abc import Collection

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Max, Mod


class Equalities:
    """A symbol that is a multiple of some number becomes that many times a new one."""

    def __init__(self, environment: ShapeEnv | None, symbols: Collection[sympy.Symbol]) -> None:
        """Only facts about `symbols`, which are never negative, are used."""
        # For each new symbol: the one of the trace that it is a fraction of, and the divisor.
        self.fractions: dict[sympy.Symbol, tuple[sympy.Symbol, int]] = {}
        self._solutions: dict[sympy.Expr, sympy.Expr] = {}
        if environment is None:
            return
        for equation in (x.expr for x in environment.guards if isinstance(x.expr, sympy.Eq)):
            zero = environment.replace(equation.lhs - equation.rhs)
            if zero.free_symbols <= {*symbols} and zero.is_integer:
                self._learn(self.apply(zero))

    def apply(self, size: sympy.Expr) -> sympy.Expr:
        return size.xreplace(self._solutions)

    def _learn(self, zero: sympy.Expr) -> None:
        for quotient in zero.atoms(FloorDiv, Mod):
            symbol, divisor = quotient.args
            if symbol.is_Symbol and divisor.is_Integer and divisor > 1:
                remainder = quotient if isinstance(quotient, Mod) else symbol - divisor * quotient
                if _is_multiple(zero, remainder):
                    self._divide(symbol, int(divisor))
                    return
        for greatest in zero.atoms(Max):  # As where tensors are expanded to the largest of them.
            if equal := [x for x in greatest.args if _is_multiple(zero, greatest - x)]:
                self._solve(greatest, equal[0])
                return
        inner = {symbol for part in zero.atoms(sympy.Function) for symbol in part.free_symbols}
        for symbol in sorted(zero.free_symbols - inner, key=str):
            rest, term = zero.expand().as_independent(symbol, as_Add=True)
            factor = term / symbol
            if factor.is_Integer and _is_whole(solution := (-rest / factor).expand()):
                self._solve(symbol, solution)
                return

    def _divide(self, symbol: sympy.Symbol, divisor: int) -> None:
        whole, earlier = self.fractions.get(symbol, (symbol, 1))
        fraction = sympy.Symbol(f"{whole}_{earlier * divisor}", integer=True, nonnegative=True)
        self.fractions[fraction] = whole, earlier * divisor
        self._solve(symbol, divisor * fraction)

    def _solve(self, size: sympy.Expr, solution: sympy.Expr) -> None:
        known = {size: solution}
        self._solutions = {key: x.xreplace(known) for key, x in self._solutions.items()} | known


def _is_multiple(a: sympy.Expr, b: sympy.Expr) -> bool:
    """Whether `a` is `b` times a number other than 0."""
    first, second = (x.expand().as_content_primitive()[1] for x in (a, b))
    return first in (second, -second)


def _is_whole(size: sympy.Expr) -> bool:
    """Whether it is a polynomial with natural numbers for coefficients."""
    return all(x.is_Integer and x >= 0 for x in size.as_coefficients_dict().values())
