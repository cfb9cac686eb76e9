"""Each supported op over very long, very wide and tiny shapes, against PyTorch's own kernels.

A model of one node is checked against float64, and replayed as a CUDA graph, as PyTorch's call is,
unless it waits for a size. A cell is Fuseline's time over PyTorch's, each the least of a few calls.
The exit status is 1 if any passes 3, if a result is wrong, or if an op of docs/operators.md is
neither timed nor left out for a reason.
"""

import argparse
import contextlib
import fcntl
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Final

import common
import numpy as np
import op_cases
import op_operands
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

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
OPSETS = {"": 29, "com.microsoft": 1}
MOST_CALLS = 5
LONG_CALL_US = 2000  # One of these is enough.


def op_of(case: str) -> str:
    return case.partition(",")[0]


def supported_ops() -> set[str]:
    page = (Path(__file__).resolve().parents[2] / "docs/operators.md").read_text()
    return set(re.findall(r"^\| ((?:com\.microsoft\.)?[A-Z]\w*) \|", page.split("## Ops")[1], re.M))


def report_coverage() -> list[str]:
    """Returns the ops that are neither timed nor left out."""
    supported, timed = supported_ops(), set(map(op_of, op_cases.CASES))
    print(f"{len(op_cases.CASES)} cases time {len(timed)} of the {len(supported)} supported ops.")
    for reason, ops in op_cases.LEFT_OUT.items():
        print(f"Left out, because {reason}: {ops.replace(' ', ', ')}")
    return sorted(supported - timed - set(" ".join(op_cases.LEFT_OUT.values()).split()))


def model_of(op: str, node: op_operands.Node, x: Tensor) -> tuple[bytes, dict[str, Tensor]]:
    """The model and its inputs. The matrix is one, so that even a call of no others is on a GPU."""
    inputs, constants, names = {"x": x}, [], []
    for index, operand in enumerate(node.operands):
        names.append("" if operand is None else f"operand_{index}")
        if isinstance(operand, float):
            operand = nn.Parameter(x.new_tensor(operand))
        if isinstance(operand, nn.Parameter):
            operand = operand.numpy(force=True)
        if isinstance(operand, Tensor):
            inputs[names[-1]] = op_operands.copy(operand)
        elif operand is not None:
            constants.append(numpy_helper.from_array(np.asarray(operand), names[-1]))

    def declared(name: str, tensor: Tensor) -> Any:
        element = helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=tensor.dtype).numpy().dtype)
        return helper.make_tensor_value_info(name, element, tensor.shape)

    domain, _, name = op.rpartition(".")
    results = ["y", "rest"] if op == "Split" else ["y"]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **node.attributes)],
        op,
        [declared(*item) for item in inputs.items()],
        [helper.make_empty_tensor_value_info("y")],
        constants,
    )
    opsets = [helper.make_opsetid(*item) for item in OPSETS.items()]
    return helper.make_model(graph, opset_imports=opsets).SerializeToString(), inputs


def check(op: str, result: Tensor, exact: Tensor) -> None:
    """Of random numbers, only the spread is compared, and only where there are many."""
    result, exact = result.flatten(), exact.flatten()
    if op in op_cases.DRAW_AT_RANDOM:
        if len(exact) > 10_000:
            common.require_close("the spread", result.double().std(), exact.double().std(), 0.05)
    elif not torch.equal(result, exact := exact.to(result.dtype)):
        common.require_close("the result", result, exact, common.TOLERANCES["fast"])


@contextlib.contextmanager
def turn_at_the_gpu(lock: Path, kind: int) -> Iterator[None]:
    with lock.open("a") as file:
        fcntl.flock(file, kind)
        yield
        torch.cuda.synchronize()


def least_us(call: Callable[[], object]) -> float:
    times = [common.time_one_call(call, DEVICE)]
    while len(times) < MOST_CALLS and (len(times) < 2 or min(times) < LONG_CALL_US):
        times.append(common.time_one_call(call, DEVICE))
    return min(times)


def measure(case: str, x: Tensor, lock: Path) -> tuple[float, float]:
    """Fuseline's time and PyTorch's."""
    op, node = op_of(case), op_cases.CASES[case](x)
    model, inputs = model_of(op, node, x)
    operands = [op_operands.copy(y) for y in node.operands if isinstance(y, Tensor)]
    calls = [partial(fuseline.Session(model, device=DEVICE).run, inputs)]
    calls.append(partial(node.pytorch, *operands))
    result, _ = (call() for call in calls)
    with turn_at_the_gpu(lock, fcntl.LOCK_SH):
        exact = node.pytorch(*(y.double() if y.is_floating_point() else y for y in operands))
        check(op, result["y"], exact)
    timed: list[Callable[[], object]] = [*calls]
    if op not in op_cases.WAIT_FOR_A_SIZE:
        timed[0] = common.capture(calls[0])
        if op != "Det":  # PyTorch's solver cannot be captured.
            timed[1] = common.capture(calls[1])
    with turn_at_the_gpu(lock, fcntl.LOCK_EX):
        ours, theirs = map(least_us, timed)
        if ours > MOST_RATIO * theirs:  # Another process's first call may have come between.
            ours, theirs = min(ours, least_us(timed[0])), min(theirs, least_us(timed[1]))
    return ours, theirs


def measure_row(case: str, arguments: argparse.Namespace, lock: Path) -> list[str]:
    """Prints a cell for each shape, and returns what failed."""
    cells, failures = [], []
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for shape in arguments.shapes:
            torch.manual_seed(0)
            x = torch.randn(SHAPES[shape], device=DEVICE, dtype=TYPES[arguments.type]) / 16
            try:
                ours, theirs = measure(case, x, lock)
            except (RuntimeError, ValueError, MemoryError) as error:
                cells.append("failed")
                failures.append(f"{case} ({shape}): {str(error).splitlines()[0]}")
                continue
            cells.append(f"{ours:.0f} / {theirs:.0f}")
            if ours > MOST_RATIO * theirs:
                failures.append(f"{case} ({shape}): {ours / theirs:.1f} times PyTorch's time")
    torch.cuda.empty_cache()
    print(f"| {case} | {' | '.join(cells)} |", *failures, sep="\n  ", flush=True)
    return failures


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    ops = sorted(set(map(op_of, op_cases.CASES)))
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops, metavar="OP")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--type", choices=TYPES, default="float16")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes")
    arguments = parser.parse_args(argv)
    failures = [f"{op} has no case" for op in report_coverage()]
    cases = [case for case in op_cases.CASES if op_of(case) in arguments.ops]
    print(f"| us, {arguments.type} | {' | '.join(arguments.shapes)} |", flush=True)
    with (
        tempfile.NamedTemporaryFile() as lock,  # A process holds it alone while it times.
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool,
    ):
        row = partial(measure_row, arguments=arguments, lock=Path(lock.name))
        for failed in pool.map(row, cases):
            failures += failed
    print(torch.cuda.get_device_name())
    if failures:
        raise SystemExit("\n".join(failures))
