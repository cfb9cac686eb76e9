"""The cases of `op_sweep` that are quantized or whole layers, which PyTorch runs as several ops.

Where PyTorch has no kernel for bytes, it computes on them as reals.
"""

import functools
import math

import numpy as np
import torch
from op_operands import Case, Node, few_rows, images, integers, node, other, rows, tokens, weight
from torch import Tensor, nn
from torch.nn import functional as f

STEP = 1 / 256  # The scale of every quantized operand.
_SCALE = np.float32(STEP)
_ZERO = np.int8(0)
_MOST_TOKENS = 1024


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The steps from 0 to 255, as reals, with their scale and their zero."""
    low, high = x.float().aminmax()
    scale = (high.clamp(min=0) - low.clamp(max=0)) / 255
    zero = -(low.clamp(max=0) / scale).round()
    return ((x / scale).round() + zero).clamp(0, 255), scale, zero


def attend(*operands: Tensor, is_causal: bool = False) -> Tensor:
    """Batches and heads are two axes of PyTorch's grid, which holds 65,535 along each."""
    heads = math.gcd(len(operands[0]), 16)
    split = (x.unflatten(0, (-1, heads)) for x in operands)
    return f.scaled_dot_product_attention(*split, is_causal=is_causal)


def _constant(x: Tensor) -> nn.Parameter:
    return nn.Parameter(x, requires_grad=False)


def _byte_weight(x: Tensor, *shape: int) -> nn.Parameter:
    return _constant(torch.randint(-32, 32, shape, device=x.device, dtype=torch.int8))


def _byte_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """In the multiples that PyTorch's kernel needs. It also gets the layout that suits it."""
    left = integers(f.pad(x, (0, -x.shape[1] % 32, 0, max(32 - len(x), 0)))).char()
    return left, few_rows(left).clone().T


def _requantize(sums: Tensor, step: float) -> Tensor:
    return (sums * (STEP * STEP / step)).round().clamp(-128, 127).char()


def _multiply_bytes(x: Tensor) -> Node:
    left, right = _byte_factors(x)
    return node(lambda left, _: torch._int_mm(left, right), left, right)


def _multiply_to_reals(x: Tensor) -> Node:
    left, right = _byte_factors(x)
    return node(lambda left, _: torch._int_mm(left, right) * STEP**2, left, right, _SCALE, _SCALE)


def _multiply_to_bytes(x: Tensor) -> Node:
    left, right = _byte_factors(x)
    step = STEP * x.shape[1] / 128
    return node(
        lambda left, _: _requantize(torch._int_mm(left, right), step),
        *(left, _SCALE, _ZERO, right, _SCALE, _ZERO, np.float32(step), _ZERO),
    )


def _multiply_dynamically(x: Tensor) -> Node:
    left, right = _byte_factors(x)
    sums = right.sum(0)

    def pytorch(reals: Tensor, _: Tensor) -> Tensor:
        steps, scale, zero = quantize_dynamically(reals)
        return (torch._int_mm((steps - 128).char(), right) + (128 - zero) * sums) * (scale * STEP)

    return node(pytorch, left.float(), _constant(right), _SCALE)


def _byte_convolution(x: Tensor) -> tuple[Tensor, Tensor]:
    pixels = integers(images(x)).char()
    return pixels, _byte_weight(x, pixels.shape[1], pixels.shape[1], 3, 3)


def _sum_windows(pixels: Tensor, filters: Tensor) -> Tensor:
    return f.conv2d(pixels.float(), filters.float(), padding=1)


def _convolve_bytes(x: Tensor) -> Node:
    return node(lambda *y: _sum_windows(*y).int(), *_byte_convolution(x), pads=[1] * 4)


def _convolve_to_bytes(x: Tensor) -> Node:
    pixels, filters = _byte_convolution(x)
    return node(
        lambda *y: _requantize(_sum_windows(*y), STEP / 16),
        *(pixels, _SCALE, _ZERO, filters, _SCALE, _ZERO, _SCALE / 16, _ZERO),
        pads=[1] * 4,
    )


