"""Programs that a tracer is apt to get wrong, through `accelerate` and through torch.compile."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from fuseline.torch import accelerate
from torch_modules import Function, assert_same, randomized

pytestmark = [
    pytest.mark.usefixtures("inference"),
    pytest.mark.filterwarnings("ignore:fuseline", "error:fuseline. a call ran"),
]


@pytest.fixture(params=["accelerate", "compile"])
def speed_up(request):
    if request.param == "accelerate":
        return functools.partial(accelerate, precision="strict")
    torch._dynamo.reset()
    options = {"precision": "strict"}
    return functools.partial(torch.compile, backend="fuseline", dynamic=True, options=options)


def assert_same_calls(speed_up, module, calls, device):
    """Results, and what becomes of the arguments, call after call."""
    module = module.to(device)
    fast = speed_up(copy.deepcopy(module))
    for call in calls:
        ours, theirs = (
            [x.clone().to(device) if isinstance(x, torch.Tensor) else x for x in call] for _ in "ab"
        )
        assert_same(fast(*ours), module(*theirs))
        assert_same(*([x for x in xs if isinstance(x, torch.Tensor)] for xs in (ours, theirs)))


def reals(*values):
    return torch.tensor(values, dtype=torch.float32)


def write_through_view(x):
    y = x.clone()
    y.view(-1)[::2] += 1
    y.T[0] *= 3
    return y


def masked_attention(q, keep):
    return functional.scaled_dot_product_attention(q, q, q, keep)


SIZES = [(torch.randn(n),) for n in (8, 9, 10, 13, 3)]
REPEATS = [(torch.randn(4, 2), torch.tensor(places)) for places in ([0, 1, 2], [1, 1, 1])]
QUERIES = torch.randn(1, 2, 3, 8)
SOME_ROWS = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
# The first call of each shows no fault.
PROGRAMS = {
    "ceiling of a size": (lambda x: x[: -(-len(x) // 4)] * -(-len(x) // 4), SIZES),
    "quotient of a negative size": (lambda x: x * ((8 - len(x)) // 3 + (8 - len(x)) % 3), SIZES),
    "negative number": (lambda x, k: x + k // 2, [(reals(1, 2), k) for k in (4, -5, 7)]),
    "changing real": (lambda x, t: x * t + t**2, [(reals(1, 2), t) for t in (0.5, 0.25, 3.0, 7.5)]),
    "root of a size": (lambda x: x / len(x) ** 0.5, SIZES),
    "quotient of negatives": (
        lambda a, b: (a // b, a % b, a.float() // b),
        [(torch.tensor([7, sign * 7, 6]), torch.tensor([2, 2, sign * 4])) for sign in (1, -1)],
    ),
    "index_add": (lambda x, at: x.index_add(0, at, x[:3]), REPEATS),
    "index_put": (lambda x, at: x.index_put((at,), x[:3], accumulate=True), REPEATS),
    "index_fill": (
        lambda x, at: x.index_fill(0, at, 9.0),
        [(torch.randn(4), torch.tensor(places)) for places in ([0, 1], [0, -1])],
    ),
    "resized bytes": (
        lambda x: functional.interpolate(x.cpu(), size=(7, 9), mode="bilinear"),
        [(torch.randint(256, (1, 3, 15, 16), dtype=torch.uint8),)],
    ),
    "any of reals": (lambda x: x.any(), [(reals(1, 2),), (reals(0.5, -0.5),), (reals(0, 0),)]),
    "last chunk": (lambda x: x.chunk(4)[-1] + 1, SIZES),
    "write through a view": (write_through_view, [(torch.randn(n, 3),) for n in (2, 5)]),
    "write into an input": (lambda x, y: x[1:].mul_(y[1:]).sum(), [x + x for x in SIZES]),
    "masked rows": (masked_attention, [(QUERIES, SOME_ROWS | True), (QUERIES, SOME_ROWS)]),
    "rows of minus infinity": (
        masked_attention,
        [(QUERIES, torch.zeros(3, 3)), (QUERIES, SOME_ROWS.float().log())],
    ),
    "unfold": (lambda x: x.unfold(0, 3, 2).sum(-1), SIZES),
    "partial": (
        lambda x, f: f(x) + 1,
        [(reals(1, -2), functools.partial(torch.mul, other=k)) for k in (2, 3)],
    ),
    "data attribute": (
        lambda ids: ids.data.ne(0).long().cumsum(0),
        [(torch.tensor([1, 2, 3]),), (torch.tensor([0, 2, 0]),)],
    ),
    "tensor from a tensor": (lambda x: x / torch.tensor([x.max()], device=x.device), SIZES[:2] * 2),
    "branch on data": (lambda x: x if x.sum() > 0 else -x, [(reals(1, 2),), (reals(1, -2),)]),
    "branch on a size": (lambda x: x * 2 if len(x) > 9 else x + 1, SIZES),
    "loop over a size": (lambda x: sum(x[i] * i for i in range(len(x))), SIZES[:2]),
    "numpy": (lambda x: torch.from_numpy(x.cpu().numpy() + 1).to(x.device) * x, SIZES[:2]),
    "strides": (lambda x: (x * 2)[1:].as_strided([2], [2], 0) + 1, SIZES),
    "size from data": (lambda x: (x[x > 0] * 2).sum(), SIZES[:2]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_later_calls_are_right_too(speed_up, name, device):
    function, calls = PROGRAMS[name]
    assert_same_calls(speed_up, Function(function), calls, device)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (functional.logsigmoid, [reals(-120, 0, 30)]),
        (torch.atan2, [reals(0, -0.0, 0, 1, -1), reals(-1, -1, 0, 0, -torch.inf)]),
        (torch.log1p, [reals(1e-8, -1e-8, 1e30)]),
        (torch.expm1, [reals(1e-8, -1e-8, -200)]),
        (lambda x: functional.softplus(x, threshold=2), [reals(-30, 1.9, 2.1, 200)]),
        (lambda x: (x + 1e-40).log(), [reals(0, 1)]),
        (lambda x: x.log2().floor(), [2 ** torch.arange(40.0)]),
        (lambda x: x.log10().floor(), [10 ** torch.arange(9.0).double()]),
    ],
    ids=["logsigmoid", "atan2", "log1p", "expm1", "softplus", "denormal", "log2", "log10"],
)
def test_each_element_keeps_its_own_precision(speed_up, function, arguments, device):
    arguments = [x.to(device) for x in arguments]
    fast = speed_up(Function(lambda *x: function(*x)))
    torch.testing.assert_close(fast(*arguments), function(*arguments), rtol=1e-5, atol=0)


def test_a_tensor_with_the_negative_bit(speed_up, device):
    fast = speed_up(Function(lambda x: x + 1))
    x = torch.randn(4, device=device)
    assert_same(fast(x), x + 1)
    assert_same(fast(x._neg_view()), 1 - x)


@pytest.mark.parametrize("index", [-1, 5])
@pytest.mark.parametrize(
    "module", [nn.Embedding(5, 3), Function(lambda x: functional.one_hot(x, 5))], ids=str
)
def test_an_index_that_pytorch_refuses_gets_its_error(speed_up, module, index):
    fast = speed_up(nn.Sequential(module))
    assert_same(fast(torch.tensor([0, 4])), module(torch.tensor([0, 4])))
    with pytest.raises((IndexError, RuntimeError)) as refusal:
        module(torch.tensor([0, index]))
    with pytest.raises(refusal.type, match=str(refusal.value)):
        fast(torch.tensor([0, index]))


def put(x, places, values):
    x = x.clone()
    x[places] = values
    return x


@pytest.mark.parametrize(
    ("function", "fitting", "misfit"),
    [
        (put, (torch.arange(3), torch.ones(3)), (torch.arange(4), torch.ones(2))),
        (put, (torch.ones(6).bool(), torch.ones(())), (torch.ones(3).bool(), torch.ones(()))),
        (
            lambda x, places, values: x.index_copy(0, places, values),
            (torch.arange(3), torch.ones(3)),
            (torch.arange(4), torch.ones(2)),
        ),
    ],
)
def test_sizes_that_do_not_fit_get_pytorchs_error(speed_up, function, fitting, misfit):
    fast, x = speed_up(Function(function)), torch.randn(6)
    assert_same(fast(x, *fitting), function(x, *fitting))
    with pytest.raises((IndexError, RuntimeError), match=r"shape|Number of indices"):
        fast(x, *misfit)


def test_inputs_that_share_memory(speed_up, device):
    def add_twice(a, b):
        a.add_(1)
        return a + b

    fast = speed_up(Function(add_twice))
    assert_same(fast(*torch.zeros(2, 3, device=device).clone()), torch.ones(3, device=device))
    for shares in (False, True, False):
        x, y = torch.zeros(4, device=device), torch.zeros(4, device=device)
        expected = reals(2, 2, 1) if shares else reals(1, 1, 1)
        assert_same(fast(x[:3], (x if shares else y)[1:]), expected.to(device))


def test_results_share_memory_and_have_strides_as_in_the_module(speed_up, device):
    def views(x):
        y = x * 2
        return x.T, y, y[1:], (x + 1).T, x + 3, x + 3

    x = torch.randn(3, 4, device=device)
    ours, theirs = speed_up(Function(views))(x), views(x)
    assert_same(ours, theirs)
    for results in (ours, theirs):
        storages = [y.untyped_storage().data_ptr() for y in (x, *results)]
        assert [*map(storages.index, storages)] == [0, 0, 2, 2, 4, 5, 6]
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]


def test_inputs_may_have_any_strides(speed_up, device):
    module = Function(lambda x: x.cumsum(0) * 2)
    fast, x = speed_up(module), torch.randn(4, 5, 6, device=device)
    for y in (x, x.permute(2, 0, 1), x[1:, ::2], x[:1].expand(3, 5, 6), x[:0]):
        assert_same(fast(y), module(y))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4), nn.Linear(4, 2)

    def forward(self, x, lengths):
        y, _ = self.lstm(rnn.pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False))
        y, lengths = rnn.pad_packed_sequence(y)
        return self.head(y), lengths


def test_packed_sequences_are_padded_to_the_longest(speed_up, device):
    calls = [(torch.randn(5, 2, 3), torch.tensor(lengths)) for lengths in ([5, 2], [1, 3])]
    assert_same_calls(speed_up, randomized(Packed()), calls, device)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.calls = None, 0
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("previous", torch.zeros(()))
        self.notes = SimpleNamespace(sums=[0])

    def forward(self, x):
        if self.first is None:
            self.first = x.mean()
        self.calls += 1
        self.total += x.sum()
        y = (x - self.first) * self.calls + self.total - self.previous + self.notes.sums[0]
        self.previous.data = x.max()
        self.notes.sums[0] = x.sum()
        return y


def test_caches_counters_and_buffers_change_as_in_the_module(speed_up, device):
    assert_same_calls(speed_up, Stateful(), SIZES[:3], device)


def test_an_example_changes_nothing(device):
    module, x = Stateful().to(device), torch.randn(4, device=device)
    draws = Function(lambda x: x.add_(torch.rand_like(x)))
    before = x.clone(), torch.get_rng_state()
    fast = accelerate(module, x)
    accelerate(draws, x)
    assert_same((x, torch.get_rng_state()), before, 0)
    assert_same(fast(x + 1), Stateful().to(device)(x + 1))


def dropout_by_hand(x):
    """As Boltz writes it, at the rate of evaluation."""
    y = x * (torch.rand(x.shape, device=x.device) >= 0.0)
    torch.rand(3, device=x.device)
    return functional.dropout(y + torch.randn_like(y), 0.5) + torch.empty_like(y.T).normal_().T


def test_random_numbers_are_those_of_the_module(speed_up, device):
    fast, x = speed_up(Function(dropout_by_hand)), torch.randn(4, 50, device=device)
    results = []
    for function in (fast, dropout_by_hand):
        torch.manual_seed(1)
        results.append([function(x), function(x), torch.rand(3, device=device)])
    assert_same(*results)


@pytest.mark.parametrize("padding", [[0, 0, 0, 1, 1], [1, 0, 0, 1, 0]], ids=["right", "scattered"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_with_a_padding_mask(padding, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = randomized(nn.TransformerEncoder(layer, 2, nn.LayerNorm(16)))
    mask = torch.tensor([[0] * 5, padding]).bool()
    speed_up = functools.partial(accelerate, precision="strict", fullgraph=True)
    assert_same_calls(speed_up, encoder, [(torch.randn(2, 5, 16), None, mask)], device)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_deep_encoder_with_and_without_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    x, mask = torch.randn(2, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
    encoder = randomized(nn.TransformerEncoder(layer, 8))
    assert_same_calls(accelerate, encoder, [(x,), (x, None, mask)], "cpu")
    fast = accelerate(encoder.layers[0], x)
    nested = torch.nested.nested_tensor([x[0], x[1, :2]])
    assert_same(fast(nested).unbind(), encoder.layers[0](nested).unbind())
    with torch.autocast("cpu"):
        assert_same(fast(x), encoder.layers[0](x), 5e-2)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_attention(norm_first, device):
    speed_up = functools.partial(accelerate, precision="strict", fullgraph=True)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    x, causal = torch.randn(2, 5, 16), torch.ones(5, 5).triu(1).bool()
    assert_same_calls(speed_up, nn.Sequential(randomized(layer)), [(x,)], device)
    attention, x, causal = layer.self_attn, x.to(device), causal.to(device)
    with torch.inference_mode():
        ours, theirs = (f(x, x, x, attn_mask=causal) for f in (speed_up(attention), attention))
    assert_same(ours, theirs)
