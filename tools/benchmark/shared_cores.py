"""How much a CPU call slows down when other processes run the same model on the same cores.

Each time is the mean call of the slowest process, over a second. It needs the Python package.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import common
import numpy as np
import scaling

import fuseline

BLOCKS = 8
SIDES = [8, 16, 64]


def mean_call_ms(model: Path, side: int, all_ready: Barrier) -> float:
    session = fuseline.Session(model, device="cpu")
    pairs = (1, side, side)
    inputs = {
        "x": np.random.default_rng(0).standard_normal((*pairs, scaling.WIDTH), np.float32),
        "mask": np.ones((*pairs, 1), np.float32),
    }
    session.run(inputs)
    all_ready.wait()
    begun = time.perf_counter()
    calls = 0
    while (elapsed := time.perf_counter() - begun) < 1:
        session.run(inputs)
        calls += 1
    return elapsed / calls * 1e3


def slowest_ms(model: Path, side: int, processes: int) -> float:
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(processes) as pool:
        all_ready = manager.Barrier(processes)
        runs = [pool.submit(mean_call_ms, model, side, all_ready) for _ in range(processes)]
        return max(run.result() for run in runs)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--trials", type=int, default=7)
    flags = parser.parse_args(argv)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "stack.onnx"
        scaling.write_stack(BLOCKS, model)
        for side in SIDES:
            trials = [
                (slowest_ms(model, side, 1), slowest_ms(model, side, flags.processes))
                for _ in range(flags.trials)
            ]
            alone = min(times[0] for times in trials)
            shared = [times[1] for times in trials]
            rows.append([side, alone, statistics.median(shared), max(shared), max(shared) / alone])
    common.print_table(["N", "alone, ms", "shared, median", "shared, worst", "worst ratio"], rows)
