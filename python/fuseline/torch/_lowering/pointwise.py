"""Elementwise ops. A formula of several steps is computed in float32 or better, as in PyTorch."""

import math
import operator
from collections.abc import Callable

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fuseline.torch._lowering.site import Lowered, Scalar, Site, lowers
from fuseline.torch._lowering.term import Term, widened


def _operands(site: Site, *operands: Scalar | None) -> list[Term]:
    """In the result's type, unless a number among them needs float32 to keep its value."""
    given = [x for x in operands if x is not None]
    fits = all(_fits(x, site.dtype) for x in given)
    return [site.term(x, site.dtype if fits else widened(site.dtype)) for x in given]


def _fits(x: Scalar, dtype: torch.dtype) -> bool:
    if dtype == widened(dtype):
        return True
    if isinstance(x, Term):
        return x.rank > 0 or x.dtype == dtype
    with unset_fake_temporarily():
        return isinstance(x, int | float) and torch.tensor(x, dtype=dtype, device="cpu").item() == x


def _is(x: Scalar, value: float) -> bool:
    return isinstance(x, int | float) and x == value


def _has_sign_bit(x: Term) -> Term:
    return (x < 0) | (1 / x < 0)


def _truncated(x: Term) -> Term:
    return (x < 0).choose(x.apply("Ceil"), x.apply("Floor"))


@lowers("abs", "neg", "relu", "sqrt", "exp", "log", "erf", "sigmoid", "silu")
@lowers("sin", "cos", "tan", "asin", "acos", "atan")
@lowers("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
def _function(site: Site, x: Term) -> Term:
    return site.term(x).apply(site.name.capitalize())


@lowers("floor", "ceil", "round", "trunc")
def _rounding(site: Site, x: Term) -> Term:
    if not x.dtype.is_floating_point:
        return x
    return _truncated(x) if site.name == "trunc" else x.apply(site.name.capitalize())


_FORMULAS: dict[str, Callable[[Term], Term]] = {
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("Sqrt"),
    "exp2": lambda x: x.like(2).apply("Pow", x),
    "log2": lambda x: x.apply("Log") / math.log(2),
    "log10": lambda x: x.apply("Log") / math.log(10),
    "expm1": lambda x: x.sibling(x.graph.expm1(x.value)),
    "log1p": lambda x: x.sibling(x.graph.log1p(x.value)),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
}


@lowers(*_FORMULAS)
def _formula(site: Site, x: Term) -> Term:
    if site.name in ("log2", "log10"):  # Callers round these, so a whole power must come out whole.
        if site.dtype == torch.float64:
            raise NotImplementedError("Fuseline has it only to the precision of float32")
        return _FORMULAS[site.name](x.to(torch.float64))
    return x if site.dtype == torch.bool else _FORMULAS[site.name](site.term(x).wide())


@lowers("gelu")
def _gelu(site: Site, x: Term, approximate: str) -> Term:
    if approximate == "none":
        return x.apply("Gelu")
    x = x.wide()
    # This is (1 + tanh(u)) / 2, without the cancellation.
    return x * ((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi))).apply("Sigmoid")


@lowers("softplus")
def _softplus(site: Site, x: Term, beta: Scalar, threshold: Scalar) -> Term:
    x = x.wide()
    scale, limit = site.term(beta, x.dtype), site.term(threshold, x.dtype)
    return (x * scale > limit).choose(x, (x * scale).apply("Softplus") / scale)


@lowers("log_sigmoid_forward")
def _log_sigmoid(site: Site, x: Term) -> Lowered:
    return -(-x).apply("Softplus"), None


