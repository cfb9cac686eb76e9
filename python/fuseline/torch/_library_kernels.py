"""cuEquivariance's triangle kernels, which structure models call, are traced as their formulas.

They then fuse with the norms, gates and residuals around them, like the same work in plain PyTorch.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import exc
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import SkipFunctionVariable, UserFunctionVariable, VariableTracker
from torch.nn import functional

_PACKAGE = "cuequivariance_torch"
_MASKED_SCORE = -1e9
_EQUATIONS = {"outgoing": "...ikd,...jkd->...ijd", "incoming": "...kid,...kjd->...ijd"}


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    scaled = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = (scaled @ k.transpose(-1, -2)).float() + bias.float()
    if mask is not None:
        scores = torch.where(mask.bool(), scores, _MASKED_SCORE)
    result = scores.softmax(-1).to(v.dtype) @ v
    return result[(None,) * (5 - result.ndim)]


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    *,
    p_in_weight: Tensor,
    g_in_weight: Tensor,
    p_out_weight: Tensor,
    g_out_weight: Tensor,
    p_in_bias: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    z = _normalize(x, norm_in_weight, norm_in_bias, eps)
    gated = _project(z, p_in_weight, p_in_bias) * _project(z, g_in_weight, g_in_bias).sigmoid()
    if mask is not None:
        gated = gated * mask[..., None].to(gated.dtype)
    sums = torch.einsum(_EQUATIONS[direction], *gated.chunk(2, -1))
    y = _project(_normalize(sums, norm_out_weight, norm_out_bias, eps), p_out_weight, p_out_bias)
    return y * _project(z, g_out_weight, g_out_bias).sigmoid()


def _typed(weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if weight is None else weight.to(dtype)


def _normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    affine = _typed(weight, wide), _typed(bias, wide)
    return functional.layer_norm(x.to(wide), x.shape[-1:], *affine, eps).to(x.dtype)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), _typed(bias, x.dtype))


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    formula.__name__: formula for formula in (triangle_attention, triangle_multiplicative_update)
}


def _formula_for(function: Any) -> Callable[..., Tensor] | None:
    is_kernel = (function.__module__ or "").partition(".")[0] == _PACKAGE
    return _FORMULAS.get(function.__name__) if is_kernel else None


def _hides_a_kernel(function: Any) -> bool:
    """Models put `torch.compiler.disable` on the function that calls one, for Inductor's sake."""
    hidden = getattr(function, "_torchdynamo_orig_callable", None)
    return inspect.isfunction(hidden) and not _FORMULAS.keys().isdisjoint(hidden.__code__.co_names)


@contextlib.contextmanager
def library_kernels_as_formulas() -> Iterator[None]:
    call_plain, call_hidden = UserFunctionVariable.call_function, SkipFunctionVariable.call_function

    def call_formula(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if formula := _formula_for(function.fn):
            try:
                inspect.signature(formula).bind(*args, **kwargs)
            except TypeError as error:
                why = f"a call of {formula.__name__} {error}"
                exc.unimplemented(gb_type=why, context="", explanation="", hints=[])
            function = UserFunctionVariable(formula)
        return call_plain(function, tracer, args, kwargs)

    def call_revealed(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if not (function.source and _hides_a_kernel(function.value)):
            return call_hidden(function, tracer, args, kwargs)
        source = AttrSource(function.source, "_torchdynamo_orig_callable")
        revealed = VariableTracker.build(tracer, function.value._torchdynamo_orig_callable, source)
        return revealed.call_function(tracer, args, kwargs)

    with (
        mock.patch.object(UserFunctionVariable, "call_function", call_formula),
        mock.patch.object(SkipFunctionVariable, "call_function", call_revealed),
    ):
        yield