def _nibbles(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` rows as wide as those of `x`, in blocks of 32 values of 4 bits, and their scales."""
    shape = (count, -(-x.shape[1] // 32))
    packed = torch.randint(256, (*shape, 16), device=x.device, dtype=torch.uint8)
    return _constant(packed), _constant(x.new_full(shape, STEP))


def _unpack(packed: Tensor, scales: Tensor) -> Tensor:
    steps = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, 32)
    return ((steps.to(scales.dtype) - 8) * scales[..., None]).flatten(1)


def _multiply_by_nibbles(x: Tensor) -> Node:
    """Both sides unpack the weights ahead of the call."""
    packed, scales = _nibbles(x, len(few_rows(x)))
    reals = _unpack(packed, scales)[:, : x.shape[1]].contiguous()
    return node(
        lambda x, *_: f.linear(x, reals.to(x.dtype)),
        *(x, packed, scales),
        K=x.shape[1],
        N=len(reals),
        block_size=32,
    )


def _gather_nibbles(x: Tensor) -> Node:
    packed, scales = _nibbles(x, len(x))
    return node(
        lambda packed, i, scales: _unpack(packed[i], scales[i]),
        *(_constant(packed.flatten(1)), rows(x), scales),
        block_size=32,
    )


def _quantized_lstm(x: Tensor) -> Node:
    steps = tokens(x, _MOST_TOKENS).transpose(0, 1).float()
    width = steps.shape[2]
    weights = [_byte_weight(x, 1, width, 4 * width) for _ in range(2)]

    @functools.cache
    def layer(dtype: torch.dtype) -> nn.Module:
        made = nn.LSTM(width, width, bias=False, device=x.device, dtype=dtype)
        for own, given in zip(made.parameters(), weights, strict=True):
            own.copy_(given[0].T.unflatten(0, (4, -1))[[0, 2, 3, 1]].flatten(0, 1) * STEP)
        return made

    return node(
        lambda x, *_: layer(x.dtype)(x)[0],
        *(steps, *weights, *[None] * 5, *[_SCALE[None], _ZERO[None]] * 2),
        hidden_size=width,
    )


def _attend_to_itself(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return attend(*f.linear(x, weights.T, bias).chunk(3, -1))


def _attention_layer(x: Tensor) -> Node:
    frames = tokens(x * 16, _MOST_TOKENS)
    width = frames.shape[2]
    parameters = weight(x, width, 3 * width), weight(x, 3 * width)
    return node(_attend_to_itself, frames, *parameters, num_heads=1)


def _quantized_attention_layer(x: Tensor) -> Node:
    frames = integers(tokens(x, _MOST_TOKENS)).char()
    width = frames.shape[2]
    parameters = _byte_weight(x, width, 3 * width), weight(x.float(), 3 * width)
    return node(
        lambda x, w, b: _attend_to_itself(x.to(b.dtype) * STEP, w.to(b.dtype) * STEP, b),
        *(frames, *parameters, _SCALE, _SCALE),
        num_heads=1,
    )


def _attend_causally(x: Tensor) -> Node:
    queries, keys, values = (tokens(y, _MOST_TOKENS) for y in (x * 16, x, other(x)))
    length = queries.shape[1]
    return node(
        lambda *y: attend(*y[:3], is_causal=True),
        *(queries, keys, values, None, None),
        *(x.new_full(x.shape[:1], length - 1, dtype=torch.int32), np.int32(length)),
        num_heads=1,
        kv_num_heads=1,
    )


def _embed(ids: Tensor, words: Tensor, places: Tensor, *affine: Tensor) -> Tensor:
    return f.layer_norm(f.embedding(ids, words) + places, words.shape[1:], *affine, 1e-12)


def _embedding_shapes(x: Tensor) -> tuple[Tensor, list[tuple[int, ...]]]:
    """Token numbers, and the shapes of the two tables, the scale and the shift."""
    words = 1000
    *batch, width = tokens(x).shape
    ids = torch.randint(words, batch, device=x.device, dtype=torch.int32)
    return ids, [(words, width), (batch[1], width), (width,), (width,)]


def _embedding_layer(x: Tensor) -> Node:
    ids, shapes = _embedding_shapes(x)
    words, places, *affine = (weight(x, *shape) for shape in shapes)
    return node(_embed, ids, None, words, places, None, *affine)


def _quantized_embedding_layer(x: Tensor) -> Node:
    ids, shapes = _embedding_shapes(x)
    words, places, *affine = (_byte_weight(x, *shape) for shape in shapes)
    return node(
        lambda ids, *tables: _embed(ids, *(table * STEP for table in tables)),
        *(ids, None, words, places, None, *affine, None),
        *(_SCALE, _SCALE, None, _SCALE, _SCALE, _ZERO, _ZERO, None, _ZERO, _ZERO),
    )


LAYERS: dict[str, Case] = {
    "com.microsoft.Attention": _attention_layer,
    "com.microsoft.EmbedLayerNormalization": _embedding_layer,
    "com.microsoft.GroupQueryAttention": _attend_causally,
}

QUANTIZED: dict[str, Case] = {
    "ConvInteger": _convolve_bytes,
    "MatMulInteger": _multiply_bytes,
    "QLinearConv": _convolve_to_bytes,
    "QLinearMatMul": _multiply_to_bytes,
    "com.microsoft.DynamicQuantizeLSTM": _quantized_lstm,
    "com.microsoft.DynamicQuantizeMatMul": _multiply_dynamically,
    "com.microsoft.GatherBlockQuantized": _gather_nibbles,
    "com.microsoft.MatMulIntegerToFloat": _multiply_to_reals,
    "com.microsoft.MatMulNBits": _multiply_by_nibbles,
    "com.microsoft.QAttention": _quantized_attention_layer,
    "com.microsoft.QEmbedLayerNormalization": _quantized_embedding_layer,
}
