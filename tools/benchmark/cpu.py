"""The CPU back end beside ONNX Runtime, with the same threads, in alternating processes.

Each time is the median over the rounds of a process's median call. Memory is a process's peak
resident set, as GNU time reports it; ONNX Runtime's is less that of Python and its imports.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import common
import lstm
import numpy as np
import onnx
import onnxruntime
import torch
import triangle_models

Arrays = dict[str, Any]
# Writes a model into the folder if need be, and returns its path and its inputs.
Maker = Callable[[Path], tuple[Path, Arrays]]


def arrays_of(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def make_pair_block(kind: Callable[[int], torch.nn.Module], folder: Path) -> tuple[Path, Arrays]:
    inputs = {"x": torch.randn(1, 256, 256, 128), "mask": torch.randint(2, (1, 256, 256)).float()}
    block = kind(128)
    return triangle_models.export_for_any_size(block, inputs, folder / "m.onnx"), arrays_of(inputs)


def make_lstm(folder: Path) -> tuple[Path, Arrays]:
    inputs = lstm.make_inputs(lstm.Case())
    model = common.export(lstm.Stack(lstm.Case(), whole=False), inputs, ["y"], folder / "m.onnx")
    return model, arrays_of(inputs)


def make_batchnorm(shape: tuple[int, ...], folder: Path) -> tuple[Path, Arrays]:
    names = ["scale", "bias", "mean", "variance"]
    inputs = {"x": torch.randn(shape), **{name: torch.rand(shape[1]) + 0.5 for name in names}}
    outputs = {"y": shape, "running_mean": shape[1:2], "running_variance": shape[1:2]}

    def declare(name: str, sizes: tuple[int, ...]) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)

    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("BatchNormalization", inputs, outputs, training_mode=1)],
        "batchnorm",
        [declare(name, tuple(tensor.shape)) for name, tensor in inputs.items()],
        [declare(name, sizes) for name, sizes in outputs.items()],
    )
    opset = onnx.helper.make_opsetid("", 15)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[opset], ir_version=8), folder / "m.onnx")
    return folder / "m.onnx", arrays_of(inputs)


def load_case(case: Path, _folder: Path) -> tuple[Path, Arrays]:
    """A folder laid out like a case of ONNX's test suite, with its first data set."""
    graph = onnx.load(case / "model.onnx").graph
    weights = {weight.name for weight in graph.initializer}
    names = [value.name for value in graph.input if value.name not in weights]
    files = (case / f"test_data_set_0/input_{index}.pb" for index in range(len(names)))
    arrays = (onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files)
    return case / "model.onnx", dict(zip(names, arrays, strict=True))


BUILT_IN: dict[str, Maker] = {
    "triangle": partial(make_pair_block, triangle_models.LeaderboardBlock),
    "triangle-attention": partial(make_pair_block, triangle_models.TriangleAttention),
    "lstm": make_lstm,
    "batchnorm-images": partial(make_batchnorm, (32, 256, 56, 56)),
    "batchnorm-rows": partial(make_batchnorm, (16384, 1024)),
    "batchnorm-narrow": partial(make_batchnorm, (262144, 32)),
}


@dataclass(frozen=True)
class Sample:
    median_us: float
    peak_mb: float


def run_process(command: list[object], folder: Path) -> Sample:
    peak = folder / "peak.txt"
    words = [str(word) for word in ["time", "--format=%M", f"--output={peak}", *command]]
    finished = subprocess.run(words, text=True, capture_output=True)
    if finished.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed: {finished.stderr}")
    report = json.loads(finished.stdout)
    peak_kb = int(peak.read_text()) - report.get("interpreter_kb", 0)
    return Sample(report["median_us"], peak_kb / 1024)


def compare(make: Maker, program: Path, threads: int, rounds: int) -> tuple[Sample, Sample]:
    """Fuseline's figures and ONNX Runtime's, once their results are seen to agree."""
    seconds = 0.2
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, arrays = make(folder)
        inputs, ours, theirs = (folder / f"{name}.npz" for name in ["inputs", "ours", "theirs"])
        np.savez(inputs, **arrays)
        flags = [f"--inputs={inputs}", f"--output={ours}", f"--threads={threads}"]
        worker = Path(__file__).with_name("onnx_runtime_bench.py")
        commands: list[list[object]] = [
            [program, "bench", model, "--json", "--device=cpu", f"--seconds={seconds}", *flags],
            [sys.executable, worker, model, inputs, theirs, threads, seconds],
        ]
        samples = [[run_process(command, folder) for command in commands] for _ in range(rounds)]
        with np.load(ours) as actual, np.load(theirs) as expected:
            for output in expected.files:
                pair = (torch.from_numpy(actual[output]), torch.from_numpy(expected[output]))
                common.require_close(
                    f"output {output} of {model}", *pair, common.TOLERANCES["strict"]
                )
    first, second = (
        Sample(statistics.median(s.median_us for s in side), max(s.peak_mb for s in side))
        for side in zip(*samples, strict=True)
    )
    return first, second


def main(argv: list[str]) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", type=Path, help="a folder of further models, as ONNX test cases")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the models to measure")
    flags = parser.parse_args(argv)
    torch.manual_seed(0)
    torch.set_num_threads(1)

    found = sorted(flags.cases.glob("*/model.onnx")) if flags.cases else []
    cases: dict[str, Maker] = {file.parent.name: partial(load_case, file.parent) for file in found}
    makers = BUILT_IN | cases
    if unknown := set(flags.only or []) - set(makers):
        parser.error(f"no model is called {', '.join(unknown)}; there are {', '.join(makers)}")

    print(f"ONNX Runtime {onnxruntime.__version__}, {flags.threads} threads")
    rows, speedups = [], []
    for name in flags.only or makers:
        ours, theirs = compare(makers[name], flags.fuseline.resolve(), flags.threads, flags.rounds)
        speedup = theirs.median_us / ours.median_us
        rows.append([name, ours.median_us, theirs.median_us, speedup, ours.peak_mb, theirs.peak_mb])
        if name in cases:
            speedups.append(speedup)
    header = ["Fuseline, us", "ONNX Runtime, us", "speed-up", "Fuseline, MB", "ONNX Runtime, MB"]
    common.print_table(["model", *header], rows)
    if speedups:
        print(f"geomean over {flags.cases}: {statistics.geometric_mean(speedups):.2f}")
