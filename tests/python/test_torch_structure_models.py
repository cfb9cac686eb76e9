"""What models such as Boltz do beside their blocks: windows of atoms, and cuEquivariance's ops."""

import pytest
import torch
from torch import nn

from fuseline.torch import accelerate, explain
from torch_modules import (
    Function,
    assert_agrees,
    assert_same,
    esmfold_triangle,
    pair_inputs,
    profiled,
    randomized,
    traces,
)

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("error:fuseline")]


class InWindows(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(6)

    def forward(self, x, other, window):
        batch, n, _ = x.shape
        x, other = (t.view(batch * (n // window), window, -1) for t in (x * 2, other))
        x = self.norm(x + other)
        halves = x.view(batch, -1, window // 2, 6).mean(2)
        return x.view(batch, n // window * window, -1), halves


def test_windows_of_an_open_axis_fuse_with_one_trace(device):
    module = randomized(InWindows()).to(device)
    fast, before = accelerate(module, precision="strict"), traces()
    for n in (40, 16, 104):
        arguments = *torch.randn(2, 1, n, 6, device=device), 8
        assert_agrees(fast, module, *arguments)
    assert traces() == before + 1
    assert len(explain(module, *arguments).rows) == 2
    assert_agrees(fast, module, *arguments[:2], 4)
    with pytest.raises(RuntimeError, match="invalid for input"):
        fast(*torch.randn(2, 1, 41, 6, device=device), 8)


def attend_to_chosen(x, mask, choice):
    x, halves = x.view(len(x) // 4, 4, 8), mask.view(len(x) // 4 * 2, 2)
    scores = x @ x.mT + torch.einsum("jw,jk->kw", halves, choice).reshape(len(x), 1, 4)
    return scores.softmax(-1) @ x


def test_the_number_of_windows_is_no_width_of_a_head():
    module = Function(attend_to_chosen)
    fast, before = accelerate(module), traces()
    for n in (24, 40):
        assert_agrees(fast, module, torch.randn(n, 8), torch.randn(n), torch.randn(n // 2, n // 2))
    assert traces() == before + 1


def test_the_rows_of_an_alignment_are_no_width_of_a_head():
    class Averaging(nn.Linear):
        def forward(self, pairs, rows):
            return torch.einsum("ijh,sjh->sih", (pairs @ self.weight.T).softmax(1), rows)

    module = randomized(Averaging(8, 2))
    fast, before = accelerate(module), traces()
    for depth in (7, 11):
        assert_agrees(fast, module, torch.randn(5, 5, 8), torch.randn(depth, 5, 2))
    assert traces() == before + 1


def test_an_einsum_of_three_keeps_its_sizes_open():
    pytest.importorskip("opt_einsum")
    module = Function(lambda *x: torch.einsum("ijd,ki,lj->kld", *x))
    fast, before = accelerate(module), traces()
    for n, m in ((7, 9), (11, 13)):
        assert_agrees(fast, module, torch.randn(n, n, 3), *torch.randn(2, m, n))
    assert traces() == before + 1


def test_a_view_into_windows_shares_memory_as_in_pytorch():
    def scale_second_columns(x):
        y = x.t()[1:].t()
        y.view(len(x) // 2, 2, -1)[:, 1].mul_(3)
        return x + 1

    x = torch.randn(10, 4)
    expected = scale_second_columns(x.clone())
    assert_same(accelerate(Function(scale_second_columns))(x), expected)


def test_columns_of_a_wider_tensor_are_read_in_place(device):
    module = Function(lambda x: (x * torch.arange(8, device=device)).movedim(3, 1).softmax(-1))
    fast, wide = accelerate(module, precision="strict"), torch.randn(2, 5, 7, 40, device=device)
    for start in (8, 0, 32):
        x = wide[..., start : start + 8]
        assert_same(fast(x), module(x))
        assert "aten::contiguous" not in profiled(lambda x=x: fast(x))[1]
    ends_early = wide.flatten()[:-32].clone().as_strided((2, 5, 7, 8), wide.stride())
    straddles = wide.as_strided((2, 5, 6, 8), (1200, 240, 40, 1), 36)
    odd_rows = torch.randn(2, 5, 7, 41, device=device)[..., 4:12]
    for x in (wide[..., 3:11], wide[:, :, ::2, :8], ends_early, straddles, odd_rows):
        assert_same(fast(x), module(x))


class WithLibraryKernels(nn.Module):
    def __init__(self, direction):
        super().__init__()
        self.direction, self.plain = direction, esmfold_triangle(direction == "outgoing", 32)

    def forward(self, x, mask):
        return x + hidden_update(self.plain, x, mask, self.direction)


@torch.compiler.disable
def hidden_update(plain, x, mask, direction):
    from cuequivariance_torch import triangle_multiplicative_update

    parts = {
        "p_in": (plain.linear_a_p, plain.linear_b_p),
        "g_in": (plain.linear_a_g, plain.linear_b_g),
        "p_out": (plain.linear_z,),
        "g_out": (plain.linear_g,),
        "norm_in": (plain.layer_norm_in,),
        "norm_out": (plain.layer_norm_out,),
    }
    weights = {
        f"{name}_{kind}": torch.cat([getattr(layer, kind) for layer in layers])
        for name, layers in parts.items()
        for kind in ("weight", "bias")
    }
    return triangle_multiplicative_update(x, direction, mask, **weights)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_cuequivariances_triangle_update_is_fused(direction, device):
    pytest.importorskip("cuequivariance_torch")
    module, (x, mask) = (
        WithLibraryKernels(direction).eval().to(device),
        pair_inputs(2, 9, device, 32),
    )
    fast = accelerate(module, precision="strict", fullgraph=True)
    assert_same(fast(x, mask), x + module.plain(x, mask))


def test_cuequivariances_triangle_attention_is_fused(device):
    library = pytest.importorskip("cuequivariance_torch")
    q, k, v = torch.randn(3, 1, 7, 2, 7, 8, device=device)
    bias = torch.randn(1, 1, 2, 7, 7, device=device)
    mask = torch.rand(1, 7, 1, 1, 7, device=device) < 0.7
    mask[0, 3] = False
    module = Function(lambda *x: library.triangle_attention(*x[:4], mask=x[4]))
    expected = nn.functional.scaled_dot_product_attention(q, k, v, bias - 1e9 * ~mask)
    fast = accelerate(module, precision="strict", fullgraph=True)
    assert_same(fast(q, k, v, bias, mask), expected)
    [row] = [x for x in explain(module, q, k, v, bias, mask).rows if "Contract" in x.what]
    assert row.what.startswith("attention")


def test_stacks_that_differ_in_a_rate_keep_it_constant():
    class Dropped(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate

        def forward(self, x):
            return x * (torch.rand(len(x)) >= self.rate * self.training)

    for rate in (0.0, 0.25):
        x = torch.randn(5)
        assert_same(accelerate(Dropped(rate).eval(), fullgraph=True)(x), x)
