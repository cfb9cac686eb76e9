"""The other ops of the domain com.microsoft, against ONNX Runtime."""

import functools
import itertools

import numpy as np
import pytest

import fuseline
from onnx_runtime_peer import (
    MICROSOFT,
    Weight,
    distinct,
    expect_like_onnx_runtime,
    expect_results,
    normal,
    one_node,
    run_onnx_runtime,
)

node = functools.partial(one_node, domain=MICROSOFT)


def integers(dtype, low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def any_bytes(dtype, *shape):
    return integers(dtype, np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape)


def scales(*shape):
    return (0.01 + np.abs(normal(*shape, scale=0.003))).astype("f")


@pytest.mark.parametrize(
    ("op", "parameters"),
    [("SkipLayerNormalization", n) for n in (1, 2, 3)]
    + [("SkipSimplifiedLayerNormalization", n) for n in (1, 2)],
)
@pytest.mark.parametrize("skip", [(2, 5, 24), (1, 5, 24), (5, 24)])
@pytest.mark.parametrize("epsilon", [{}, {"epsilon": 0.01}])
def test_skip_normalization(device, op, parameters, skip, epsilon):
    inputs = [normal(2, 5, 24, scale=1e-3), normal(*skip, scale=2e-3)]
    inputs += map(Weight, distinct(parameters, 24))
    expect_like_onnx_runtime(*node(op, inputs, [True, False, False, True], **epsilon), device)


@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_layer_normalization(device, axis):
    x = normal(2, 5, 24, scale=0.01)
    case = one_node("SimplifiedLayerNormalization", [x, normal(*x.shape[axis:])], axis=axis)
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize("mask", [None, np.array([[1] * 5, [1, 1, 0, 0, 0]], np.int32)])
@pytest.mark.parametrize("positions", [None, (1, 5), (2, 5)])
def test_embed_layer_normalization(device, segments, mask, positions):
    inputs = [
        integers(np.int32, 0, 30, 2, 5),
        integers(np.int32, 0, 2, 2, 5) if segments else None,
        Weight(normal(30, 16)),
        Weight(normal(9, 16)),
        Weight(normal(2, 16)) if segments else None,
        *map(Weight, distinct(2, 16)),
        mask,
        positions and integers(np.int32, 0, 9, *positions),
    ]
    expect_like_onnx_runtime(*node("EmbedLayerNormalization", inputs, 3, epsilon=0.1), device)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_embed_layer_normalization(device, dtype):
    inputs = [
        integers(np.int32, 0, 30, 2, 5),
        integers(np.int32, 0, 2, 2, 5),
        *(Weight(any_bytes(dtype, rows, 16)) for rows in (30, 9, 2)),
        *map(Weight, any_bytes(dtype, 2, 16)),
        np.array([[1] * 5, [1, 1, 0, 0, 0]], np.int32),
        *map(Weight, scales(5)),
        *map(Weight, any_bytes(dtype, 5)),
    ]
    expect_like_onnx_runtime(*node("QEmbedLayerNormalization", inputs, 2), device)


@pytest.mark.parametrize(
    ("op", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_gelus(device, op, has_bias, attributes):
    """The tolerance tells the exact form from that with tanh."""
    inputs = [normal(2, 5, 24), *[Weight(normal(24))] * has_bias]
    expect_like_onnx_runtime(*node(op, inputs, **attributes), device, 1e-5)


@pytest.mark.parametrize(
    "activation",
    [
        {},
        *({"activation": name} for name in ("Relu", "Sigmoid", "Tanh")),
        {"activation": "LeakyRelu", "activation_params": [0.3]},
        {"activation": "Clip", "activation_params": [-0.5, 2.0]},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ],
    ids=str,
)
@pytest.mark.parametrize("rest", [[], [Weight(normal(6)), normal(2, 6, 4, 5)]])
def test_fused_conv(device, activation, rest):
    inputs = [normal(2, 4, 7, 7), Weight(normal(6, 2, 3, 3, scale=0.3)), *rest]
    case = node("FusedConv", inputs, group=2, strides=[2, 1], pads=[1, 0, 1, 0], **activation)
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize(
    "activation",
    [
        *({"activation": name} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        {"activation": "LeakyRelu", "activation_alpha": 0.3},
        {"activation": "Elu", "activation_alpha": 0.3},
        {"activation": "ThresholdedRelu", "activation_alpha": 0.3},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 0.3, "activation_gamma": 1.4},
    ],
    ids=str,
)
def test_fused_gemm(device, activation):
    inputs = [normal(5, 8), Weight(normal(6, 8)), Weight(normal(6))]
    case = node("FusedGemm", inputs, transB=1, alpha=0.5, beta=2.0, **activation)
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_fused_matmul(device, flags):
    def stored(x, transposed, batch_transposed):
        x = x.swapaxes(2, 3) if transposed else x
        return np.ascontiguousarray(np.moveaxis(x, 2, 0) if batch_transposed else x)

    inputs = [stored(normal(2, 3, 4, 5), *flags[:2]), stored(normal(2, 3, 5, 6), *flags[2:])]
    attributes = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags, strict=True))
    expect_like_onnx_runtime(*node("FusedMatMul", inputs, alpha=0.25, **attributes), device)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [(), (1,), (7,)])
