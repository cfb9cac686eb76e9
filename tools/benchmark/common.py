"""What the benchmarks share.

Every time is the median of single calls, in microseconds: between CUDA events with the data on
the GPU, and by the wall clock on the CPU.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

WARM_UP_CALLS = 3
MOST_CALLS = 200
FEWEST_CALLS = 5
TOLERANCES = {"fast": 1e-2, "strict": 1e-4}  # For `require_close`, by precision.


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    built = Path(__file__).resolve().parents[2] / "build/bin/fuseline"
    parser.add_argument("--fuseline", type=Path, default=built, help="the program to measure")
    return parser


def export(
    module: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    outputs: Sequence[str],
    path: Path,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> Path:
    """Writes `module` as ONNX. `inputs` are in the order of its `forward`."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=dynamic_axes,
            opset_version=17,
            dynamo=False,
        )
    return path


@dataclass(frozen=True)
class Measurement:
    report: dict[str, Any]  # What `fuseline bench --json` printed.
    outputs: dict[str, torch.Tensor]  # Of the last timed call, on the host.

    @property
    def median_us(self) -> float:
        return float(self.report["median_us"])


def bench_report(
    program: Path, model: Path, inputs: Mapping[str, torch.Tensor], *flags: str
) -> dict[str, Any]:
    """What `fuseline bench --json` prints for these inputs and flags, such as "--device=cuda"."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(program.resolve()), "bench", str(model), "--json", *flags]
        for index, (name, tensor) in enumerate(inputs.items()):
            file = Path(folder) / f"input_{index}.npy"
            # NumPy has no bfloat16; Fuseline converts it back without loss.
            np.save(
                file,
                (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True),
            )
            command.append(f"--input={name}={file}")
        finished = subprocess.run(command, text=True, capture_output=True)
    if finished.returncode != 0:
        raise RuntimeError(f"fuseline bench failed: {finished.stderr}")
    return json.loads(finished.stdout)


def bench_fuseline(
    program: Path, model: Path, inputs: Mapping[str, torch.Tensor], *flags: str
) -> Measurement:
    """Like `bench_report`, and also returns the results."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "outputs.npz"
        report = bench_report(program, model, inputs, f"--output={results}", *flags)
        with np.load(results) as arrays:
            return Measurement(report, {name: torch.from_numpy(arrays[name]) for name in arrays})


def plan_of(
    program: Path, model: Path, inputs: Mapping[str, torch.Tensor], *flags: str
) -> dict[str, Any]:
    """The plan for these inputs, as JSON from the graph-dump that lies beside `program`."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "inputs.npz"
        np.savez(archive, **{name: tensor.numpy(force=True) for name, tensor in inputs.items()})
        command = [str(program.resolve().with_name("graph-dump")), str(model), "--stage=plan"]
        command += ["--format=json", f"--inputs={archive}", *flags]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def error_share(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error as a share of the largest expected magnitude. NaN if either holds NaN."""
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {actual.shape}, expected {expected.shape}")
    error = (actual.to(expected.device).float() - expected.float()).abs().max()
    return float(error / expected.float().abs().max())


def require_close(what: str, actual: torch.Tensor, expected: torch.Tensor, share: float) -> float:
    """Returns `error_share`, and raises if it passes `share`."""
    error = error_share(actual, expected)
    if not error <= share:
        raise RuntimeError(f"{what} is wrong: error {error:.2e}, tolerance {share:.0e}")
    return error


def time_one_call(call: Callable[[], object], device: str) -> float:
    if device == "cpu":
        begun = time.perf_counter()
        call()
        return (time.perf_counter() - begun) * 1e6
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream()  # Looking it up takes microseconds.
    for event in (stop, start):  # An event is made when it is first recorded.
        event.record(stream)
    call()
    stop.record(stream)
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3


def median_us(call: Callable[[], object], device: str = "cuda", seconds: float = 0.5) -> float:
    """Times `call` as `fuseline bench` times `Session::run`."""
    with torch.no_grad():
        for _ in range(WARM_UP_CALLS):
            time_one_call(call, device)
        deadline = time.perf_counter() + seconds
        times: list[float] = []
        while len(times) < FEWEST_CALLS or (
            len(times) < MOST_CALLS and time.perf_counter() < deadline
        ):
            times.append(time_one_call(call, device))
    return statistics.median(times)


def capture(call: Callable[[], object]) -> Callable[[], object]:
    """The replay of `call`, which has already run on the current stream, not the default one.

    `torch.cuda.graph` would first collect garbage, which takes longer than many a benchmark.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        call()
    finally:
        graph.capture_end()
    return graph.replay


def as_cuda_graph(call: Callable[[], object]) -> Callable[[], object]:
    """Warms `call` up on a stream of its own, captures it, and returns its replay."""
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        median_us(call, seconds=0)
        torch.cuda.empty_cache()  # A capture cannot reuse what the warm-up has freed.
        return capture(call)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_us: float  # Read plus written, in a large copy.
    flops_per_us: float  # In a large fp16 product.

    def floor_us(self, bytes_moved: float, flops: float = 0) -> float:
        return max(bytes_moved / self.bytes_per_us, flops / self.flops_per_us)

    def __str__(self) -> str:
        return (
            f"{torch.cuda.get_device_name()}: copy {self.bytes_per_us / 1e6:.2f} TB/s, "
            f"fp16 GEMM {self.flops_per_us / 1e6:.0f} TFLOP/s"
        )


def measure_ceilings() -> Ceilings:
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    copy_us = median_us(lambda: target.copy_(source), seconds=0.05)
    side = 8192
    a, b, c = torch.randn(3, side, side, device="cuda", dtype=torch.float16)
    # Briefly, because a long run of products lowers the clock, and with it the ceiling.
    product_us = median_us(lambda: torch.mm(a, b.T, out=c), seconds=0.02)
    return Ceilings(2 * source.nbytes / copy_us, 2 * side**3 / product_us)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table. Floats are rounded for reading; None is a dash."""

    def text(cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
        return "-" if cell is None else str(cell)

    lines = [list(header), ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print("| " + " | ".join(cells) + " |", flush=True)
