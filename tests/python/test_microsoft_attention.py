"""The attention ops of the domain com.microsoft, against ONNX Runtime."""

import functools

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
BATCH, TOKENS, HEADS, WIDTH = 3, 5, 4, 16
HIDDEN = HEADS * WIDTH


def int32(values):
    return np.array(values, np.int32)


def padding_mask(kind, keys):
    """In each kind, every query sees the first or the second key."""
    bits = int32(normal(BATCH, TOKENS, keys) > 0)
    bits[..., 0] = 1
    ends = [keys, 2, keys - 1]
    return {
        None: None,
        "ends": int32(ends),
        "bounds": int32([*ends, 0, 1, 1]),
        "keys": bits[:, 0].copy(),
        "pairs": bits,
    }[kind]


@pytest.mark.parametrize("mask", [None, "ends", "bounds", "keys", "pairs"])
@pytest.mark.parametrize("past", [0, 3])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(device, mask, past, unidirectional):
    inputs = [
        normal(BATCH, TOKENS, 24),
        Weight(normal(24, 3 * HIDDEN, scale=0.2)),
        Weight(normal(3 * HIDDEN)),
        padding_mask(mask, past + TOKENS),
        normal(2, BATCH, HEADS, past, WIDTH) if past else None,
    ]
    # A penalty that is small shows in the result, and one of 10,000 would round the scores.
    case = node(
        "Attention",
        inputs,
        2 if past else 1,
        num_heads=HEADS,
        unidirectional=unidirectional,
        mask_filter_value=-3.0,
    )
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("bias", [(1, HEADS), (BATCH, 1)])
def test_attention_with_a_bias_a_scale_and_narrow_values(device, bias):
    sizes = [HIDDEN, HIDDEN, HIDDEN // 2]
    inputs = [
        normal(BATCH, TOKENS, 24),
        normal(24, sum(sizes), scale=0.2),
        normal(sum(sizes)),
        padding_mask("keys", TOKENS),
        None,
        normal(*bias, TOKENS, TOKENS),
    ]
    case = node("Attention", inputs, num_heads=HEADS, qkv_hidden_sizes=sizes, scale=0.4)
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("columns", [(), (3 * HIDDEN,)])
@pytest.mark.parametrize("past", [0, 3])
def test_quantized_attention(device, columns, past):
    inputs = [
        (normal(BATCH, TOKENS, 24, scale=25) + 120).astype(np.uint8),
        Weight(normal(24, 3 * HIDDEN, scale=12).astype(np.int8)),
        Weight(normal(3 * HIDDEN)),
        np.float32(0.03),
        Weight((0.02 + normal(*columns, scale=0.002)).astype("f")),
        padding_mask("keys", past + TOKENS),
        np.uint8(117),
        Weight(normal(*columns, scale=3).astype(np.int8)),
        normal(2, BATCH, HEADS, past, WIDTH) if past else None,
    ]
    case = node("QAttention", inputs, 2 if past else 1, num_heads=HEADS, unidirectional=past // 3)
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("mask", [None, "ends", "keys", "pairs"])
@pytest.mark.parametrize("past", [0, 3])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(device, mask, past, unidirectional):
    new = TOKENS if unidirectional else 7
    inputs = [
        normal(BATCH, TOKENS, HIDDEN, scale=0.7),
        *distinct(2, BATCH, new, HIDDEN),
        Weight(normal(3 * HIDDEN)),
        padding_mask(mask, past + new),
        normal(1, HEADS, TOKENS, past + new),
        *(distinct(2, BATCH, HEADS, past, WIDTH) if past else []),
    ]
    case = node("MultiHeadAttention", inputs, 3, num_heads=HEADS, unidirectional=unidirectional)
    expect_like_onnx_runtime(*case, device)


def test_multi_head_attention_to_keys_that_are_heads(device):
    inputs = [normal(BATCH, 1, HIDDEN), *distinct(2, BATCH, HEADS, 7, WIDTH), normal(3 * HIDDEN)]
    case = node("MultiHeadAttention", inputs, num_heads=HEADS, scale=0.1)
    expect_like_onnx_runtime(*case, device)


def test_multi_head_attention_of_packed_inputs(device):
    """ONNX Runtime takes these only on a GPU, so it is given their parts."""
    packed = normal(BATCH, TOKENS, HEADS, 3, WIDTH)
    parts = [packed[:, :, :, i].reshape(BATCH, TOKENS, HIDDEN) for i in range(3)]
    expected = run_onnx_runtime(*node("MultiHeadAttention", parts, num_heads=HEADS))
    for inputs in ([packed], [parts[0], packed[:, :, :, 1:]]):
        expect_results(expected, *node("MultiHeadAttention", inputs, num_heads=HEADS), device)


def angle_tables(pairs):
    angles = normal(32, pairs, scale=2)
    return [Weight(np.cos(angles)), Weight(np.sin(angles))]


# The new tokens, the size of the past's buffer, and each sequence's length with the new tokens.
GROUP_QUERY_CALLS = {
    "prompt": (5, None, [5, 5]),
    "padded prompt": (5, 0, [5, 3]),
    "prompt into a buffer": (5, 9, [5, 5]),
    "padded prompt of known length": (5, None, [5, 3]),
    "prompt of known length into a buffer": (5, 9, [5, 5]),
    "token": (1, 6, [7, 4]),
    "token into a buffer": (1, 9, [7, 4]),
    "later prompt": (3, 4, [7]),
}


def group_query_case(call, form):
    tokens, held, lengths = GROUP_QUERY_CALLS[call]
    batch, total = len(lengths), max(lengths)
    attributes = dict(form)
    extra = attributes.pop("extra", "")
    heads = [normal(batch, tokens, HIDDEN), *distinct(2, batch, tokens, 2 * WIDTH)]
    pairs = WIDTH // 2 if attributes.get("do_rotary") else 0
    inputs = [
        *([np.concatenate(heads, -1), None, None] if extra == "packed" else heads),
        *([None, None] if held is None else distinct(2, batch, 2, held, WIDTH)),
        int32(lengths) - 1,
        Weight(int32(total)) if "known length" in call else int32(total),
        *(angle_tables(pairs) if pairs else [None, None]),
        np.arange(batch * tokens).reshape(batch, tokens) * 2 + 3 if extra == "positions" else None,
        normal(batch, 1, tokens, total) if extra == "bias" else None,
        normal(HEADS) if extra == "sinks" else None,
    ]
    return node("GroupQueryAttention", inputs, 3, num_heads=HEADS, kv_num_heads=2, **attributes)


@pytest.mark.parametrize("call", GROUP_QUERY_CALLS)
@pytest.mark.parametrize(
    "form",
    [
        {"scale": 0.3},
        {"causal": 0},
        {"local_window_size": 2},
        {"smooth_softmax": 1},
        {"extra": "sinks"},
        {"extra": "bias", "softcap": 1.5},
        {"extra": "packed", "do_rotary": 1},
        {"extra": "positions", "do_rotary": 1, "rotary_interleaved": 1},
    ],
    ids=str,
)
def test_group_query_attention(device, call, form):
    model, feeds = group_query_case(call, form)
    expected = run_onnx_runtime(model, feeds)
    if call.startswith("padded") and "local_window_size" in form:
        # The window of a padding token may hold no key. Here it stays at the last real token.
        expected["y0"][1, 3:] = fuseline.Session(model, device="cpu").run(feeds)["y0"][1, 3:]
    expect_results(expected, model, feeds, device)


def test_group_query_attention_ignores_the_spare_room_of_its_cache(device):
    model, feeds = group_query_case("token into a buffer", {})
    expected = run_onnx_runtime(model, feeds)
    feeds["x3"][:, :, 6:] = feeds["x4"][:, :, 6:] = np.nan
    expect_results(expected, model, feeds, device)


@pytest.mark.parametrize("shape", [(BATCH, TOKENS, HIDDEN), (BATCH, HEADS, TOKENS, WIDTH)])
@pytest.mark.parametrize("positions", [np.array([4]), np.arange(15).reshape(BATCH, TOKENS)[::-1]])
@pytest.mark.parametrize(
    "form", [{}, {"interleaved": 1}, {"rotary_embedding_dim": 8, "num_heads": HEADS}], ids=str
)
def test_rotary_embedding(device, shape, positions, form):
    tables = angle_tables(form.get("rotary_embedding_dim", WIDTH) // 2)
    case = node("RotaryEmbedding", [normal(*shape), positions.copy(), *tables], **form)
    expect_like_onnx_runtime(*case, device)


SELF = [normal(2, 3, 8), normal(8, 24), normal(24)]
THREE = distinct(3, 2, 3, 8)
GROUPED = [*THREE, None, None, int32([2, 2]), int32(3)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "named"),
    [
        ("Attention", SELF, {"do_rotary": 1}, "do_rotary"),
        ("Attention", SELF, {"past_present_share_buffer": 1}, "past_present_share_buffer"),
        ("Attention", [*SELF, np.ones((2, 1, 4, 4), np.int32)], {}, "mask of 4 axes"),
        ("Attention", [*SELF, np.ones(8, np.int32)], {}, "offsets"),
        ("MultiHeadAttention", [*THREE, *[None] * 5, int32(1)], {}, "past_sequence_length"),
        ("MultiHeadAttention", THREE, {"outputs": 4}, "output 3"),
        ("GroupQueryAttention", GROUPED, {"kv_num_heads": 2, "qk_output": 1}, "qk_output"),
        ("GroupQueryAttention", [*GROUPED, *[None] * 7, normal(4)], {}, "input 14"),
        ("GroupQueryAttention", GROUPED, {"kv_cache_bit_width": 8}, "kv_cache_bit_width"),
        ("RotaryEmbedding", THREE, {"is_packed_batching": 1}, "is_packed_batching"),
        ("RotaryEmbedding", THREE, {"scale": 2.0}, "scale"),
    ],
)
def test_what_is_missing_is_refused(op, inputs, attributes, named):
    model, feeds = node(op, inputs, num_heads=2, **attributes)
    with pytest.raises(NotImplementedError, match=named):
        fuseline.Session(model).run(feeds)
