"""The `trimul` leaderboard's test shapes, and three odd sizes, at the leaderboard's tolerance.

Needs the Python package.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import common
import triangle_models as models
from triangle_models import Problem

import fuseline

SHAPES = [
    (32, 1, 128),
    (64, 2, 256),
    (128, 1, 768),
    (256, 1, 128),
    (768, 2, 128),
    (1024, 1, 384),
    (1024, 1, 768),
    (1, 1, 128),
    (17, 2, 384),
    (333, 1, 128),
]


def check(problem: Problem) -> float:
    block, inputs = problem.make()
    with tempfile.TemporaryDirectory() as folder:
        model = models.export_for_any_size(block, inputs, Path(folder) / "block.onnx")
        actual = fuseline.Session(model, device="cuda").run(inputs)["y"]
    return models.tolerance_used(f"{problem!r}", actual, models.exact_result(block, inputs))


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    kinds = list(itertools.product([False, True], repeat=2))
    print("The largest share of the tolerance that an element uses:")
    common.print_table(
        ["N,B,D", "normal", "Cauchy", "masked, normal", "masked, Cauchy"],
        ([Problem(*shape), *(check(Problem(*shape, *kind)) for kind in kinds)] for shape in SHAPES),
    )
