"""BatchNorm, LayerNorm, Softmax and a pointwise chain, beside PyTorch, torch.compile and the floor.

Each is captured, and timed as a CUDA graph, so that no time is Python's. Needs the Python package.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import common
import onnx
import torch
from torch import Tensor
from torch.nn import functional

import fuseline

TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3}
ONNX_TYPES = {torch.float32: "float", torch.float16: "float16"}


@dataclass(frozen=True)
class Case:
    """One function as ONNX nodes and for PyTorch. Both take `inputs` and `constants` by name."""

    nodes: str
    function: Callable[..., Tensor]  # Returns y.
    inputs: dict[str, Tensor]
    constants: dict[str, Tensor] = field(default_factory=dict)
    passes: int = 2  # The reads and writes of a tensor as large as x that it cannot do without.
    statistics: tuple[str, ...] = ()  # Further outputs.

    def model(self) -> bytes:
        element = ONNX_TYPES[self.inputs["x"].dtype]
        inputs = ", ".join(f"{element}{list(x.shape)} {name}" for name, x in self.inputs.items())
        outputs = ", ".join(f"{element}[] {name}" for name in ("y", *self.statistics))
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => ({outputs}) {{{self.nodes}}}'
        )
        for name, x in self.constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(x.numpy(force=True), name))
        return model.SerializeToString()


def parameters(size: int, like: Tensor, *names: str) -> dict[str, Tensor]:
    return {name: like.new_empty(size).uniform_(0.5, 1.5) for name in names}


def batch_norm_inference(x: Tensor) -> Case:
    return Case(
        "y = BatchNormalization(x, weight, bias, mean, variance)",
        lambda x, weight, bias, mean, variance: functional.batch_norm(
            x, mean, variance, weight, bias
        ),
        {"x": x},
        parameters(x.shape[1], x, "weight", "bias", "mean", "variance"),
    )


def batch_norm_training(x: Tensor) -> Case:
    return Case(
        "y, new_mean, new_variance = "
        "BatchNormalization<training_mode = 1>(x, weight, bias, mean, variance)",
        lambda x, weight, bias, mean, variance: functional.batch_norm(
            x, mean, variance, weight, bias, training=True
        ),
        {"x": x, **parameters(x.shape[1], x, "mean", "variance")},
        parameters(x.shape[1], x, "weight", "bias"),
        passes=3,
        statistics=("new_mean", "new_variance"),
    )


def layer_norm(x: Tensor) -> Case:
    return Case(
        "y = LayerNormalization(x, weight, bias)",
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        {"x": x},
        parameters(x.shape[-1], x, "weight", "bias"),
    )


def softmax(x: Tensor) -> Case:
    return Case("y = Softmax(x)", lambda x: x.softmax(-1), {"x": x})


def chain(x: Tensor) -> Case:
    def ten_ops(x: Tensor, z: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        b = x * weight + bias
        return (-(b * b.sigmoid() - z).tanh().abs() + x).relu()

    return Case(
        """a = Mul(x, weight)  b = Add(a, bias)  c = Sigmoid(b)  d = Mul(b, c)  e = Sub(d, z)
           f = Tanh(e)  g = Abs(f)  h = Neg(g)  i = Add(h, x)  y = Relu(i)""",
        ten_ops,
        {"x": x, "z": torch.randn_like(x)},
        parameters(x.shape[-1], x, "weight", "bias"),
        passes=3,
    )


BATCH_SHAPES = [(64, 64, 512, 512), (256, 256, 56, 56), (65536, 1024), (1048576, 32)]
CASES = [
    *((batch_norm_inference, shape, torch.float32) for shape in BATCH_SHAPES),
    *((batch_norm_training, shape, torch.float32) for shape in BATCH_SHAPES),
    (layer_norm, (65536, 1024), torch.float32),
    (layer_norm, (32768, 4096), torch.float16),
    (softmax, (65536, 1024), torch.float32),
    (softmax, (2048, 50257), torch.float32),
    (softmax, (1024, 131072), torch.float16),
    (softmax, (700000, 197), torch.float16),
    (chain, (65536, 1024), torch.float32),
]


def time_replays(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """The time of a replay, and what the last one gave."""
    latest: dict[str, Tensor] = {}
    replay = common.as_cuda_graph(lambda: latest.update(y=call()))
    return common.median_us(replay, seconds=0.03), latest["y"]


def measure(case: Case) -> list[float]:
    """The times of PyTorch, torch.compile and Fuseline."""
    torch.compiler.reset()
    compiled = torch.compile(case.function, dynamic=False)
    session = fuseline.Session(case.model(), device="cuda")
    arguments = case.inputs | case.constants
    eager_us, expected = time_replays(functools.partial(case.function, **arguments))
    compiled_us, _ = time_replays(functools.partial(compiled, **arguments))
    our_us, actual = time_replays(lambda: session.run(case.inputs)["y"])
    common.require_close("y", actual, expected, TOLERANCES[expected.dtype])
    return [eager_us, compiled_us, our_us]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = sorted({make.__name__ for make, _, _ in CASES})
    parser.add_argument("--case", action="append", choices=names, help="default: all")
    wanted = parser.parse_args(argv).case or names

    torch.manual_seed(0)
    ceilings = common.measure_ceilings()
    rows = []
    for make, shape, dtype in CASES:
        if make.__name__ not in wanted:
            continue
        x = torch.randn(shape, dtype=dtype, device="cuda")
        case = make(x)
        times = measure(case)
        floor = ceilings.floor_us(case.passes * x.nbytes)
        operand = " x ".join(map(str, shape)) + ("" if dtype == torch.float32 else ", fp16")
        rows.append([make.__name__, operand, *times, floor, times[-1] / floor])
    print(f"{ceilings}; microseconds")
    common.print_table(
        ["case", "x", "PyTorch", "torch.compile", "Fuseline", "floor", "over floor"], rows
    )
