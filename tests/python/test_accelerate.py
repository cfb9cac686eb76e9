import copy
import inspect
import json
import pickle
from collections import namedtuple

import onnx
import pytest
import torch
from torch import nn

from fuseline import _native
from fuseline.torch import UnsupportedModuleError, accelerate
from fuseline.torch._module import MOST_VARIANTS
from torch_modules import (
    TOLERANCES,
    Function,
    Tagger,
    assert_agrees,
    esmfold_block,
    esmfold_triangle,
    pair_inputs,
    randomized,
)

pytestmark = pytest.mark.filterwarnings("error:fuseline")
targets = pytest.mark.parametrize(
    ("device", "precision"),
    [pytest.param(*key, marks=[pytest.mark.gpu] if "cuda" in key else []) for key in TOLERANCES],
)


def only_model(fast):
    """The model of a module that has been traced just once."""
    [[variant]] = fast.forward.variants.values()
    return variant.session._model.to_bytes()


def graph_for_all_sizes(fast, folder):
    (folder / "model.onnx").write_bytes(only_model(fast))
    command = f"graph-dump {folder}/model.onnx --device h100 --output {folder}/graph.json"
    assert _native.graph_dump_main(command.encode().split()) == 0
    return json.loads((folder / "graph.json").read_text())


@targets
@pytest.mark.parametrize("outgoing", [True, False])
def test_esmfold_triangle_agrees_at_three_sizes(device, precision, outgoing):
    module = esmfold_triangle(outgoing).to(device)
    fast = accelerate(module, pair_inputs(1, 8, device), precision=precision)
    for batch, n in [(1, 1), (3, 17), (1, 64 if device == "cpu" else 300)]:
        z, mask = pair_inputs(batch, n, device)
        assert_agrees(fast, module, z, mask=mask, tolerance=TOLERANCES[device, precision])
    only_model(fast)


def test_an_example_with_n_equal_to_the_width_leaves_n_free(tmp_path):
    module = esmfold_triangle(True, width=32)
    fast = accelerate(module, pair_inputs(1, 32, "cpu", width=32))
    assert_agrees(fast, module, *pair_inputs(2, 5, "cpu", width=32))
    z, mask = (port["type"] for port in graph_for_all_sizes(fast, tmp_path)["inputs"])
    assert z == mask.replace("]", ",32]")
    assert "32" not in mask.removeprefix("float32")


@targets
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {}), (nn.GRU, {"bidirectional": True})], ids=["LSTM", "GRU"]
)
def test_recurrent_modules_arrive_whole_and_agree_at_three_sizes(device, precision, kind, options):
    module = randomized(Tagger(kind, **options)).to(device)
    fast = accelerate(module, torch.randn(1, 5, 32, device=device), precision=precision)
    for batch, steps in [(1, 1), (10, 7), (3, 100)]:
        x = torch.randn(batch, steps, 32, device=device)
        assert_agrees(fast, module, x, tolerance=TOLERANCES[device, precision])
    ops = [node.op_type for node in onnx.load_from_string(only_model(fast)).graph.node]
    assert ops.count(kind.__name__) == 2


def test_a_state_is_carried_from_call_to_call(device):
    module = randomized(Tagger()).to(device)
    state = tuple(torch.randn(2, 2, 1, 64, device=device))
    fast = accelerate(module, (torch.randn(1, 1, 32, device=device), state), precision="strict")
    x = torch.randn(4, 6, 32, device=device)
    state = tuple(torch.zeros(2, 2, 4, 64, device=device))
    for frames in x.split(2, dim=1):
        assert_agrees(fast, module, frames, state)
        _, state = fast(frames, state)
    only_model(fast)


