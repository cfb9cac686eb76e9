"""What `accelerate` returns, and the calls that it takes."""

import copy
import inspect
import io
import logging
import pickle
import time
from collections import namedtuple
from pathlib import Path
from unittest import TestCase

import pytest
import torch
from torch import nn

from fuseline.torch import _notices, accelerate
from torch_modules import (
    TOLERANCES,
    Function,
    Tagger,
    assert_agrees,
    assert_same,
    esmfold_triangle,
    pair_inputs,
    products_in_pytorch,
    profiled,
    randomized,
    traces,
)

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("error:fuseline")]
targets = pytest.mark.parametrize(
    ("device", "precision"),
    [pytest.param(*key, marks=[pytest.mark.gpu] if "cuda" in key else []) for key in TOLERANCES],
)


@targets
@pytest.mark.parametrize("outgoing", [True, False])
def test_one_trace_serves_all_sizes(device, precision, outgoing):
    """N is the width in the example, and must not be taken for it."""
    module = esmfold_triangle(outgoing, width=32).to(device)
    fast = accelerate(module, pair_inputs(2, 32, device, 32), precision=precision)
    before = traces()
    for batch, n in [(2, 2), (3, 17), (2, 64 if device == "cpu" else 300)]:
        z, mask = pair_inputs(batch, n, device, 32)
        assert_agrees(fast, module, z, mask, tolerance=TOLERANCES[device, precision])
    assert traces() == before
    z, mask = pair_inputs(1, 1, device, 32)
    assert_agrees(fast, module, z, mask=mask, tolerance=TOLERANCES[device, precision])


@targets
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"bidirectional": True, "bias": False}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu", "dropout": 0.5}),
    ],
)
def test_recurrent_modules_arrive_whole(device, precision, kind, options):
    module = randomized(Tagger(kind, **options)).to(device)
    fast = accelerate(module, torch.randn(2, 5, 32, device=device), precision=precision)
    before = traces()
    for batch, steps in [(10, 7), (3, 30)]:
        x = torch.randn(batch, steps, 32, device=device)
        assert_agrees(fast, module, x, tolerance=TOLERANCES[device, precision])
    assert traces() == before
    names = profiled(lambda: fast(x))[1]
    assert any(name.startswith("fuseline::") and kind.__name__ in name for name in names)
    assert not products_in_pytorch(names)


def test_a_state_is_carried_from_call_to_call(device):
    module = randomized(Tagger()).to(device)
    fast = accelerate(module, precision="strict")
    state = tuple(torch.zeros(2, 2, 4, 64, device=device))
    for frames in torch.randn(4, 6, 32, device=device).split(2, dim=1):
        assert_agrees(fast, module, frames, state)
        _, state = fast(frames, state)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_modules_have_their_types_under_autocast(device, kind):
    module, x = randomized(Tagger(kind)).to(device), torch.randn(2, 5, 32, device=device)
    with torch.autocast(device, torch.bfloat16), torch.backends.mkldnn.flags(enabled=False):
        assert_same(accelerate(module)(x), module(x), 5e-2)


def test_autocast_may_come_and_go(device):
    module = esmfold_triangle(True, width=32).to(device)
    arguments = pair_inputs(2, 6, device, 32)
    fast = accelerate(module, arguments, precision="strict")
    for dtype in (torch.bfloat16, torch.float16, None):
        with torch.autocast(device, dtype, enabled=dtype is not None), torch.inference_mode():
            assert_same(fast(*arguments), module(*arguments), 3e-2 if dtype else 1e-4)


def test_it_has_the_signature_attributes_and_state_of_the_original():
    module = nn.LSTM(4, 8)
    fast = accelerate(module, torch.randn(5, 2, 4))
    assert inspect.signature(fast.forward) == inspect.signature(module.forward)
    assert fast.hidden_size == 8
    assert list(fast.state_dict()) == list(module.state_dict())
    assert repr(fast) == "AcceleratedLSTM(4, 8)"
    assert module.training
    assert accelerate(nn.Sequential(module))[0] is module


def test_it_follows_the_weights_and_types_of_a_parent():
    x = torch.randn(5, 2, 4)
    parent = nn.Sequential(accelerate(nn.GRU(4, 8), x))
    other = nn.Sequential(nn.GRU(4, 8))
    parent.load_state_dict(other.state_dict())
    assert_agrees(parent, other, x)
    assert_agrees(parent.double(), other, x.double(), tolerance=1e-12)


