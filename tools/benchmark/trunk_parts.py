"""The parts of an AlphaFold 3 style trunk in bfloat16, called from PyTorch through `accelerate`.

--modules names a Python file that defines them: TriangleUpdate, TriangleAttention, Transition,
AttentionPairBias, PairformerBlock, OuterProductMean, PairWeightedAveraging and DiffusionBlock.
cuEquivariance is timed too if it is installed. An error is the norm of the difference from float64,
over that of the part's update.
"""

import argparse
import copy
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import common
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import fuseline.torch

PAIR, SINGLE, MSA, SEQUENCES, TOKEN, SAMPLES, HEADS = 128, 384, 64, 1024, 768, 5, 16
MASKED_TOKENS = 7
LARGEST_CHECKED = 384  # Past this, the scores in float64 take too much memory.


@dataclass(frozen=True)
class Part:
    make: Callable[..., nn.Module]  # Takes the module's own options, such as its spelling.
    inputs: tuple[str, ...]
    has_peer: bool = False


def parts_in(file: Path) -> dict[str, Part]:
    sys.path.append(str(file.parent))
    modules = vars(importlib.import_module(file.stem))

    def part(
        name: str, inputs: str, *args: object, has_peer: bool = False, **fixed: object
    ) -> Part:
        return Part(
            lambda **options: modules[name](*args, **fixed, **options),
            tuple(inputs.split()),
            has_peer,
        )

    return {
        "update": part("TriangleUpdate", "z pairs", PAIR, True, has_peer=True),
        "starting": part("TriangleAttention", "z pairs", PAIR, has_peer=True),
        "ending": part("TriangleAttention", "z pairs", PAIR, starting=False, has_peer=True),
        "transition": part("Transition", "z", PAIR),
        "pair_bias": part("AttentionPairBias", "s z tokens", SINGLE, PAIR),
        "block": part("PairformerBlock", "s z tokens", has_peer=True),
        "outer_product": part("OuterProductMean", "m sequences", MSA, PAIR),
        "averaging": part("PairWeightedAveraging", "m z pairs", MSA, PAIR),
        "diffusion": part("DiffusionBlock", "a a bias samples"),
    }


def make_input(name: str, n: int) -> Tensor:
    tokens = (torch.arange(n, device="cuda") < n - MASKED_TOKENS)[None]
    masks = {
        "tokens": lambda: tokens,
        "pairs": lambda: tokens[..., None] & tokens,
        "sequences": lambda: tokens.repeat(1, SEQUENCES, 1),
        "samples": lambda: tokens.repeat(SAMPLES, 1),
    }
    shapes = {
        "z": (1, n, n, PAIR),
        "s": (1, n, SINGLE),
        "m": (1, SEQUENCES, n, MSA),
        "a": (SAMPLES, n, TOKEN),
        "bias": (1, HEADS, n, n),
    }
    return (masks[name]() if name in masks else torch.randn(shapes[name], device="cuda")).bfloat16()


def with_random_weights(module: nn.Module, gain: float) -> nn.Module:
    torch.manual_seed(0)
    for weight in module.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=gain / math.sqrt(weight.shape[1]))
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    return module.eval().cuda().bfloat16()


def update_error(results: object, exact: object, inputs: list[Tensor]) -> float:
    """Of the last result, away from the masked tokens, where any rounding decides the weights."""
    actual, expected = (pytree.tree_leaves(x)[-1].double() for x in (results, exact))
    n = min(size for size in actual.shape[1:-1] if size != SEQUENCES)
    kept = tuple(slice(n - MASKED_TOKENS if size == n else None) for size in actual.shape[:-1])
    update = expected - next((x for x in inputs if x.shape == actual.shape), 0)
    return float((actual - expected)[kept].norm() / update[kept].norm())


def kernel_times(call: Callable[[], object]) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    return ", ".join(f"{kernel.name[:24]} {kernel.device_time:.0f}" for kernel in kernels)


def measure(name: str, part: Part, arguments: argparse.Namespace) -> Iterator[list[object]]:
    module = with_random_weights(part.make(), arguments.gain)
    fast = fuseline.torch.accelerate(module)
    peer: Callable[..., object] | None = None
    if part.has_peer and importlib.util.find_spec("cuequivariance_torch"):
        peer = with_random_weights(part.make(spelling="cuequivariance"), arguments.gain)
        peer = torch.compile(peer, dynamic=False)
    for n in arguments.sizes:
        inputs = [make_input(input_name, n) for input_name in part.inputs]

        def time(function: Callable[..., object], inputs: list[Tensor] = inputs) -> float:
            return common.median_us(lambda: function(*inputs), seconds=0.05)

        errors: list[float | None] = [None, None]
        if n <= LARGEST_CHECKED:
            exact = copy.deepcopy(module).double()(*(x.double() for x in inputs))
            errors = [update_error(f(*inputs), exact, inputs) for f in (fast, module)]
        ours = time(fast)
        replayed = common.median_us(common.as_cuda_graph(partial(fast, *inputs)), seconds=0.05)
        theirs = None if peer is None else time(peer)
        yield [name, n, ours, replayed, theirs, time(module), *errors]
        if arguments.kernels:
            print(f"{name}, {n}: {kernel_times(partial(fast, *inputs))}")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", help="by default, all")
    parser.add_argument("--sizes", nargs="+", type=int, default=[384, 1001, 1024])
    parser.add_argument(
        "--gain", type=float, default=1, help="of the weights; 3 gives large scores"
    )
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time")
    arguments = parser.parse_args(argv)
    parts = parts_in(arguments.modules)
    print(torch.cuda.get_device_name())
    with torch.no_grad():
        common.print_table(
            [
                "us",
                "N",
                "Fuseline",
                "as a graph",
                "cuEquivariance",
                "PyTorch",
                "error",
                "PyTorch's",
            ],
            (
                row
                for name in arguments.parts or parts
                for row in measure(name, parts[name], arguments)
            ),
        )
