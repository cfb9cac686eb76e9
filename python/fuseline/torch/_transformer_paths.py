"""What the fast paths of torch.nn's transformer compute, in ops that can be traced."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo.variables import UserFunctionVariable
from torch.nn import functional

_KEY_PADDING_MASK = 1


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fast path of nn.MultiheadAttention. It takes any mask for a boolean one."""
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip(
            (query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True
        )
    )
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return y, y.new_empty(0)
    return y, weights.mean(1) if average_attn_weights else weights


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of nn.TransformerEncoderLayer. `rest` is as in the op's schema."""
    in_weight, in_bias, out_weight, out_bias, uses_gelu, norms_first, epsilon = rest[:7]
    first_norm, second_norm, up, down = (rest[i : i + 2] for i in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activate = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activate(functional.linear(x, *up)), *down)

    for part, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + part(functional.layer_norm(x, [width], *norm, epsilon))
        else:
            x = functional.layer_norm(x + part(x), [width], *norm, epsilon)
    is_autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast else x


def _as_if_nested(
    y: Tensor,
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Untraced, the encoder drops tokens that pad on the right, and puts zeros in their place."""
    if (
        src_key_padding_mask is None
        or mask is not None
        or src.ndim != 3
        or not getattr(encoder, "use_nested_tensor", False)
        or not torch.backends.mha.get_fastpath_enabled()
        or encoder.layers[0].training
        or torch.is_autocast_enabled()
    ):
        return y
    pads = src_key_padding_mask.bool()
    is_dropped = pads & (pads[:, :-1] <= pads[:, 1:]).all()
    zeros = y.new_zeros(1, 1, y.shape[2])
    return torch.where(is_dropped[..., None], encoder.norm(zeros) if encoder.norm else zeros, y)


@contextlib.contextmanager
def encoders_as_if_nested() -> Iterator[None]:
    """While Dynamo traces, it passes the result of each nn.TransformerEncoder through the above."""
    call = UserFunctionVariable.call_function

    def call_and_amend(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        result = call(function, tracer, args, kwargs)
        if function.fn is not nn.TransformerEncoder.forward:
            return result
        amend = UserFunctionVariable(_as_if_nested)
        return call(amend, tracer, [result, *function.self_args(), *args], kwargs)

    with mock.patch.object(UserFunctionVariable, "call_function", call_and_amend):
        yield
