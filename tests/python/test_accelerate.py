import copy
import inspect
import io
import logging
import pickle
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from fuseline.torch import UnsupportedModuleError, _notices, accelerate, explain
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


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.after(self.before(x).sort().values)


def test_what_fuseline_lacks_stays_in_pytorch_with_one_warning(device):
    module, x = randomized(Spectral()).to(device), torch.randn(3, 8, device=device)
    fast = accelerate(module, precision="strict")
    line = Spectral.forward.__code__.co_firstlineno + 1
    with pytest.warns(RuntimeWarning, match=rf"sort at .*test_accelerate\.py:{line}") as warned:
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
    with pytest.warns(RuntimeWarning, match=r"sort at .*test_accelerate\.py"):
        torch.compile(Spectral(), backend="fuseline")(torch.randn(3, 8))
    with pytest.raises(RuntimeError, match="one option is 'precision', not 'speed'"):
        torch.compile(Spectral(), backend="fuseline", options={"speed": 1})(torch.randn(3, 8))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"test_accelerate\.py:\d+: PyTorch cannot trace"),
        (lambda x: torch.fft.rfft(x).real, r"_fft_r2c at .*test_accelerate\.py:\d+"),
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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.LayerNorm(64), nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 64)
        )

    def forward(self, x):
        return x + self.mlp(x) / 4


class Deep(nn.Module):
    def __init__(self, depth=48):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(depth)), nn.Linear(64, 5)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def classify(self, x):
        return self(x).argmax(-1)


def test_repeated_blocks_share_one_trace(device):
    torch._dynamo.reset()
    module, x = randomized(Deep()).to(device), torch.randn(20, 64, device=device)
    before = traces()
    fast = accelerate(module, precision="strict")
    assert_agrees(fast, module, x)
    assert_agrees(fast, module, x[:7])
    assert traces() == before + 2
    module.blocks[5] = randomized(Block()).to(device)
    assert_agrees(fast, module, x)
    y, names = profiled(lambda: fast.classify(x))
    assert_same(y, module.classify(x))
    assert not products_in_pytorch(names)
    assert any(name.startswith("fuseline::") and "blocks.47" in name for name in names)
    assert not any("_compiled_call_impl" in vars(part) for part in module.modules())


def test_other_threads_run_the_original_as_it_is():
    module, x = randomized(Deep(16)), torch.randn(20, 64)
    fast, expected = accelerate(module, x), module(x)
    barrier = threading.Barrier(3)

    @torch.no_grad()
    def run(function):
        barrier.wait()
        return [function(x) for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        original, *accelerated = pool.map(run, [module, fast, fast])
    assert_same(original, [expected] * 20, 0)
    assert_same(accelerated, [[fast(x)] * 20] * 2, 0)


@pytest.mark.gpu
def test_its_memory_is_pytorchs_and_that_of_one_block():
    def peak(depth):
        fast = accelerate(Deep(depth).cuda(), x[:64], precision="strict")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fast(x)
        return torch.cuda.max_memory_allocated() - before

    x = torch.randn(1 << 20, 64, device="cuda")
    hidden_bytes = 4 * x.nbytes
    assert hidden_bytes < peak(16) == peak(48) < 4 * hidden_bytes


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


def test_a_long_first_call_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(_notices, "_PATIENCE_SECONDS", 0.001)
    with caplog.at_level(logging.WARNING, "fuseline"):
        accelerate(nn.Linear(11, 13), torch.randn(2, 11))
    assert "fuseline: tracing Linear" in caplog.text


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.deep, self.spectral = Deep(16), Spectral()

    def forward(self, x):
        y = self.deep(x)
        return self.spectral(torch.cat([y, y[:, :3]], 1))


def test_explain_says_what_ran_where(device):
    explanation = explain(Mixed().to(device), torch.randn(256, 64, device=device))
    rows = explanation.rows
    assert sum(row.share for row in rows) == pytest.approx(1)
    assert any(
        row.module.startswith("deep.blocks.*") and "Contract" in row.what and row.calls == 16
        for row in rows
    )
    left = {row.what: row for row in rows if row.is_in_pytorch}
    assert left.keys() == {"cat", "sort"}
    assert left["sort"].module == "spectral"
    assert "test_accelerate.py" in left["sort"].note
    assert "not traced" in left["cat"].note
    assert "deep.head" in str(explanation)