def test_bfloat16_modules_run_in_their_type(device):
    module = esmfold_triangle(True).to(device, torch.bfloat16)
    z, mask = (x.bfloat16() for x in pair_inputs(2, 12, device))
    fast = accelerate(module, (z[:1, :4, :4], mask[:1, :4, :4]))
    assert fast(z, mask).dtype == torch.bfloat16
    assert_agrees(fast, module, z, mask, tolerance=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triangle", "lstm"])
def test_it_works_inside_a_cuda_graph(name):
    def make_inputs(n):
        return pair_inputs(2, n, "cuda") if name == "triangle" else (torch.randn(2, n, 32).cuda(),)

    module = (esmfold_triangle(True) if name == "triangle" else randomized(Tagger())).cuda()
    fast = accelerate(module, make_inputs(8))
    inputs = make_inputs(40)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = fast(*inputs)

    def replay(*values):
        for tensor, value in zip(inputs, values, strict=True):
            tensor.copy_(value)
        graph.replay()
        return outputs

    for _ in range(3):
        fast(*make_inputs(50))
        assert_agrees(replay, module, *make_inputs(40), tolerance=1e-2)


def test_the_original_is_not_called_again_nor_changed():
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    fast = accelerate(module, torch.randn(2, 4))
    assert module.training
    assert module[1].training
    x = torch.randn(3, 4)
    expected = module[0](x)
    module.register_forward_pre_hook(lambda *_: pytest.fail("the original ran"))
    torch.testing.assert_close(fast(x), expected)


def test_it_has_the_signature_attributes_and_state_of_the_original():
    module = nn.LSTM(4, 8)
    fast = accelerate(module, torch.randn(5, 2, 4))
    assert inspect.signature(fast.forward) == inspect.signature(module.forward)
    assert fast.hidden_size == 8
    assert list(fast.state_dict()) == list(module.state_dict())
    assert repr(fast) == "AcceleratedLSTM(4, 8)"


def test_it_follows_new_weights_and_types():
    x = torch.randn(5, 2, 4)
    parent = nn.Sequential(accelerate(nn.GRU(4, 8), x))
    other = nn.Sequential(nn.GRU(4, 8))
    parent.load_state_dict(other.state_dict())
    assert_agrees(parent, other, x)
    assert_agrees(parent.double(), other, x.double(), tolerance=1e-12)


def test_its_hooks_are_called():
    fast = accelerate(nn.Linear(4, 3), torch.randn(2, 4))
    fast.register_forward_hook(lambda module, args, y: y.shape)
    assert fast(torch.randn(5, 4)) == (5, 3)


def test_it_can_be_copied_and_pickled():
    module = nn.Linear(4, 3)
    fast = accelerate(module, torch.randn(2, 4))
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_agrees(twin, module, torch.randn(5, 4))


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


class Mixer(nn.Module):
    """The weights imply only the sum of two widths, and the gate is broadcast."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 3)

    def forward(self, a, b, gate):
        assert a.shape[:2] == b.shape[:2]
        if a.size(-1) + b.size(-1) != 10:
            raise ValueError("wrong widths")
        return self.linear(torch.cat([a, b], -1)) * gate


def test_only_the_sizes_that_need_it_are_fixed():
    def arguments(batch, steps):
        return torch.randn(batch, steps, 4), torch.randn(batch, steps, 6), torch.randn(batch, 1, 3)

    module = Mixer()
    fast = accelerate(module, dict(zip(["a", "b", "gate"], arguments(1, 5), strict=True)))
    assert_agrees(fast, module, *arguments(3, 8))
    ports = onnx.load_from_string(only_model(fast)).graph.input
    fixed = [[size.dim_value for size in port.type.tensor_type.shape.dim] for port in ports]
    assert fixed == [[0, 0, 4], [0, 0, 6], [0, 1, 0]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[1] > 100 else x + 1,
        lambda x: x / int(x.size(1)),
        lambda x: x / len(x.T),
        lambda x: sum(x[:, i] for i in range(x.shape[1])),
        lambda x: sum(column for column in x.T),
    ],
    ids=["branch", "int", "len", "range", "iteration"],
)
def test_a_trace_is_made_again_only_where_python_would_do_otherwise(function):
    module = Function(function)
    fast = accelerate(module, torch.randn(2, 3))
    assert_agrees(fast, module, torch.randn(5, 3))
    with pytest.warns(RuntimeWarning, match=r"traced again.*(test_accelerate\.py:\d+|Split)"):
        assert_agrees(fast, module, torch.randn(2, 102))
    assert_agrees(fast, module, torch.randn(2, 3))
    assert_agrees(fast, module, torch.randn(4, 102))


def untraceable_mean(x):
    """Stands for a fault of the exporter: the size becomes a constant that nothing sees."""
    with torch._C.DisableTorchFunction():
        count = int(x.shape[1])
    return x.sum(1) / count


@pytest.mark.parametrize(
    "function", [untraceable_mean, lambda x: nn.functional.adaptive_avg_pool1d(x[None], 3)]
)
def test_sizes_are_fixed_where_the_exporter_cannot_leave_them_open(function):
    module = Function(function)
    fast = accelerate(module, torch.randn(2, 6))
    with pytest.warns(RuntimeWarning, match=r"traced again.*expects float32\[2,6\]"):
        assert_agrees(fast, module, torch.randn(2, 9))


def test_an_esmfold_block_is_traced_once():
    module = esmfold_block()

    def arguments(batch, n):
        return torch.randn(batch, n, 32), torch.randn(batch, n, n, 16), torch.ones(batch, n)

    fast = accelerate(module, arguments(1, 6))
    assert_agrees(fast, module, *arguments(2, 9))


def test_a_transformer_layer_is_traced_once():
    module = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.RMSNorm(16))
    fast = accelerate(module.eval(), torch.randn(1, 6, 16))
    assert_agrees(fast, module, torch.randn(2, 9, 16))


def test_past_the_limit_of_traces_the_original_runs():
    module = Function(lambda x, scale: x * scale)
    x = torch.randn(3)
    fast = accelerate(module, (x, 1))
    for scale in range(1, MOST_VARIANTS + 1):
        assert_agrees(fast, module, x, scale)
    with pytest.warns(RuntimeWarning, match="run the original"):
        assert_agrees(fast, module, x, 100)


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Function(lambda x: x if x.sum() > 0 else -x), r"test_accelerate\.py:\d+ reads a value"),
        (Function(lambda x: x * x.max().item()), "depends on the inputs' data"),
        (Function(lambda x: torch.from_numpy(x.numpy() + 1) + x), "depends on the inputs' data"),
        (Function(lambda x: torch.fft.rfft(x).real), "fft_rfft"),
        (Function(lambda x: x.nonzero()), "NonZero"),
        (Function(lambda x: x + torch.randn_like(x)), "Random"),
        (Function(lambda x: x.mul_(2)), "writes into its input 'x'"),
        (Function(lambda x: (x + 1, x.shape[0])), "returns a size"),
        (Function(lambda x: (x + 1, object())), "type object"),
        (Function(lambda x: None), "returns no tensor"),
        (Function(lambda x: torch.ones(2)), "depend on no input"),
        (Counter(), "result 0 differs from the module's"),
    ],
)
def test_it_says_why_it_cannot_take_a_module(module, message):
    with pytest.raises(
        UnsupportedModuleError, match=f"cannot accelerate (Function|Counter): .*{message}"
    ):
        accelerate(module, torch.rand(2, 4))


def test_wrong_sizes_get_the_error_of_the_original():
    fast = accelerate(Tagger(), torch.randn(1, 5, 32))
    with pytest.raises(RuntimeError, match="Expected 32, got 31"):
        fast(torch.randn(1, 5, 31))
    only_model(fast)


def test_it_traces_under_inference_mode_and_autocast():
    module = nn.Linear(4, 3)
    with torch.inference_mode(), torch.autocast("cpu"):
        fast = accelerate(module, torch.randn(2, 4))
    assert_agrees(fast, module, torch.randn(5, 4))


@pytest.mark.filterwarnings("error:Dynamo")
def test_it_may_be_part_of_a_compiled_module():
    module = nn.Sequential(nn.ReLU(), nn.Linear(4, 3))
    parent = nn.Sequential(nn.ReLU(), accelerate(module[1], torch.randn(2, 4)))
    assert_agrees(torch.compile(parent, backend="eager"), module, torch.randn(5, 4))


def test_a_backward_pass_is_refused():
    fast = accelerate(nn.Linear(4, 4), torch.randn(2, 4))
    x = torch.randn(2, 4, requires_grad=True)
    loss = (x + fast(x)).sum()
    with pytest.raises(RuntimeError, match="inference only"):
        loss.backward()
