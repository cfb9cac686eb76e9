"""Attention is fused however a module spells it."""

import copy
import importlib.util
import os

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fuseline.torch import accelerate, explain
from test_torch_models import MODELS, placed
from torch_modules import Function, assert_same, randomized, traces

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("ignore:fuseline")]


def by_matmul(q, k, v, bias):
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


def by_einsum(q, k, v, bias):
    scores = torch.einsum("bhqd,bhkd->bqkh", q / 4, k).masked_fill(bias[0, 0, :, :, None] < 0, -1e4)
    return torch.einsum("bqkh,bhkd->bqhd", scores.softmax(2), v)


def by_bmm(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]) + bias
    weights = (scores - scores.amax(-1, keepdim=True)).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1))


def causal_and_grouped(q, k, v, bias):
    return scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


def causal_and_padded(q, k, v, bias):
    sees = (
        torch.arange(k.shape[2], device=q.device)
        <= torch.arange(q.shape[2], device=q.device)[:, None]
    )
    return scaled_dot_product_attention(q, k, v, sees & (bias[:, :1, :1] < 1))


def after_probing_for_packages(q, k, v, bias):
    scores = q @ k.mT
    if importlib.util.find_spec("no_such_kernels") or importlib.util.find_spec("json") is None:
        raise AssertionError
    try:
        import no_such_kernels  # noqa: F401
    except ImportError:
        return scores.softmax(-1) @ v


def softmaxes(module, *args, **kwargs):
    """The kind of each step that holds one."""
    steps = str(explain(module, *args, **kwargs)).splitlines()
    return {"attention" if "attention(" in step else step for step in steps if "Softmax" in step}


@pytest.mark.parametrize(
    "spelling",
    [
        by_matmul,
        by_einsum,
        by_bmm,
        causal_and_grouped,
        causal_and_padded,
        after_probing_for_packages,
    ],
)
def test_each_spelling_is_fused_for_any_length(spelling, device):
    fast = accelerate(Function(spelling), precision="strict")
    counts = []
    for queries, keys in ((5, 9), (70, 33)):
        q, k, v = (torch.randn(2, 4, n, 16, device=device) for n in (queries, keys, keys))
        bias = torch.randn(1, 4, queries, keys, device=device)
        assert_same(fast(q, k, v, bias), spelling(q, k, v, bias), 1e-4)
        counts.append(traces())
    assert counts[0] == counts[1]
    assert softmaxes(fast, q, k, v, bias) == {"attention"}


def test_a_row_masked_by_the_lowest_bfloat16_gives_the_mean_of_the_values(device):
    q, k, v = (torch.randn(2, 4, 72, 32, device=device).bfloat16() for _ in range(3))
    mask = torch.zeros(2, 1, 72, 72, device=device).bfloat16()
    mask[:, :, :5] = torch.finfo(torch.bfloat16).min
    fast = accelerate(Function(scaled_dot_product_attention))
    mean = v.float().mean(2, keepdim=True).expand(-1, -1, 5, -1)
    assert_same(fast(q, k, v, mask)[:, :, :5].float(), mean, 4e-3)
    assert softmaxes(fast, q, k, v, mask) == {"attention"}


@pytest.mark.parametrize("name", ["boltz_pairformer", "esmfold_trunk_block"])
def test_every_attention_of_a_structure_model_is_fused(name, device):
    module, make_arguments = MODELS[name]()
    args, _ = placed(make_arguments(9), device)
    with torch.autocast(device, torch.bfloat16):
        assert softmaxes(randomized(module).to(device), *args) == {"attention"}


def triangle_attention(starting, gain, device):
    """ESMFold's. A gain of 4 gives scores as large as those of trained weights."""
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangleAttention

    module = randomized(EsmFoldTriangleAttention(128, 32, 4, starting=starting))
    for layer in (module.linear, module.mha.linear_q):
        layer.weight *= gain
    return module.to(device, torch.bfloat16)


@pytest.mark.parametrize("gain", [1, 4])
@pytest.mark.parametrize("starting", [True, False])
def test_16_bits_are_as_accurate_as_in_pytorch_and_repeat(starting, gain, device):
    module = triangle_attention(starting, gain, device)
    n = 201 if device == "cuda" else 23
    x = torch.randn(1, n, n, 128, device=device).bfloat16()
    mask = (torch.rand(1, n, n, device=device) < 0.9).bfloat16()
    exact = copy.deepcopy(module).double()(x.double(), mask.double())
    fast = accelerate(module)
    result = fast(x, mask)
    assert (result - exact).norm() <= 1.5 * (module(x, mask) - exact).norm()
    assert torch.equal(result, fast(x, mask))


@pytest.mark.gpu
@pytest.mark.skipif(os.environ.get("FUSELINE_LARGE_TESTS") != "1", reason="it takes 40 GiB")
@pytest.mark.parametrize("starting", [True, False])
def test_a_pair_tensor_of_over_2_to_the_31_elements(starting):
    device = "cuda"
    module = triangle_attention(starting, 1, device)
    n = 4099
    x = torch.randn(1, n, n, 128, device=device, dtype=torch.bfloat16)
    result = accelerate(module)(x, x.new_ones(1, n, n))
    if not starting:
        x, result = x.transpose(1, 2), result.transpose(1, 2)
    module.float()
    normalized = (module.layer_norm(part.float()) for part in x.split(256, 1))
    bias = torch.cat([*map(module.linear, normalized)], 1).permute(0, 3, 1, 2)
    for row in (0, 2049, n - 2, n - 1):
        z = module.layer_norm(x[:, row].float())
        assert_same(result[:, row].float(), module.mha(z, z, [bias]), 4e-2)
