"""How long the triangle block takes to start, and what a new N costs. Needs the Python package."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import common
import torch
import triangle_models as models
from triangle_models import Problem

import fuseline

FIRST_SIDE = 256
NEW_SIDES = [257, 100, 333, 512, 1001, 1024, 17, 1500]


def seconds_to_first_result(program: Path, model: Path, width: int, cache: Path) -> float:
    """By the wall clock, from the start of a process to its exit."""
    shape = f"--shape=x=1x64x64x{width}"
    begun = time.perf_counter()
    subprocess.run(
        [program, "run", model, "--device=cuda", shape],
        env=os.environ | {"FUSELINE_CACHE_DIR": str(cache)},
        capture_output=True,
        check=True,
    )
    return time.perf_counter() - begun


def first_call_excess_ms(session: fuseline.Session, n: int, width: int) -> float:
    """How much longer the first call at `n` takes than a repeat, by the wall clock."""
    inputs = Problem(n, 1, width).make()[1]
    torch.empty_like(inputs["x"])  # Leaves PyTorch with a block for the output.
    torch.cuda.synchronize()

    def call() -> None:
        session.run(inputs)
        torch.cuda.synchronize()

    first = common.time_one_call(call, "cpu")
    return (first - common.median_us(call, "cpu", seconds=0)) / 1e3


def measure(program: Path, width: int) -> list[float]:
    block, inputs = Problem(FIRST_SIDE, 1, width).make()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = models.export_for_any_size(block, inputs, folder / "block.onnx")
        starts = [seconds_to_first_result(program, model, width, folder) for _ in range(2)]
        session = fuseline.Session(model, device="cuda")
    models.tolerance_used("Fuseline", session.run(inputs)["y"], models.exact_result(block, inputs))
    return [*starts, max(first_call_excess_ms(session, n, width) for n in NEW_SIDES)]


def main(argv: list[str]) -> None:
    program = common.make_parser(__doc__).parse_args(argv).fuseline
    print(torch.cuda.get_device_name())
    common.print_table(
        ["D", "start, empty cache, s", "start, warm cache, s", "a new N, at most, ms"],
        ([width, *measure(program, width)] for width in (128, 384)),
    )
