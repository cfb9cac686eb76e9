"""Modules to accelerate, and the comparison with them."""

import copy
import math
import re
from types import SimpleNamespace

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils import _pytree as pytree

TOLERANCES = {("cpu", "fast"): 1e-4, ("cuda", "strict"): 1e-4, ("cuda", "fast"): 1e-2}


def randomized(module):
    """The default weights are so small, or zero, that they would hide a fault."""
    torch.manual_seed(0)
    for weight in module.parameters():
        nn.init.normal_(weight, std=1.5 / math.sqrt(weight.shape[1]) if weight.ndim > 1 else 0.5)
    return module.eval()


def esmfold_triangle(outgoing, width=128):
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangleMultiplicativeUpdate

    config = SimpleNamespace(pairwise_state_dim=width)
    return randomized(EsmFoldTriangleMultiplicativeUpdate(config, _outgoing=outgoing))


def esmfold_block():
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    config = TrunkConfig(
        sequence_state_dim=32, pairwise_state_dim=16, sequence_head_width=8, pairwise_head_width=8
    )
    return randomized(EsmFoldTriangularSelfAttentionBlock(config))


def pair_inputs(batch, n, device, width=128):
    mask = torch.rand(batch, n, n, device=device) < 0.8
    return torch.randn(batch, n, n, width, device=device), mask.float()


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.rnn = kind(32, 64, num_layers=2, batch_first=True, **options)
        self.head = nn.Linear(128 if self.rnn.bidirectional else 64, 10)

    def forward(self, x, state=None):
        y, state = self.rnn(x, state)
        return self.head(y), state


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.after(self.before(x).sort().values)


def in_float64(value):
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, value
    )


def traces():
    """How many graphs the process has traced."""
    return counters["stats"]["unique_graphs"]


def profiled(call):
    """Its result, and the name of each range that the profiler saw."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        result = call()
    return result, [event.name for event in profile.events()]


def products_in_pytorch(names):
    kinds = (
        r"(add|badd|b)?mm|mv|dot|matmul|linear|einsum|.*(conv(olution|\dd)|attention|lstm|gru).*"
    )
    return {name for name in names if re.fullmatch(f"aten::({kinds})", name)}


def assert_same(actual, expected, tolerance=1e-4):
    """The same structure and types, and values within a share of the largest finite one."""
    ours, layout = pytree.tree_flatten(actual)
    theirs, expected_layout = pytree.tree_flatten(expected)
    assert layout == expected_layout
    for a, b in zip(ours, theirs, strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        has_scale = b.is_floating_point() and b.numel() > 0
        allowed = tolerance * float(b.nan_to_num(0, 0, 0).abs().max()) if has_scale else 0
        torch.testing.assert_close(a, b, rtol=0, atol=allowed, equal_nan=True)


def assert_agrees(fast, module, *args, tolerance=1e-4, **kwargs):
    """Compares with `module` in float64, by the largest error over the largest magnitude."""
    exact = copy.deepcopy(module).double()(*in_float64(args), **in_float64(kwargs))
    assert_same(in_float64(fast(*args, **kwargs)), exact, tolerance)
