"""Modules to accelerate, and the comparison with them."""

import copy
import math
from types import SimpleNamespace

import torch
from torch import nn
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


def in_float64(value):
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, value
    )


def assert_agrees(fast, module, *args, tolerance=1e-4, **kwargs):
    """Compares with `module` in float64, by the largest error over the largest magnitude."""
    with torch.no_grad():
        exact = copy.deepcopy(module).double()(*in_float64(args), **in_float64(kwargs))
    expected, expected_layout = pytree.tree_flatten(exact)
    actual, layout = pytree.tree_flatten(fast(*args, **kwargs))
    assert layout == expected_layout
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            allowed = tolerance * float(theirs.abs().max())
            torch.testing.assert_close(in_float64(ours), theirs, rtol=0, atol=allowed)
        else:
            assert ours == theirs
