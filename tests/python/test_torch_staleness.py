"""Whatever happens to a module after its first call shows in the next."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn

from fuseline.torch import accelerate
from torch_modules import (
    Function,
    Tagger,
    assert_same,
    esmfold_triangle,
    pair_inputs,
    profiled,
    randomized,
    traces,
)

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("ignore:fuseline")]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.body, self.head = nn.BatchNorm1d(32), nn.Linear(32, 32), nn.Linear(32, 4)
        self.temperature = 2.0

    def forward(self, x):
        return self.head(self.body(self.norm(x)).relu()) / self.temperature


def optimizer_step(module):
    for weight in module.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.Adam(module.parameters(), lr=0.1, fused=True).step()


def moving_average(module):
    for weight in module.parameters():
        weight.data.mul_(0.9).add_(torch.randn_like(weight), alpha=0.1)


def low_rank_merge(module):
    weight = next(x for x in module.parameters() if x.ndim == 2)
    weight.data += torch.outer(*(torch.randn(n, device=weight.device) for n in weight.shape)) / 4


def load(module, **options):
    state = module.state_dict()
    module.load_state_dict({name: x + x.abs() // 1 + 1 for name, x in state.items()}, **options)


def replace_data(module):
    for weight in module.parameters():
        weight.data = torch.randn_like(weight.T if weight.ndim == 2 else weight).t() / 4


CHANGES_OF_VALUES = [optimizer_step, moving_average, low_rank_merge, load]
CHANGES = {
    **{change.__name__: change for change in (*CHANGES_OF_VALUES, replace_data)},
    "load_a_child": lambda module: load(module.head),
    "no_bias": lambda module: setattr(module.head, "bias", None),
    "wrapped_head": lambda module: setattr(module, "head", nn.Sequential(module.head, nn.Tanh())),
    "load_by_assignment": functools.partial(load, assign=True),
    "head": lambda module: setattr(module, "head", nn.Linear(32, 7).to(module.head.weight.device)),
    "attribute": lambda module: setattr(module, "temperature", 3.0),
    "hook": lambda module: module.body.register_forward_hook(lambda _, x, y: -y),
    "pre_hook": lambda module: module.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "train": nn.Module.train,
}


@pytest.mark.parametrize("door", ["accelerate", "compile"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_original_shows(door, change, device):
    module, x = randomized(Classifier()).to(device), torch.randn(20, 32, device=device)
    if door == "accelerate":
        fast = accelerate(module, precision="strict")
    else:
        torch._dynamo.reset()
        fast = torch.compile(module, backend="fuseline", options={"precision": "strict"})
    *_, before = (fast(x) for _ in range(3))
    CHANGES[change](module)
    twin = copy.deepcopy(module)
    expected = twin(x)
    assert expected.shape != before.shape or not torch.allclose(expected, before, atol=1e-2)
    assert_same(fast(x), expected)
    assert_same(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("door", [accelerate, functools.partial(torch.compile, backend="fuseline")])
def test_a_change_of_type_shows(door):
    torch._dynamo.reset()
    module = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 3))
    fast, ids = door(module), torch.tensor([1, 4])
    for _ in range(3):
        fast(ids)
    module.double()
    assert_same(fast(ids), module(ids), 1e-12)


def test_a_global_hook_shows():
    module, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4)
    fast = accelerate(module, x)
    double = lambda part, x, y: 2 * y  # noqa: E731
    with nn.modules.module.register_module_forward_hook(double):
        assert_same(fast(x), module(x))
    assert_same(fast(x), module(x))


def test_a_change_to_the_accelerated_module_reaches_the_original():
    module, x = randomized(Classifier()), torch.randn(20, 32)
    fast = accelerate(module, x)
    fast.temperature = 5.0
    fast.head = nn.Linear(32, 2)
    fast.train()
    assert (module.temperature, module.head.out_features, module.training) == (5.0, 2, True)
    assert_same(fast(x), module(x))


def fused_module(name, device):
    """With the arguments of a call. These are the fusions that repack their weights."""
    if name == "triangle":
        return esmfold_triangle(True).to(device), pair_inputs(1, 24, device)
    return randomized(Tagger()).to(device), (torch.randn(2, 9, 32, device=device),)


@pytest.mark.parametrize("name", ["triangle", "lstm"])
def test_new_values_reach_fused_kernels_without_a_trace(name, device):
    module, arguments = fused_module(name, device)
    fast = accelerate(module, arguments)
    kind = {"triangle": "projection", "lstm": "recurrent" if device == "cuda" else "LSTM"}[name]
    assert any(x.startswith(f"fuseline::{kind}") for x in profiled(lambda: fast(*arguments))[1])
    before = traces()
    for change in CHANGES_OF_VALUES[:3]:
        change(module)
        assert_same(fast(*arguments), module(*arguments), 1e-2 if device == "cuda" else 1e-4)
    assert traces() == before


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triangle", "lstm"])
def test_a_captured_graph_follows_new_inputs_and_weights(name):
    module, arguments = fused_module(name, "cuda")
    fast = accelerate(module, arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = fast(*arguments)
    del fast
    torch._dynamo.reset()
    for seed in range(3):
        arguments[0].normal_()
        state = randomized(copy.deepcopy(module)).state_dict()
        module.load_state_dict({key: x.roll(seed, 0) for key, x in state.items()})
        graph.replay()
        assert_same(results, module(*arguments), 1e-2)


@pytest.mark.gpu
def test_a_call_starts_ahead_of_its_guards_until_that_is_in_vain():
    def steps(flips):
        y, names = profiled(lambda: fast(x, flips))
        assert_same(y, module(x, flips))
        return sum(name.startswith("fuseline::loop") for name in names)

    module = Function(lambda x, flips: (1 - x if flips else x - 1).exp())
    fast, x = accelerate(module), torch.randn(20, device="cuda")
    assert [*map(steps, [False] * 3 + [True] * 3 + [False])] == [1, 1, 1, 2, 1, 1, 1]


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(20, 20, device="cuda")
        self.offsets = [torch.randn(20, device="cuda")]

    def forward(self, pair, *, named):
        return (pair[0] * self.inner.bias - pair[1] + named["x"] * self.offsets[0]).exp()


@pytest.mark.gpu
def test_a_head_start_takes_the_tensors_that_are_there_now():
    def steps():
        a, b, c = torch.randn(3, 20, device="cuda")
        y, names = profiled(lambda: fast([a, b], named={"x": c}))
        assert_same(y, module([a, b], named={"x": c}))
        return sum(name.startswith("fuseline::loop") for name in names)

    module = Affine()
    fast = accelerate(module)
    assert [steps() for _ in range(3)] == [1, 1, 1]
    module.inner.bias = nn.Parameter(torch.randn(20, device="cuda"))
    module.offsets = [torch.randn(20, device="cuda")]
    assert steps() == 1
    # The head start still looks in the old layer, which also shows that there is one.
    old_bias = weakref.ref(module.inner.bias)
    module.inner = nn.Linear(20, 20, device="cuda")
    assert [steps() for _ in range(3)] == [2, 1, 1]
    gc.collect()
    assert old_bias() is None


@pytest.mark.gpu
def test_a_head_start_is_dropped_if_it_took_one_argument_for_another():
    module = Function(lambda x, unused: (x - 1).exp())
    fast = accelerate(module)
    x, y = torch.randn(20, device="cuda"), torch.randn(20, device="cuda")
    for arguments in [(x, x)] * 3 + [(x, y), (y, x), (x, y)]:
        assert_same(fast(*arguments), module(*arguments))


@pytest.mark.gpu
def test_a_captured_graph_holds_no_work_that_was_dropped():
    module = Function(lambda x, flips: (1 - x if flips else x - 1).sin())
    x = torch.randn(20, device="cuda")
    accelerate(module)(x, True)
    fast = accelerate(module)
    for _ in range(3):
        fast(x, False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x, True)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        graph.replay()
        torch.cuda.synchronize()
    assert sum(step.device_type == torch.autograd.DeviceType.CUDA for step in profile.events()) == 1
    assert_same(y, module(x, True))


@pytest.mark.gpu
def test_an_index_that_only_an_earlier_trace_would_take_raises_nothing():
    module = Function(lambda table, ids, wraps: table[ids % len(table) if wraps else ids] * 2)
    fast, table = accelerate(module), torch.randn(4, 3, device="cuda")
    for ids, wraps in [([0, 3], False)] * 3 + [([0, 9], True)] * 3:
        arguments = table, torch.tensor(ids, device="cuda"), wraps
        assert_same(fast(*arguments), module(*arguments))