def test_its_own_hooks_are_called():
    fast = accelerate(nn.Linear(4, 3), torch.randn(2, 4))
    fast.register_forward_hook(lambda module, args, y: y.shape)
    assert fast(torch.randn(5, 4)) == (5, 3)


def test_a_hook_sees_the_values_of_each_call():
    module, seen = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), []
    module[0].register_forward_hook(lambda part, x, y: seen.append(y))
    fast = accelerate(module)
    for x in torch.randn(2, 5, 4):
        assert_same(fast(x), seen.pop().tanh())
    assert not seen


def test_it_can_be_copied_and_pickled():
    module, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(5, 4)
    with pytest.warns(RuntimeWarning, match="training mode"):
        fast = accelerate(module, x)
    torch.save(fast, stored := io.BytesIO())
    stored.seek(0)
    twins = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    for twin in (*twins, torch.load(stored, weights_only=False)):
        assert twin.training
        assert_agrees(twin, module, x)
        twin.get_parameter("0.bias").zero_()
        assert module[0].bias.any()


def test_a_module_that_release_0_1_0_stored_gives_the_same_result():
    """The original was in training mode, with dropout and BatchNorm, which that release ignored."""
    stored = torch.load(Path(__file__).parent / "stored_by_0_1_0.pt", weights_only=False)
    y, names = profiled(lambda: stored["module"](stored["x"]))
    assert_same(y, stored["y"], 1e-6)
    assert any(name.startswith("fuseline::") for name in names)
    assert stored["module"][0].forward.runner.settings.precision == "strict"


Pair = namedtuple("Pair", "first second")


def nested(parts, unused, *rest, scale=1.0, shift=None):
    y = (parts["a"] + parts["b"][0] + rest[0]) * scale
    return {"y": y if shift is None else y + shift, "more": [Pair(y, y), None, "text", rest[0]]}


def test_arguments_and_results_may_be_nested_and_flags_may_change():
    def arguments(n):
        a, b, c = torch.randn(3, n, 2)
        return {"a": a, "b": [b]}, torch.ones(1), c

    module = Function(nested)
    fast = accelerate(module, arguments(2))
    assert_agrees(fast, module, *arguments(3))
    assert_agrees(fast, module, *arguments(4), scale=2.0)
    assert_agrees(fast, module, *arguments(4), scale=3.0, shift=torch.randn(2))


def test_a_real_that_changes_is_traced_twice_at_most(device):
    module, x = Function(lambda x, t: x * t + 1), torch.randn(3, device=device)
    fast = accelerate(module, {"x": x, "t": 0.5})
    fast(x, t=0.25)
    before = traces()
    for t in (0.1, 0.2, 0.3):
        assert_agrees(fast, module, x, t=t)
    assert traces() == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 70])
def test_misaligned_weights_are_read_where_they_lie(dtype, rows):
    """As those of a memory-mapped checkpoint may be."""

    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(999, 200), nn.Linear(200, 999)
            self.matrix = nn.Parameter(torch.empty(200, 200))

        def forward(self, ids):
            return self.head(self.table(ids) @ self.matrix)

    def allocated_bytes():
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            fast(ids)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    module, ids = randomized(Words()).to(dtype), torch.randint(999, (rows,))
    fast = accelerate(module)
    expected, aligned_bytes = fast(ids), allocated_bytes()
    for weight in module.parameters():
        moved = torch.frombuffer(bytearray(weight.nbytes + 1), dtype=dtype, offset=1)
        weight.data = moved.view_as(weight).copy_(weight)
    assert_same(fast(ids), expected, 0)
    assert 0 < aligned_bytes <= allocated_bytes() < aligned_bytes + module.matrix.nbytes


def test_it_takes_pytorchs_number_of_threads():
    def cpu_time_of_other_threads():
        return time.process_time() - time.thread_time()

    fast, x = accelerate(nn.Linear(512, 512)), torch.randn(4096, 512)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        fast(x)
        own, others = time.thread_time(), cpu_time_of_other_threads()
        for _ in range(5):
            fast(x)
        assert cpu_time_of_other_threads() - others < (time.thread_time() - own) / 10
    finally:
        torch.set_num_threads(threads)


def test_a_long_first_call_shows_its_progress(monkeypatch):
    monkeypatch.setattr(_notices, "_PATIENCE_SECONDS", 0.001)
    with TestCase().assertLogs("fuseline", logging.WARNING) as logged:
        accelerate(nn.Linear(11, 13), torch.randn(2, 11))
    assert "fuseline: tracing Linear" in "".join(logged.output)
