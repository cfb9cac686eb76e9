"""Loops over chunks: which become the op on the whole, and that all others stay right."""

import warnings

import pytest
import torch
from torch import nn

from fuseline.torch import accelerate, explain
from torch_modules import (
    Function,
    assert_agrees,
    assert_same,
    products_in_pytorch,
    profiled,
    randomized,
    traces,
)

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("error:fuseline")]


class InChunks(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.body = loop, nn.Linear(8, 8)

    def forward(self, x):
        return self.loop(self.body, x)


def assigned(body, x):
    y = torch.empty_like(x)
    for i in range(0, len(x), 4):
        y[i : i + 4] = body(x[i : i + 4]).softmax(-1)
    return y


def counted(body, x):
    start, y = 0, None
    for _ in range(len(x) // 4 + (len(x) % 4 != 0)):
        part = body((lambda t: t[start : start + 4, ...])(x))
        y = part.new_zeros(len(x), 8) if y is None else y
        y[start : start + 4] = part
        start += 4
    return y


def summed(body, x):
    for i in range(0, len(x), 4):
        part = body(x[i : min(i + 4, len(x))]).relu().sum(0)
        if i == 0:
            total = part
        else:
            total += part
    return total


@pytest.mark.parametrize("loop", [assigned, counted, summed])
def test_the_same_trace_and_one_matmul_serve_any_number_of_chunks(loop, device):
    module, x = randomized(InChunks(loop)).to(device), torch.randn(99, 8, device=device)
    fast, before = accelerate(module, precision="strict"), traces()
    for rows in (15, 6, 8, 40, 97):
        assert_agrees(fast, module, x[:rows])
    assert traces() == before + 1 + (loop is counted)  # That one asks for a remainder.
    assert sum("Contract" in row.what for row in explain(module, x).rows) == 1
    for rows in (5, 4, 1):
        assert_agrees(fast, module, x[:rows])


def normalizes_each_chunk(x):
    y = torch.empty_like(x)
    for i in range(0, len(x), 4):
        y[i : i + 4] = x[i : i + 4].softmax(0)
    return y


def scales_the_running_sum(x):
    total = x[0] * 0
    for i in range(0, len(x), 4):
        total = total + x[i : i + 4].sum(0)
        if i > 0:
            total = total * 2
    return total


def changes_a_factor_late(x):
    total, factor = x[0] * 0, x[0] + 0
    for i in range(0, len(x), 4):
        total = total + (x[i : i + 4] * factor).sum(0)
        if i > 0:
            factor.mul_(2)
    return total


def treats_a_later_chunk_apart(x):
    total = x[0] * 0
    for i in range(0, len(x), 4):
        total = total + (x[i : i + 4] * (2 if i == 8 else 1)).sum(0)
    return total


def treats_a_short_chunk_apart(x):
    total = x[0] * 0
    for i in range(0, len(x), 4):
        chunk = x[i : i + 4]
        total = total + (chunk * (2 if len(chunk) == 1 else 1)).sum(0)
    return total


def counts_its_trips(x):
    total, trips = x[0] * 0, 0
    for i in range(0, len(x), 4):
        total, trips = total + x[i : i + 4].sum(0), trips + 1
    return total / trips


def keeps_a_list(x):
    parts = []
    for i in range(0, len(x), 4):
        parts.append(x[i : i + 4].sum(0))
    return sum(parts) / len(parts)


def drops_the_remainder(x):
    total = x[0] * 0
    for i in range(len(x) // 4):
        total = total + x[4 * i : 4 * i + 4].sum(0)
    return total


def overlaps(x):
    total = x[0] * 0
    for i in range(0, len(x), 4):
        total = total + x[i : i + 5].sum(0)
    return total


def stops_early(x):
    total = x[0] * 0
    for i in range(0, len(x), 4):
        total = total + x[i : i + 4].sum(0)
        if i > 0:
            break
    return total


def draws(x):
    torch.manual_seed(0)
    return _draws(x) + torch.rand(1)


def _draws(x):
    total = x[0] * 0
    for i in range(0, len(x), 4):
        torch.rand(1)
        total = total + x[i : i + 4].sum(0)
    return total


@pytest.mark.parametrize(
    "loop",
    [
        *(normalizes_each_chunk, scales_the_running_sum, changes_a_factor_late, counts_its_trips),
        *(treats_a_later_chunk_apart, treats_a_short_chunk_apart, keeps_a_list, overlaps),
        *(drops_the_remainder, stops_early, draws),
    ],
)
def test_a_loop_that_depends_on_its_chunks_stays_a_loop(loop):
    fast, x = accelerate(Function(loop)), torch.randn(21, 3)
    with warnings.catch_warnings(action="ignore"):
        for rows in (16, 21, 19):
            assert_same(fast(x[:rows]), loop(x[:rows]))


def centers_each_chunk(body, x):
    y = torch.empty_like(x)
    for i in range(0, len(x), 4):
        y[i : i + 4] = body(x[i : i + 4] - x[i : i + 4].mean(0))
    return y


def test_the_modules_in_such_a_loop_are_traced_once(device):
    module = randomized(InChunks(centers_each_chunk)).to(device)
    fast, x = accelerate(module, precision="strict"), torch.randn(99, 8, device=device)
    with pytest.warns(RuntimeWarning, match="a loop over chunks"):
        assert_agrees(fast, module, x[:26])
    before = traces()
    for rows in (12, 40, 99):
        assert_agrees(fast, module, x[:rows])
    assert traces() == before
    assert not products_in_pytorch(profiled(lambda: fast(x))[1])
    assert_agrees(accelerate(module, precision="strict", fullgraph=True), module, x[:11])
