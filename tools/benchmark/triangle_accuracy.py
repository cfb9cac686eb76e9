"""The `trimul` leaderboard's test shapes, and three odd sizes, at the leaderboard's tolerance."""

import itertools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common
import torch
import triangle_models as models
from triangle_models import Problem

SHAPES = [
    (1024, 1, 768),
    (1024, 1, 384),
    (768, 2, 128),
    (256, 1, 128),
    (128, 1, 768),
    (64, 2, 256),
    (32, 1, 128),
    (333, 1, 128),
    (17, 2, 384),
    (1, 1, 128),
]
# Most of the time goes in passing tensors through files, so a few cases are in flight at once.
CASES_AT_ONCE = 4
torch_lock = threading.Lock()


def check(problem: Problem, program: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        with torch_lock:
            block, inputs = problem.make()
            expected = models.exact_result(block, inputs)
            model = models.export_for_any_size(block, inputs, Path(folder) / "block.onnx")
            torch.cuda.empty_cache()
        ours = common.bench_fuseline(program, model, inputs, "--device=cuda")
    with torch_lock:
        return models.tolerance_used(f"{problem!r}", ours.outputs["y"], expected)


def main(argv: list[str]) -> None:
    program = common.make_parser(__doc__).parse_args(argv).fuseline
    kinds = list(itertools.product([False, True], repeat=2))
    with ThreadPoolExecutor(CASES_AT_ONCE) as pool:
        results = [
            [pool.submit(check, Problem(*shape, *kind), program) for kind in kinds]
            for shape in SHAPES
        ]
        print("The largest share of the tolerance that an element uses:")
        common.print_table(
            ["N,B,D", "normal", "Cauchy", "masked, normal", "masked, Cauchy"],
            (
                [Problem(*shape), *(result.result() for result in row)]
                for shape, row in zip(SHAPES, results, strict=True)
            ),
        )