@lowers("elu")
def _elu(site: Site, x: Term, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Term:
    x = x.wide()
    below = _FORMULAS["expm1"](x * site.term(input_scale, x.dtype)) * site.term(alpha, x.dtype)
    return (x > 0).choose(x, below) * site.term(scale, x.dtype)


@lowers("leaky_relu")
def _leaky_relu(site: Site, x: Term, slope: Scalar) -> Term:
    x, factor = _operands(site, x, slope)
    return (x > 0).choose(x, x * factor)


@lowers("clamp", "clamp.Tensor", "hardtanh")
def _clamp(site: Site, x: Term, low: Scalar | None, high: Scalar | None) -> Term:
    x = site.term(x)
    x = x if low is None else x.apply("Max", site.term(low))
    return x if high is None else x.apply("Min", site.term(high))


@lowers("maximum", "minimum", "clamp_min", "clamp_max", "clamp_min.Tensor", "clamp_max.Tensor")
def _extreme(site: Site, a: Term, b: Scalar) -> Term:
    kind = "Max" if site.name in ("maximum", "clamp_min") else "Min"
    return site.term(a).apply(kind, site.term(b))


@lowers("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")
def _sum(site: Site, a: Scalar, b: Scalar, alpha: Scalar) -> Term:
    if site.dtype == torch.bool:
        return site.term(a) | (site.term(b) & site.term(alpha))
    if _is(alpha, 1):
        x, y = _operands(site, a, b)
    else:
        x, y, factor = (site.term(operand, widened(site.dtype)) for operand in (a, b, alpha))
        y *= factor
    return x + y if site.name == "add" else x - y


@lowers("mul.Tensor", "mul.Scalar")
def _multiply(site: Site, a: Scalar, b: Scalar) -> Term:
    x, y = _operands(site, a, b)
    return x & y if site.dtype == torch.bool else x * y


@lowers("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _divide(site: Site, a: Scalar, b: Scalar, rounding: str | None = None) -> Term:
    if rounding == "floor":
        return _floor_divide(site, a, b)
    x, y = _operands(site, a, b)
    return _truncated(x / y) if rounding and site.dtype.is_floating_point else x / y


@lowers("floor_divide")
def _floor_divide(site: Site, a: Scalar, b: Scalar) -> Term:
    x, y = (site.term(operand, widened(site.dtype)) for operand in (a, b))
    rest = x.apply("Rem", y)
    rounds_up = (~rest.equals(0) & ((rest < 0) ^ (y < 0))).to(x.dtype)
    if not site.dtype.is_floating_point:
        return x / y - rounds_up
    # Rounding x / y may reach the next whole number. This quotient is whole but for its rounding.
    return y.equals(0).choose(x / y, ((x - rest) / y - rounds_up).apply("Round"))


@lowers("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
@lowers("fmod.Tensor", "fmod.Scalar")
def _remainder(site: Site, a: Scalar, b: Scalar) -> Term:
    return site.term(a).apply("Rem" if site.name == "fmod" else "Mod", site.term(b))


_POWERS: dict[float, Callable[[Term], Term]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("Sqrt"),
    -0.5: _FORMULAS["rsqrt"],
    -1: _FORMULAS["reciprocal"],
}


@lowers("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def _power(site: Site, a: Scalar, b: Scalar) -> Term:
    if isinstance(b, int | float) and b in _POWERS:
        return _POWERS[b](site.term(a))
    x, y = _operands(site, a, b)
    return x.apply("Pow", y)


@lowers("atan2")
def _atan2(site: Site, a: Term, b: Term) -> Term:
    y, x = site.term(a).wide(), site.term(b).wide()
    # Zeros and infinities have no quotient.
    slope = abs(y).equals(abs(x)).choose((abs(y) > 0).to(y.dtype), abs(y) / abs(x))
    angle = slope.apply("Atan")
    angle = _has_sign_bit(x).choose(math.pi - angle, angle)
    return _has_sign_bit(y).choose(-angle, angle)


_COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "eq": Term.equals,
    "ne": lambda a, b: ~a.equals(b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


@lowers(*(f"{name}.{kind}" for name in _COMPARISONS for kind in ("Tensor", "Scalar")))
def _compare(site: Site, a: Term, b: Scalar) -> Term:
    # Only the kind of a number counts, so a symbolic one must not be fixed to its value.
    kinds = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    dtype = torch.result_type(*(kinds.get(type(fake), fake) for fake in site.fakes))
    return _COMPARISONS[site.name](site.term(a, dtype), site.term(b, dtype))


@lowers("isnan")
def _is_nan(site: Site, x: Term) -> Term:
    return ~x.equals(x)


@lowers("logical_not", "bitwise_not")
def _invert(site: Site, x: Term) -> Term:
    return ~site.term(x)


@lowers("logical_and", "logical_or", "logical_xor")
@lowers(*(f"bitwise_{op}.{kind}" for op in ("and", "or", "xor") for kind in ("Tensor", "Scalar")))
def _bitwise(site: Site, a: Term, b: Scalar) -> Term:
    return site.term(a).apply(site.name.partition("_")[2].capitalize(), site.term(b))


@lowers("where.self")
def _where(site: Site, condition: Term, a: Term, b: Term) -> Term:
    return condition.to(torch.bool).choose(site.term(a), site.term(b))


@lowers("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(site: Site, x: Term, mask: Term, value: Scalar) -> Term:
    return mask.choose(site.term(value), x)
