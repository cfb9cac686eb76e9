"""Models whose repeated blocks share a trace, and `explain`."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fuseline.torch import _tracer, accelerate, explain
from torch_modules import (
    Spectral,
    assert_agrees,
    assert_same,
    products_in_pytorch,
    profiled,
    randomized,
    traces,
)

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("error:fuseline")]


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


def test_blocks_of_different_widths_are_traced_as_one_graph_of_over_255_inputs():
    torch._dynamo.reset()
    blocks = (nn.Sequential(nn.Linear(n, n + 1), nn.BatchNorm1d(n + 1)) for n in range(2, 46))
    module, before = nn.Sequential(*blocks).eval(), traces()
    assert_agrees(accelerate(module), module, torch.randn(3, 2))
    assert traces() == before + 1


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


class Repeated(Deep):
    def forward(self, x, trips=1):
        for _ in range(trips):
            x = x.sin()
            for block in self.blocks:
                x = block(x)
        return x


def runs_as_one_graph(fast, *arguments):
    """Only then is the sine, which lies outside of the blocks, Fuseline's too."""
    assert_agrees(fast, fast.forward.module, *arguments)
    names = profiled(lambda: fast(*arguments))[1]
    assert not products_in_pytorch(names)
    return "aten::sin" not in names


def test_a_short_stack_is_one_graph_that_follows_its_blocks():
    module, x = randomized(Repeated(12)), torch.randn(20, 64)
    fast = accelerate(module)
    assert runs_as_one_graph(fast, x)
    module.blocks[5] = randomized(Block())
    module.blocks[7].register_forward_hook(lambda block, x, y: -y)
    assert runs_as_one_graph(fast, x[:7])


def test_a_loop_over_a_short_stack_runs_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(_tracer, "_MOST_TRIAL_NODES", 200)
    fast, x = accelerate(randomized(Repeated(13))), torch.randn(20, 64)
    assert not runs_as_one_graph(fast, x, 9)


def test_only_a_few_kinds_of_call_trace_a_short_stack_whole(monkeypatch):
    monkeypatch.setattr(_tracer, "_MOST_TRIALS", 1)
    fast, x = accelerate(randomized(Repeated(14))), torch.randn(20, 64)
    assert [runs_as_one_graph(fast, y) for y in (x, x[None], x[:5])] == [True, False, True]


@pytest.mark.parametrize("prepare", [lambda x: x * x.max().item(), lambda x: x.sort().values])
def test_a_short_stack_runs_a_block_at_a_time_if_its_own_code_needs_pytorch(prepare):
    class Prepared(Repeated):
        def forward(self, x):
            self.calls += 1
            return super().forward(prepare(x))

    module, x = randomized(Prepared(12)), torch.randn(20, 64)
    module.register_buffer("calls", torch.zeros(()))
    assert not runs_as_one_graph(accelerate(module), x)
    assert module.calls == 2


def test_a_first_call_keeps_no_tensor_of_its_python_code():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    class Outer(Deep):
        def forward(self, x):
            held = x + 1
            self.held = weakref.ref(held)
            return super().forward(held)

    module = Outer()
    module.head = Branching()
    gc.disable()
    try:
        with pytest.warns(RuntimeWarning, match="cannot trace"):
            accelerate(module)(torch.randn(3, 64))
        assert module.held() is None
    finally:
        gc.enable()


def test_other_threads_run_the_original_as_it_is():
    module, x = randomized(Deep()), torch.randn(20, 64)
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
    assert hidden_bytes < peak(48) == peak(96) < 4 * hidden_bytes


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
    assert "torch_modules.py" in left["sort"].note
    assert "not traced" in left["cat"].note
    assert "deep.head" in str(explanation)
