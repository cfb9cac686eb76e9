"""The triangle update as real models write it, and their transition, in bfloat16 at width 128.

Needs the Python package, through which Fuseline's results are checked.
"""

import copy
import tempfile
from pathlib import Path

import common
import torch
import triangle_models as models
from torch import Tensor, nn
from triangle_models import HIDDEN

import fuseline

WIDTH = 128
SIDES = [512, 1001, 1024]


def floor_us(module: nn.Module, n: int, ceilings: common.Ceilings) -> float:
    """The sum over the fused stages, each at the larger of its bytes and its operations."""
    d, h = WIDTH, HIDDEN
    if isinstance(module, models.Transition):
        stages = [(4 * d, 24 * d * d)]
    else:
        stages = [(2 * d + 4 * h, 8 * d * h), (6 * h, 2 * n * h), (2 * h + 4 * d, 2 * d * (d + h))]
    return sum(ceilings.floor_us(n * n * moved, n * n * flops) for moved, flops in stages)


def measure(module: nn.Module, n: int, program: Path) -> list[float]:
    """The times of Fuseline and of PyTorch, and Fuseline's error."""
    inputs: dict[str, Tensor] = {"x": torch.randn(1, n, n, WIDTH, device="cuda").bfloat16()}
    if isinstance(module, models.PackedBlock):
        inputs["mask"] = torch.randint(2, (1, n, n), device="cuda").bfloat16()
    wide_inputs = {name: tensor.float() for name, tensor in inputs.items()}
    expected = models.exact_result(copy.deepcopy(module).float(), wide_inputs)
    with tempfile.TemporaryDirectory() as folder:
        model = models.export_for_any_size(module, inputs, Path(folder) / "block.onnx")
        actual = fuseline.Session(model, device="cuda").run(inputs)["y"]
        error = common.require_close(f"Fuseline at N = {n}", actual, expected, 2e-2)
        ours = models.bench_on_gpu(program, model, inputs)["median_us"]
    return [ours, common.median_us(lambda: module(**inputs), seconds=0.05), error]


def main(argv: list[str]) -> None:
    program = common.make_parser(__doc__).parse_args(argv).fuseline
    ceilings = common.measure_ceilings()
    print(ceilings)
    torch.manual_seed(0)
    modules: dict[str, nn.Module] = {
        "outgoing": models.PackedBlock(WIDTH, incoming=False),
        "incoming": models.PackedBlock(WIDTH, incoming=True),
        "SwiGLU transition": models.Transition(WIDTH),
    }
    common.print_table(
        ["us", "N", "floor", "Fuseline", "PyTorch", "error"],
        (
            [name, n, floor_us(module, n, ceilings), *measure(module.cuda().bfloat16(), n, program)]
            for name, module in modules.items()
            for n in SIDES
        ),
    )
