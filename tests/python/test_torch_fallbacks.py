"""What stays in PyTorch, and what the user is told of it."""

import copy

import pytest
import torch
from torch import nn

from fuseline.torch import UnsupportedModuleError, accelerate
from torch_modules import (
    Function,
    Spectral,
    Tagger,
    assert_agrees,
    assert_same,
    products_in_pytorch,
    profiled,
    randomized,
)

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("error:fuseline")]


def test_what_fuseline_lacks_stays_in_pytorch_with_one_warning(device):
    module, x = randomized(Spectral()).to(device), torch.randn(3, 8, device=device)
    fast = accelerate(module, precision="strict")
    line = Spectral.forward.__code__.co_firstlineno + 1
    with pytest.warns(RuntimeWarning, match=rf"sort at .*torch_modules\.py:{line}") as warned:
        assert_agrees(fast, module, x)
    assert len([each for each in warned if "fuseline" in str(each.message)]) == 1
    assert_agrees(fast, module, x[:1])
    assert not products_in_pytorch(profiled(lambda: fast(x))[1])


def test_the_modules_around_untraceable_code_still_run_in_fuseline():
    odd = Function(lambda x: x if x.sum() > 0 else -x)
    module = nn.Sequential(nn.Linear(4, 5), nn.Sequential(odd, nn.Linear(5, 6)), nn.Linear(6, 2))
    x = torch.randn(3, 4)
    with pytest.warns(RuntimeWarning, match="cannot trace") as warned:
        fast = accelerate(module, x)
    assert len([each for each in warned if "fuseline" in str(each.message)]) == 1
    y, names = profiled(lambda: fast(x))
    assert_same(y, module(x))
    assert not products_in_pytorch(names)


def test_a_scripted_child_runs_in_pytorch():
    x = torch.randn(2, 3)
    module = nn.Sequential(nn.Linear(3, 3), torch.jit.trace(nn.Linear(3, 2), x))
    with pytest.warns(RuntimeWarning, match="cannot trace"):
        assert_same(accelerate(module)(x), module(x))


def test_a_lazy_module_is_traced_once_it_has_its_weights():
    module, x = nn.Sequential(nn.LazyLinear(3)), torch.randn(2, 5)
    fast = accelerate(module)
    assert_same(fast(x), module(x))
    assert_same(fast(x), module(x))
    assert not products_in_pytorch(profiled(lambda: fast(x))[1])


def test_torch_compile_warns_too_and_checks_its_options():
    with pytest.warns(RuntimeWarning, match=r"sort at .*torch_modules\.py"):
        torch.compile(Spectral(), backend="fuseline")(torch.randn(3, 8))
    with pytest.raises(RuntimeError, match="one option is 'precision', not 'speed'"):
        torch.compile(Spectral(), backend="fuseline", options={"speed": 1})(torch.randn(3, 8))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"test_torch_fallbacks\.py:\d+: PyTorch cannot trace"),
        (lambda x: torch.fft.rfft(x).real, r"_fft_r2c at .*test_torch_fallbacks\.py:\d+"),
        (lambda x: x + torch.randn_like(x), "randn"),
    ],
)
def test_fullgraph_raises_instead(function, message):
    for _ in range(2):
        with pytest.raises(UnsupportedModuleError, match=message):
            accelerate(Function(function), torch.rand(2, 4), fullgraph=True)
    with pytest.warns(RuntimeWarning, match=message):
        accelerate(Function(function), torch.rand(2, 4))


def test_wrong_arguments_get_the_error_of_the_original_and_do_no_harm():
    module = Tagger()
    fast = accelerate(module)
    with pytest.raises(RuntimeError, match="Expected 32, got 31"):
        fast(torch.randn(1, 5, 31))
    linear = accelerate(module.head)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear(torch.randn(2, 3))
    for call in (lambda: fast(torch.randn(4, 1, 32)), lambda: linear(torch.randn(2, 64))):
        call()
        assert not products_in_pytorch(profiled(call)[1])


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("outer", [accelerate, lambda x: torch.compile(x, backend="eager")])
def test_it_may_be_part_of_a_traced_module(outer):
    module = nn.Sequential(nn.ReLU(), nn.Linear(4, 3))
    parent = outer(nn.Sequential(nn.ReLU(), accelerate(module[1], torch.randn(2, 4))))
    for x in torch.randn(2, 5, 4):
        assert_agrees(parent, module, x)


@pytest.mark.parametrize("is_training", [True, False])
def test_a_call_that_needs_gradients_gets_them(is_training, recwarn):
    module, x = nn.Linear(4, 4).train(is_training), torch.randn(2, 4, requires_grad=True)
    with torch.enable_grad():
        ours, theirs = (
            torch.autograd.grad((x * each(x)).sum(), [x, module.weight])
            for each in (accelerate(module), module)
        )
    assert_same(ours, theirs, 0)
    assert any("no_grad" in str(each.message) for each in recwarn) != is_training


def test_a_frozen_module_needs_no_context():
    fast, x = accelerate(nn.Linear(4, 4).requires_grad_(False)), torch.randn(2, 4)
    with torch.enable_grad():
        fast(x)
        assert not products_in_pytorch(profiled(lambda: fast(x))[1])


def test_whoever_transforms_the_call_sees_pytorchs_ops():
    from torch.utils.flop_counter import FlopCounterMode

    module, x = nn.Linear(4, 3), torch.randn(5, 2, 4)
    fast = accelerate(module, x[0])
    assert_same(torch.vmap(fast)(x), module(x))
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * x.numel() * 3


class Forgiving(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.table, self.breaks = nn.Embedding(5, 3), breaks
        self.register_buffer("calls", torch.zeros(()))

    def look_up(self, ids):
        try:
            return self.table(ids) + self.table.weight[ids + 1]
        except IndexError:
            return torch.zeros(len(ids), 3)

    def forward(self, ids, matrix):
        self.calls += 1
        if self.breaks and matrix.sum() > 0:
            self.calls += 1
        try:
            root = torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            root = matrix
        return self.look_up(ids) @ root, self.calls + 0


@pytest.mark.parametrize("breaks", [False, True])
def test_the_modules_own_try_sees_an_error_of_its_data(breaks):
    module = Forgiving(breaks)
    fast = accelerate(copy.deepcopy(module))
    with pytest.warns(RuntimeWarning, match="cholesky"):
        assert_same(*(each(torch.tensor([0, 1]), torch.eye(3)) for each in (fast, module)))
    for last, sign in [(3, 1), (4, 1), (9, 1), (3, -1), (2, 1)]:
        arguments = torch.tensor([0, last]), sign * torch.eye(3)
        assert_same(fast(*arguments), module(*arguments))
    assert not products_in_pytorch(profiled(lambda: fast(*arguments))[1])
