"""The seven benchmarks of GPU MODE's `trimul` leaderboard, beside PyTorch and the floor.

Needs the Python package, through which Fuseline's results are checked.
"""

import importlib.util
import statistics
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path

import common
import torch
import triangle_models as models
from torch import Tensor
from triangle_models import HIDDEN, LeaderboardBlock, Problem

import fuseline

PROBLEMS = [
    Problem(256, 2, 128),
    Problem(768, 1, 128, cauchy=True),
    Problem(256, 2, 384, masked=True),
    Problem(512, 1, 128),
    Problem(1024, 1, 128, cauchy=True),
    Problem(768, 1, 384, masked=True),
    Problem(1024, 1, 384),
]

# From a block and its inputs to the call that is checked and timed.
Rival = Callable[[LeaderboardBlock, dict[str, Tensor]], Callable[[], Tensor]]


def stage_floors_us(problem: Problem, ceilings: common.Ceilings) -> list[float]:
    """The floors of the three stages, with 16-bit values between them."""
    d, h, pairs = problem.width, HIDDEN, problem.batch * problem.n**2
    stages = [(4 * d + 6 * h, 10 * d * h), (6 * h, 2 * problem.n * h), (4 * h + 4 * d, 2 * d * h)]
    return [ceilings.floor_us(pairs * moved, pairs * flops) for moved, flops in stages]


def eager(block: LeaderboardBlock, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    torch.set_float32_matmul_precision("high")
    return lambda: block(**inputs)


def compiled(block: LeaderboardBlock, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    forward = torch.compile(block, dynamic=False)

    def call() -> Tensor:
        with torch.autocast("cuda", torch.float16):
            y: Tensor = forward(**inputs)
        return y

    return call


def load_submission(file: Path) -> Rival:
    # Submissions import two names for type annotations from the leaderboard's own module.
    task = types.ModuleType("task")
    vars(task).update(input_t=tuple, output_t=Tensor)
    sys.modules.setdefault("task", task)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    if spec is None or spec.loader is None:
        raise SystemExit(f"{file} is not a Python module")
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def prepare(block: LeaderboardBlock, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
        config = {"dim": inputs["x"].shape[-1], "hidden_dim": HIDDEN}
        data = (inputs["x"], inputs["mask"], dict(block.state_dict()), config)
        return lambda: module.custom_kernel(data)

    return prepare


def measure(
    problem: Problem, program: Path, rivals: dict[str, Rival]
) -> tuple[dict[str, float], list[float]]:
    """The times of Fuseline and the rivals, and those of Fuseline's three steps."""
    block, inputs = problem.make()
    expected = models.exact_result(block, inputs)
    with tempfile.TemporaryDirectory() as folder:
        model = models.export_for_any_size(block, inputs, Path(folder) / "block.onnx")
        session = fuseline.Session(model, device="cuda")
        models.tolerance_used(f"Fuseline at {problem}", session.run(inputs)["y"], expected)
        report = models.bench_on_gpu(program, model, inputs, "--profile")
    times = {"Fuseline": report["median_us"]}
    for name, rival in rivals.items():
        call = rival(block, inputs)
        with torch.no_grad():
            models.tolerance_used(f"{name} at {problem}", call(), expected)
        times[name] = common.median_us(call, seconds=0.1)
    return times, [node["median_us"] for node in report["profile"]]


def main(argv: list[str]) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument(
        "--submission", type=Path, action="append", default=[], help="a leaderboard entry to time"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args(argv)
    rivals: dict[str, Rival] = {file.stem: load_submission(file) for file in arguments.submission}
    rivals["PyTorch, TF32"] = eager
    if not arguments.no_compile:
        rivals["torch.compile, fp16"] = compiled

    ceilings = common.measure_ceilings()
    print(ceilings)
    columns, stage_rows = [], []
    for problem in PROBLEMS:
        times, stages = measure(problem, arguments.fuseline, rivals)
        floors = stage_floors_us(problem, ceilings)
        columns.append({"three-stage floor": sum(floors), **times})
        cells = (f"{time:.0f} ({floor:.0f})" for time, floor in zip(stages, floors, strict=True))
        stage_rows.append([problem, *cells])
        print(problem, {name: round(time) for name, time in times.items()}, file=sys.stderr)
    rows = {name: [column[name] for column in columns] for name in columns[0]}
    common.print_table(
        ["us at N,B,D", *map(str, PROBLEMS), "geomean"],
        ([name, *times, statistics.geometric_mean(times)] for name, times in rows.items()),
    )
    print("Each step on its own, with a launch, and its floor:")
    common.print_table(["us at N,B,D", "projections", "contraction", "output"], stage_rows)