@pytest.mark.parametrize("is_full", [False, True])
def test_quantized_products(device, dtype, columns, is_full):
    # Without VNNI, ONNX Runtime's sums saturate unless signed weights have only 7 bits.
    b = Weight(any_bytes(dtype, 33, 7) // (2 if dtype == np.int8 else 1))
    scale = Weight(scales(*columns))
    zero, bias = (Weight(any_bytes(dtype, *columns)), normal(7)) if is_full else (None, None)
    case = node("DynamicQuantizeMatMul", [normal(2, 5, 33), b, scale, zero, bias])
    expect_like_onnx_runtime(*case, device)
    a, a_zero = any_bytes(np.uint8, 2, 5, 33), np.uint8(99) if is_full else None
    case = node("MatMulIntegerToFloat", [a, b, np.float32(0.3), scale, a_zero, zero, bias])
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize(
    ("bits", "extra"),
    [
        *itertools.product([2, 4, 8], ["", "packed zeros", "bias"]),
        (4, "real zeros"),
        (4, "groups"),
    ],
)
@pytest.mark.parametrize(("depth", "block"), [(64, 32), (70, 16)])
def test_matmul_n_bits(device, bits, extra, depth, block):
    blocks = -(-depth // block)
    zeros = {
        "packed zeros": Weight(any_bytes(np.uint8, 6, -(-blocks * bits // 8))),
        "real zeros": Weight(normal(6, blocks) + 7),
    }
    inputs = [
        normal(2, 3, depth),
        Weight(any_bytes(np.uint8, 6, blocks, block * bits // 8)),
        Weight(scales(6, blocks)),
        zeros.get(extra),
        Weight(integers(np.int32, 0, blocks, blocks * block)) if extra == "groups" else None,
        Weight(normal(6)) if extra == "bias" else None,
    ]
    case = node("MatMulNBits", inputs, K=depth, N=6, bits=bits, block_size=block)
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_block_quantized(device, bits, has_zeros):
    inputs = [
        Weight(any_bytes(np.uint8, 9, 48 * bits // 8)),
        np.array([[0, 8, 3], [-1, 2, 2]]),
        Weight(scales(9, 3)),
        Weight(any_bytes(np.uint8, 9, -(-3 * bits // 8))) if has_zeros else None,
    ]
    case = node("GatherBlockQuantized", inputs, bits=bits, block_size=16)
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("gates", [(), (32,)])
@pytest.mark.parametrize(
    "form",
    [
        {"direction": "bidirectional"},
        {"direction": "reverse", "clip": 0.5, "input_forget": 1},
        {
            "activations": ["HardSigmoid", "Softsign", "Tanh"],
            "activation_alpha": [0.3],
            "activation_beta": [0.4],
        },
    ],
    ids=str,
)
def test_dynamically_quantized_lstm(device, gates, form):
    """It is the LSTM of the dequantized weights. ONNX Runtime's also rounds x and the states."""
    sides = 2 if form.get("direction") == "bidirectional" else 1
    steps = [integers(np.uint8, 90, 160, sides, width, 32) for width in (6, 8)]
    scale, zero = scales(sides, *gates), np.full((sides, *gates), 125, np.uint8)
    x = normal(5, 3, 6)
    rest = [
        Weight(normal(sides, 64)),
        np.array([5, 2, 4], np.int32),
        *distinct(2, sides, 3, 8),
        Weight(normal(sides, 24, scale=0.3)),
    ]
    parameters = map(Weight, [scale, zero, scale / 2, zero])
    inputs = [x, *map(Weight, steps), *rest, *parameters]
    case = node("DynamicQuantizeLSTM", inputs, 3, hidden_size=8, **form)
    reals = [
        (w.astype("f") - 125).swapaxes(1, 2) * unit.reshape(sides, -1, 1)
        for w, unit in zip(steps, [scale, scale / 2], strict=True)
    ]
    plain = one_node("LSTM", [x, *reals, *rest], 3, hidden_size=8, **form)
    expect_results(run_onnx_runtime(*plain), *case, device)
    expect_like_onnx_runtime(*case, device, 2e-2)


@pytest.mark.parametrize(
    ("op", "attributes", "named"),
    [
        ("SkipLayerNormalization", {"outputs": 2}, "output 1"),
        ("FusedGemm", {"activation": "ScaledTanh"}, "ScaledTanh"),
        ("MatMulNBits", {"weight_prepacked": 1}, "weight_prepacked"),
        ("MatMulNBits", {"K": 4, "N": 4, "block_size": 16, "bits": 3}, "3 bits"),
        ("MoE", {}, "com.microsoft.MoE"),
    ],
)
def test_what_is_missing_is_refused(op, attributes, named):
    model, feeds = node(op, [*distinct(2, 4, 4), normal(4)], **attributes)
    with pytest.raises(NotImplementedError, match=named):
        fuseline.Session(model).run(feeds)
