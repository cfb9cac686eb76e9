"""Single ops over very long, very wide and tiny shapes, against PyTorch's own kernels.

Each op is exported to ONNX, checked, and replayed as a CUDA graph, as PyTorch's call is. A cell is
Fuseline's time over PyTorch's. The exit status is 1 if any passes 3.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final

import common
import torch
from torch import Tensor, nn
from torch.nn import functional

import fuseline

DEVICE: Final = "cuda"
MOST_RATIO = 3
SHAPES = {
    "long": (1, 1 << 22),
    "wide": (64, 1 << 17),
    "square": (4096, 4096),
    "tall": (1 << 19, 8),
    "tiny": (3, 5),
}
TYPES = {"float16": torch.float16, "float32": torch.float32}


def planes(x: Tensor) -> Tensor:
    """Each row as one channel of an image."""
    return x.unflatten(1, (2048 if x.shape[1] > 4096 else 1, -1))[None]


def filters(x: Tensor, *shape: int) -> Tensor:
    return torch.linspace(-1, 1, int(torch.Size(shape).numel()), device=x.device).view(shape).to(x)


# Each takes a matrix `x`, and indices `i` of its shape into its rows and `j` into its first axis.
Op = Callable[[Tensor, Tensor, Tensor], Tensor]
OPS: dict[str, Op] = {
    "add": lambda x, i, j: x + x[:1],
    "gelu": lambda x, i, j: functional.gelu(x),
    "where": lambda x, i, j: torch.where(x > 0, x, x[:, :1]),
    "cast": lambda x, i, j: (x * 64).to(torch.int32),
    "transpose": lambda x, i, j: x.T.clone(memory_format=torch.contiguous_format),
    "concat": lambda x, i, j: torch.cat([x, x[:, 1:]], 1),
    "slice": lambda x, i, j: x[:, 1::2].clone(),
    "flip": lambda x, i, j: x.flip(1),
    "pad": lambda x, i, j: functional.pad(x, (1, 2)),
    "reflect": lambda x, i, j: functional.pad(x[None], (2, 2), "reflect"),
    "tile": lambda x, i, j: x.repeat(1, 2),
    "triangle": lambda x, i, j: x.tril(),
    "sum": lambda x, i, j: x.sum(1),
    "sum of columns": lambda x, i, j: x.sum(0),
    "max": lambda x, i, j: x.amax(1),
    "variance": lambda x, i, j: x.var(1, correction=0),
    "log softmax": lambda x, i, j: x.log_softmax(1),
    "log softmax of columns": lambda x, i, j: x.log_softmax(0),
    "layer norm": lambda x, i, j: functional.layer_norm(x, x.shape[1:]),
    "argmax": lambda x, i, j: x.argmax(1),
    "argmax of columns": lambda x, i, j: x.argmax(0),
    "top 4": lambda x, i, j: x.topk(4).values,
    "top eighth": lambda x, i, j: x.topk(max(x.shape[1] // 8, 2)).values,
    "sort": lambda x, i, j: x.sort(descending=True).values,
    "cumsum": lambda x, i, j: x.cumsum(1),
    "cumsum of columns": lambda x, i, j: x.cumsum(0),
    "gather": lambda x, i, j: x.gather(1, i),
    "select rows": lambda x, i, j: x.index_select(0, j),
    "select columns": lambda x, i, j: x.index_select(1, i[0]),
    "scatter": lambda x, i, j: x.scatter(1, i, torch.ones_like(x)),
    "scatter add": lambda x, i, j: x.scatter_add(1, i, x),
    "scatter add of few": lambda x, i, j: x.scatter_add(1, i[:, :1], x[:, :1]),
    "matrix by vector": lambda x, i, j: x @ x[0],
    "vector by matrix": lambda x, i, j: x[:, 0] @ x,
    "convolution": lambda x, i, j: functional.conv1d(x[:, None], filters(x, 4, 1, 5), padding=2),
    "depthwise": lambda x, i, j: functional.conv1d(
        x[None], filters(x, len(x), 1, 5), padding=2, groups=len(x)
    ),
    "max pool": lambda x, i, j: functional.max_pool2d(planes(x), 3, 2, 1),
    "average pool": lambda x, i, j: functional.avg_pool2d(planes(x), 3, 1, 1),
    "resize": lambda x, i, j: functional.interpolate(x[None], scale_factor=2, mode="linear"),
}


class Wrapped(nn.Module):
    def __init__(self, op: Op) -> None:
        super().__init__()
        self.op = op

    def forward(self, x: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return self.op(x, i, j)


def inputs_of(shape: tuple[int, int], dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        "x": torch.randn(shape, device=DEVICE).to(dtype) / 16,
        "i": torch.randint(shape[1], shape, device=DEVICE),
        "j": torch.randint(shape[0], shape[:1], device=DEVICE),
    }


def measure(name: str, inputs: dict[str, Tensor]) -> tuple[float, float]:
    """Fuseline's time and PyTorch's."""
    module = Wrapped(OPS[name])
    with tempfile.TemporaryDirectory() as folder:
        model = common.export(module, inputs, ["y"], Path(folder) / "op.onnx")
        session = fuseline.Session(model, device=DEVICE)
    used = {key: inputs[key] for key in session.input_names}
    exact = module(inputs["x"].double(), inputs["i"], inputs["j"])
    result = session.run(used)["y"]
    if result.any() or exact.any():
        common.require_close(name, result, exact.to(result.dtype), common.TOLERANCES["fast"])
    ours = common.as_cuda_graph(lambda: session.run(used))
    theirs = common.as_cuda_graph(lambda: module(*inputs.values()))
    return common.median_us(ours, seconds=0.002), common.median_us(theirs, seconds=0.002)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--type", choices=TYPES, default="float16")
    arguments = parser.parse_args(argv)
    inputs = [inputs_of(SHAPES[shape], TYPES[arguments.type]) for shape in arguments.shapes]
    times = {name: [measure(name, given) for given in inputs] for name in arguments.ops}
    print(torch.cuda.get_device_name())
    common.print_table(
        [f"us, {arguments.type}", *arguments.shapes],
        (
            [name, *(f"{ours:.0f} / {theirs:.0f} = {ours / theirs:.1f}" for ours, theirs in row)]
            for name, row in times.items()
        ),
    )
    if any(ours > MOST_RATIO * theirs for row in times.values() for ours, theirs in row):
        raise SystemExit(f"some op is more than {MOST_RATIO} times slower than PyTorch")
