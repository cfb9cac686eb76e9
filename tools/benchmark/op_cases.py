"""The cases of `op_sweep`: one ONNX node each, and the same computation in PyTorch.

A case's name is the op's, and what follows a comma tells cases of one op apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from op_layer_cases import LAYERS, QUANTIZED, attend, quantize_dynamically
from op_operands import (
    Case,
    Node,
    blocks,
    boxes,
    channel_weight,
    columns,
    copy,
    few_rows,
    filters,
    first_column,
    first_row,
    frames,
    grid,
    image_filters,
    images,
    integers,
    labels,
    matrices,
    node,
    of,
    other,
    other_truths,
    pairs,
    planes,
    positive,
    row_weight,
    rows,
    same,
    signals,
    small_counts,
    tokens,
    truths,
    weight,
)
from torch import Tensor, nn
from torch.nn import functional as f

LEFT_OUT = {
    "it is worked out at import": "Constant MelWeightMatrix Shape Size",
    "it takes or gives a sequence, which a model of one node cannot": "ConcatFromSequence "
    "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
    "SequenceMap SplitToSequence",
    "it runs other ops": "If Loop Scan",
}
DRAW_AT_RANDOM = {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomUniform"}
DRAW_AT_RANDOM |= {"RandomNormalLike", "RandomUniformLike"}
WAIT_FOR_A_SIZE = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}


def _named(prefix: str, names: str, make: Callable[[Any], Case]) -> dict[str, Case]:
    """For ops that `torch` names alike, in lower case."""
    return {prefix + name: make(getattr(torch, name.lower())) for name in names.split()}


POINTWISE: dict[str, Case] = {
    **_named("", "Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Erf Exp Expm1 Floor", of),
    **_named("", "IsInf IsNaN Log1p Neg Relu Selu Sigmoid Sign Sin Sinh Tan Tanh", of),
    **_named("", "Acosh Log Reciprocal Round Sqrt", lambda op: of(op, positive)),
    **_named("", "Add Greater Less Max Min Mul Sub", lambda op: of(op, same, other)),
    "Add, of a row": of(torch.add, same, first_row),
    "Affine": of(lambda x: 2 * x + 1, alpha=2.0, beta=1.0),
    "And": of(torch.logical_and, truths, other_truths),
    "BitShift": of(torch.bitwise_left_shift, small_counts, small_counts, direction="LEFT"),
    "BitwiseAnd": of(torch.bitwise_and, integers, lambda x: integers(other(x))),
    "BitwiseNot": of(torch.bitwise_not, integers),
    "BitwiseOr": of(torch.bitwise_or, integers, lambda x: integers(other(x))),
    "BitwiseXor": of(torch.bitwise_xor, integers, lambda x: integers(other(x))),
    "Cast": of(Tensor.int, lambda x: x * 64, to=TensorProto.INT32),
    "CastLike": of(lambda x, _: x.int(), lambda x: x * 64, lambda x: x[0, :1].int()),
    "Clip": of(lambda x: x.clamp(0, 0.125), same, 0.0, 0.125),
    "DequantizeLinear": of(lambda x: x * 0.25, lambda x: integers(x).char(), 0.25),
    "Div": of(torch.div, same, positive),
    "Div, of integers": of(
        functools.partial(torch.div, rounding_mode="trunc"),
        integers,
        lambda x: small_counts(x).int(),
    ),
    "DynamicQuantizeLinear": of(lambda x: quantize_dynamically(x)[0].byte(), Tensor.float),
    "Elu": of(f.elu),
    "Equal": of(torch.eq, same, other),
    "GeGLU": of(lambda x, y: f.gelu(x) * y, same, other),
    "Gelu": of(f.gelu),
    "GreaterOrEqual": of(torch.ge, same, other),
    "HardSigmoid": of(f.hardsigmoid, alpha=1 / 6),
    "HardSwish": of(f.hardswish),
    "ImageScaler": of(lambda x: 2 * x, planes, scale=2.0),
    "LeakyRelu": of(f.leaky_relu),
    "LessOrEqual": of(torch.le, same, other),
    "Mean": of(lambda x, y: x.lerp(y, 0.5), same, other),
    "Mish": of(f.mish),
    "Mod": of(torch.fmod, lambda x: x * 64, positive, fmod=1),
    "Mod, of integers": of(torch.remainder, integers, lambda x: small_counts(x).int()),
    "Not": of(torch.logical_not, truths),
    "Or": of(torch.logical_or, truths, other_truths),
    "PRelu": of(f.prelu, same, row_weight),
    "Pow": of(torch.pow, positive, other),
    "QuantizeLinear": of(lambda x: (x * 256).round().clamp(0, 255).byte(), same, 1 / 256),
    "Shrink": of(lambda x: f.softshrink(x, 0.0625), lambd=0.0625, bias=0.0625),
    "Softplus": of(f.softplus),
    "Softsign": of(f.softsign),
    "Sum": of(torch.add, same, other),
    "SwiGLU": of(lambda x, y: f.silu(x) * y, same, other),
    "Swish": of(f.silu),
    "ThresholdedRelu": of(lambda x: f.threshold(x, 0.0625, 0), alpha=0.0625),
    "Where": of(torch.where, truths, same, lambda x: x[:, :1]),
    "Xor": of(torch.logical_xor, truths, other_truths),
    "com.microsoft.BiasGelu": of(lambda x, bias: f.gelu(x + bias), same, row_weight),
    "com.microsoft.FastGelu": of(lambda x: f.gelu(x, approximate="tanh")),
    "com.microsoft.Gelu": of(f.gelu),
    "com.microsoft.QuickGelu": of(f.silu, alpha=1.0),
}


def _window(pytorch: Callable[..., Tensor], **options: float) -> Case:
    return lambda x: node(lambda: pytorch(x.shape[1], device=x.device, **options), x.shape[1])


def _draw(pytorch: Callable[..., Tensor]) -> Case:
    return lambda x: node(lambda: pytorch(x.shape, device=x.device), shape=x.shape)


CREATION: dict[str, Case] = {
    "BlackmanWindow": _window(torch.blackman_window),
    "HammingWindow": _window(torch.hamming_window, periodic=True, alpha=25 / 46, beta=21 / 46),
    "HannWindow": _window(torch.hann_window),
    "Bernoulli": of(torch.bernoulli, Tensor.abs),
    "ConstantOfShape": lambda x: node(lambda: torch.zeros(x.shape, device=x.device), [*x.shape]),
    "Dropout": of(lambda x: f.dropout(x, 0.5), same, 0.5, True),
    "EyeLike": of(lambda x: torch.eye(*x.shape, dtype=x.dtype, device=x.device)),
    "Multinomial": of(lambda x: x.float().softmax(1).multinomial(4, True), sample_size=4),
    "OneHot": lambda x: node(
        lambda i: f.one_hot(i, x.shape[1]), labels(x), x.shape[1], [0, 1], axis=1
    ),
    "RandomNormal": _draw(torch.randn),
    "RandomNormalLike": of(torch.randn_like),
    "RandomUniform": _draw(torch.rand),
    "RandomUniformLike": of(torch.rand_like),
    "Range": lambda x: node(lambda: torch.arange(x.numel(), device=x.device), 0, x.numel(), 1),
}


def _pad(mode: str, pytorch_mode: str) -> Case:
    return of(lambda x: f.pad(x, (1, 2), pytorch_mode), signals, [0, 0, 1, 0, 0, 2], mode=mode)


def _scatter_rows(x: Tensor) -> Node:
    places = torch.randperm(len(x), device=x.device)[:, None]
    return node(lambda x, i, y: x.index_copy(0, i[:, 0], y), x, places, other(x))


def _reverse_rows(x: Tensor, lengths: Tensor) -> Tensor:
    places = torch.arange(x.shape[1], device=x.device)
    mirrored = lengths[:, None] - 1 - places
    return x.gather(1, mirrored.where(mirrored >= 0, places))


MOVEMENT: dict[str, Case] = {
    "CenterCropPad": lambda x: node(lambda x: copy(x[:, 1:-1]), x, [len(x), x.shape[1] - 2]),
    "Compress": of(lambda x, kept: x[:, kept], same, lambda x: x[0] >= x[0, 0], axis=1),
    "Concat": of(lambda *x: torch.cat(x, 1), same, lambda x: x[:, 1:], axis=1),
    "Crop": of(lambda x: copy(x[..., 1:, 1:]), blocks, border=[1, 1, 0, 0]),
    "DepthToSpace": of(
        lambda x: f.pixel_shuffle(x, 2),
        lambda x: planes(x).repeat(1, 4, 1, 1),
        blocksize=2,
        mode="CRD",
    ),
    "Expand": lambda x: node(lambda y: copy(y.expand(x.shape)), x[:, :1], [*x.shape]),
    "Flatten": of(copy, planes),
    "Gather, of columns": of(
        lambda x, i: x.index_select(1, i), same, lambda x: columns(x)[0], axis=1
    ),
    "Gather, of rows": of(lambda x, i: x.index_select(0, i), same, rows),
    "GatherElements": of(lambda x, i: x.gather(1, i), same, columns, axis=1),
    "GatherND": of(lambda x, i: x[i[:, 0]], same, lambda x: rows(x)[:, None]),
    "Identity": of(copy),
    "NonZero": of(lambda x: x.nonzero().T, Tensor.relu),
    "Pad": _pad("constant", "constant"),
    "Pad, edge": _pad("edge", "replicate"),
    "Pad, reflect": _pad("reflect", "reflect"),
    "Pad, wrap": _pad("wrap", "circular"),
    "Reshape": of(copy, same, [-1]),
    "ReverseSequence": of(_reverse_rows, same, lambda x: labels(x) + 1, batch_axis=0, time_axis=1),
    "Scatter": of(lambda x, i, y: x.scatter(1, i, y), same, columns, torch.ones_like, axis=1),
    "ScatterElements": of(
        lambda x, i, y: x.scatter(1, i, y), same, columns, torch.ones_like, axis=1
    ),
    "ScatterElements, add": of(
        lambda x, i, y: x.scatter_add(1, i, y), same, columns, other, axis=1, reduction="add"
    ),
    "ScatterElements, add few": of(
        lambda x, i, y: x.scatter_add(1, i, y),
        *(same, lambda x: labels(x)[:, None], lambda x: x[:, :1]),
        axis=1,
        reduction="add",
    ),
    "ScatterElements, max": of(
        lambda x, i, y: x.scatter_reduce(1, i, y, "amax"),
        *(same, columns, other),
        axis=1,
        reduction="max",
    ),
    "ScatterND": _scatter_rows,
    "Slice": of(lambda x: copy(x[:, 1::2]), same, [1], [2**62], [1], [2]),
    "Slice, backwards": of(lambda x: x.flip(1), same, [-1], [-(2**62)], [1], [-1]),
    "SpaceToDepth": of(lambda x: f.pixel_unshuffle(x, 2), blocks, blocksize=2, mode="CRD"),
    "Split": lambda x: node(lambda x: copy(x[:, :-2]), x, [x.shape[1] - 2, 2], axis=1),
    "Squeeze": of(copy, signals, [0]),
    "Tile": of(lambda x: x.repeat(1, 2), same, [1, 2]),
    "Transpose": of(lambda x: copy(x.T)),
    "Trilu": of(torch.triu),
    "Unsqueeze": of(copy, same, [0]),
}


def _reduce(pytorch: Callable[..., Tensor], operand: object = same, axis: int = 1) -> Case:
    return of(lambda x: pytorch(x, axis), operand, [axis], keepdims=0)


def _top(count: Callable[[int], int]) -> Case:
    return lambda x: node(lambda x: x.topk(count(x.shape[1])).values, x, [count(x.shape[1])])


REDUCTIONS: dict[str, Case] = {
    "ArgMax": of(lambda x: x.argmax(1), axis=1, keepdims=0),
    "ArgMax, of columns": of(lambda x: x.argmax(0), keepdims=0),
    "ArgMin": of(lambda x: x.argmin(1), axis=1, keepdims=0),
    "CumSum": of(lambda x: x.cumsum(1), same, 1),
    "CumSum, of columns": of(lambda x: x.cumsum(0), same, 0),
    "GlobalAveragePool": of(lambda x: x.mean((2, 3), True), lambda x: planes(positive(x))),
    "GlobalLpPool": of(lambda x: x.norm(2, (2, 3), True), planes),
    "GlobalMaxPool": of(lambda x: x.amax((2, 3), True), planes),
    "Hardmax": of(lambda x: torch.zeros_like(x).scatter_(1, x.argmax(1, True), 1)),
    "NegativeLogLikelihoodLoss": of(f.nll_loss, positive, labels),
    "ReduceL1": _reduce(lambda x, axis: x.norm(1, axis), lambda x: x / 16),
    "ReduceL2": _reduce(lambda x, axis: x.norm(2, axis)),
    "ReduceLogSum": _reduce(lambda x, axis: x.sum(axis).log(), lambda x: positive(x) / 256),
    "ReduceLogSumExp": _reduce(torch.logsumexp),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(torch.mean, positive),
    "ReduceMin": _reduce(torch.amin),
    "ReduceProd": _reduce(torch.prod, lambda x: torch.ones_like(x).copysign(x)),
    "ReduceSum": _reduce(torch.sum),
    "ReduceSum, of columns": _reduce(torch.sum, axis=0),
    "ReduceSumSquare": _reduce(lambda x, axis: x.square().sum(axis)),
    "SoftmaxCrossEntropyLoss": of(f.cross_entropy, same, labels),
    "TopK, of 4": _top(lambda _: 4),
    "TopK, of an eighth": _top(lambda length: max(length // 8, 2)),
    "TopK, of all": of(lambda x: x.sort(descending=True).values, same, lambda x: [x.shape[1]]),
    "Unique": of(torch.unique, integers),
    # PyTorch takes over 25 s for one row of 2^22.
    "Unique, of rows": of(lambda x: x.unique(dim=0), lambda x: integers(frames(x, 64) / 8), axis=0),
}


def _layer_norm(x: Tensor, *affine: Tensor) -> Tensor:
    return f.layer_norm(x, x.shape[-1:], *affine)


def _rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    return f.rms_norm(x, x.shape[-1:], scale, 1e-5)


_CHANNEL_AFFINE = (signals, channel_weight, channel_weight)
NORMALIZATIONS: dict[str, Case] = {
    "BatchNormalization": of(
        lambda x, scale, shift, mean, variance: f.batch_norm(x, mean, variance, scale, shift),
        *(*_CHANNEL_AFFINE, first_column, lambda x: positive(x[:, 0])),
    ),
    "GroupNormalization": of(lambda x, *w: f.group_norm(x, 1, *w), *_CHANNEL_AFFINE, num_groups=1),
    "InstanceNormalization": of(lambda x, *w: f.instance_norm(x, None, None, *w), *_CHANNEL_AFFINE),
    "LRN": of(lambda x: f.local_response_norm(x, 5, 1.0), planes, size=5, alpha=1.0),
    "LayerNormalization": of(_layer_norm, same, row_weight, row_weight),
    "LogSoftmax": of(lambda x: x.log_softmax(1)),
    "LogSoftmax, of columns": of(lambda x: x.log_softmax(0), axis=0),
    "LpNormalization": of(f.normalize),
    "MeanVarianceNormalization": of(lambda x: f.layer_norm(x, x.shape[1:], eps=0), axes=[1]),
    "RMSNormalization": of(_rms_norm, same, row_weight),
    "SimplifiedLayerNormalization": of(_rms_norm, same, row_weight),
    "Softmax": of(lambda x: x.softmax(1), lambda x: x * 64),
    "com.microsoft.SkipLayerNormalization": of(
        lambda x, y, scale: _layer_norm(x + y, scale),
        *(signals, lambda x: other(x)[None], row_weight),
        epsilon=1e-5,
    ),
    "com.microsoft.SkipSimplifiedLayerNormalization": of(
        lambda x, y, scale: _rms_norm(x + y, scale),
        *(signals, lambda x: other(x)[None], row_weight),
        epsilon=1e-5,
    ),
}


def _recurrent(kind: type[nn.RNNBase], gate_order: list[int], **attributes: int) -> Case:
    def case(x: Tensor) -> Node:
        steps = tokens(x, 1024).transpose(0, 1)
        width = steps.shape[2]
        first = kind(width, width, bias=False, device=x.device, dtype=x.dtype)
        in_onnx = (
            w.unflatten(0, (-1, width))[gate_order].flatten(0, 1) for w in first.parameters()
        )

        @functools.cache
        def layer(dtype: torch.dtype) -> nn.Module:
            made = kind(width, width, bias=False, device=x.device, dtype=dtype)
            made.load_state_dict(first.state_dict())
            return made

        weights = (nn.Parameter(w[None]) for w in in_onnx)
        return node(
            lambda x, *_: layer(x.dtype)(x)[0], steps, *weights, hidden_size=width, **attributes
        )

    return case


def _rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cosines - high * sines, high * cosines + low * sines], -1)


_QUERIES_KEYS_VALUES = (lambda x: tokens(x * 16, 128), tokens, lambda x: tokens(other(x)))
PRODUCTS: dict[str, Case] = {
    "Attention": of(attend, *_QUERIES_KEYS_VALUES, q_num_heads=1, kv_num_heads=1),
    "DFT": of(
        lambda x: torch.view_as_real(torch.fft.rfft(x[..., 0])),
        lambda x: frames(x, 4096)[..., None].float(),
        onesided=1,
    ),
    "Det": of(torch.linalg.det, matrices),
    "Einsum": of(lambda *x: torch.einsum("ij,ij->i", *x), same, other, equation="ij,ij->i"),
    "GRU": _recurrent(nn.GRU, [1, 0, 2], linear_before_reset=1),
    "Gemm": of(f.linear, same, few_rows, lambda x: x[:64, 0], transB=1),
    "LSTM": _recurrent(nn.LSTM, [0, 3, 1, 2]),
    "MatMul, by a vector": of(torch.matmul, same, first_row),
    "MatMul, of a vector": of(torch.matmul, first_column, same),
    "MatMul, batched": of(torch.matmul, lambda x: tokens(x).mT, tokens),
    "RNN": _recurrent(nn.RNN, [0]),
    "RotaryEmbedding": of(_rotate, pairs, tokens, lambda x: tokens(other(x)), num_heads=1),
    "STFT": lambda x: node(
        lambda y, window: torch.view_as_real(
            y[..., 0]
            .stft(len(window), 2 + len(window) // 4, None, window, False, return_complex=True)
            .mT
        ),
        *(x[..., None].float(), 2 + min(x.shape[1], 512) // 4, positive(x[0, :512]).float()),
    ),
    "com.microsoft.FusedGemm": of(
        lambda *x: f.linear(*x).relu(), same, few_rows, transB=1, activation="Relu"
    ),
    "com.microsoft.FusedMatMul": of(f.linear, same, few_rows, transB=1),
    "com.microsoft.MultiHeadAttention": of(attend, *_QUERIES_KEYS_VALUES, num_heads=1),
    "com.microsoft.RotaryEmbedding": of(
        _rotate, pairs, [0], lambda x: tokens(x)[0], lambda x: tokens(x)[-1], num_heads=1
    ),
}


def _resize(mode: str, pytorch_mode: str, **attributes: object) -> Case:
    def case(x: Tensor) -> Node:
        sizes = [2 * size for size in planes(x).shape[2:]]
        return node(
            lambda x: f.interpolate(x, sizes, mode=pytorch_mode),
            *(planes(x), None, None, sizes),
            axes=[2, 3],
            mode=mode,
            **attributes,
        )

    return case


def _affine_grid(x: Tensor) -> Node:
    size = [len(x), 1, *(max(side, 2) for side in planes(x).shape[2:])]
    theta = x.repeat(1, 2)[:, :6].unflatten(1, (2, 3))
    return node(lambda theta: f.affine_grid(theta, size, False), theta, size)


def _fold(x: Tensor) -> Node:
    height, width = planes(x).shape[2:]
    size = [height + 1, width + 1]
    return node(lambda x: f.fold(x, size, 2), x.repeat(4, 1)[None], size, [2, 2])


def _unpool(x: Tensor) -> Node:
    """ONNX counts places from the start of the tensor, and PyTorch from that of the plane."""
    pooled, places = f.max_pool2d(blocks(x), 2, return_indices=True)
    starts = torch.arange(len(x), device=x.device).view(1, -1, 1, 1) * 4 * x.shape[1]
    return node(
        lambda x, _: f.max_unpool2d(x, places, 2),
        *(pooled, places + starts),
        kernel_shape=[2, 2],
        strides=[2, 2],
    )


def _align_regions(x: Tensor) -> Node:
    from torchvision.ops import roi_align

    count = min(max(2**16 // len(x), 1), x.shape[1])
    regions = boxes(x, count, min(planes(x).shape[2:])).to(x.dtype)
    return node(
        lambda x, regions, _: roi_align(x, f.pad(regions, (1, 0)), 7, 1.0, 2, aligned=True),
        *(planes(x), regions, torch.zeros(count, dtype=torch.int64, device=x.device)),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    )


def _suppress(x: Tensor) -> Node:
    from torchvision.ops import nms

    count = min(x.shape[1], 8192)
    scores = torch.randperm(count, device=x.device).float()
    return node(
        lambda corners, scores: f.pad(nms(corners[0], scores[0, 0], 0.5)[:, None], (2, 0)),
        *(boxes(x, count, 1)[None], scores[None, None], [count], torch.tensor(0.5).numpy()),
    )


_THREE_BY_THREE = {"kernel_shape": [3, 3], "pads": [1] * 4}
WINDOWS: dict[str, Case] = {
    "AffineGrid": _affine_grid,
    "AveragePool": of(
        lambda x: f.avg_pool2d(x, 3, 1, 1), planes, count_include_pad=1, **_THREE_BY_THREE
    ),
    "Col2Im": _fold,
    "Conv, of signals": of(
        lambda *x: f.conv1d(*x, padding=2), lambda x: x[:, None], filters(4, 1, 5), pads=[2, 2]
    ),
    "Conv, depthwise": lambda x: node(
        lambda y, w: f.conv1d(y, w, padding=2, groups=len(x)),
        *(x[None], weight(x, len(x), 1, 5)),
        pads=[2, 2],
        group=len(x),
    ),
    "Conv, of images": of(
        lambda *x: f.conv2d(*x, padding=1), images, image_filters, **_THREE_BY_THREE
    ),
    "ConvTranspose, of signals": of(
        lambda *x: f.conv_transpose1d(*x, stride=2),
        *(lambda x: x[:, None], filters(1, 2, 4)),
        strides=[2],
    ),
    "ConvTranspose, of images": of(
        lambda *x: f.conv_transpose2d(*x, stride=2), images, image_filters, strides=[2, 2]
    ),
    "GridSample": of(lambda *x: f.grid_sample(*x, align_corners=False), planes, grid),
    "LpPool": of(lambda x: f.lp_pool1d(x, 2, 3, 2), signals, kernel_shape=[3], strides=[2]),
    "MaxPool": of(lambda x: f.max_pool2d(x, 3, 2, 1), planes, strides=[2, 2], **_THREE_BY_THREE),
    "MaxUnpool": _unpool,
    "NonMaxSuppression": _suppress,
    "Resize, nearest": _resize("nearest", "nearest-exact"),
    "Resize, linear": _resize("linear", "bilinear"),
    "Resize, cubic": _resize("cubic", "bicubic"),
    "RoiAlign": _align_regions,
    "Upsample": of(
        lambda x: f.interpolate(x, scale_factor=2), planes, np.array([1, 1, 2, 2], np.float32)
    ),
    "com.microsoft.FusedConv": of(
        lambda *x: f.conv2d(*x, padding=1).relu(),
        *(images, image_filters),
        activation="Relu",
        **_THREE_BY_THREE,
    ),
}

CASES = LAYERS | QUANTIZED | PRODUCTS | WINDOWS | NORMALIZATIONS | REDUCTIONS | MOVEMENT
CASES |= CREATION | POINTWISE
