"""Models that take a frame at a time, from host memory to host memory, by the wall clock.

Each case is a folder laid out as in ONNX's test suite, and is run on its first data set. ONNX
Runtime runs on one core of the CPU, and gives the results that Fuseline's are checked against.
"""

import tempfile
from pathlib import Path

import common
import cpu
import onnxruntime
import torch


def measure(case: Path, program: Path) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        model, arrays = cpu.load_case(case, Path(folder))
    inputs = {name: torch.tensor(array) for name, array in arrays.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    theirs = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in theirs.get_outputs()]
    expected = dict(zip(names, theirs.run(names, arrays), strict=True))

    plan = common.plan_of(program, model, inputs, "--device=h100")
    waits = sum(step["device"] == "cpu" for step in plan["steps"])
    row: list[object] = [case.name, plan["launches"], waits]
    for precision, tolerance in common.TOLERANCES.items():
        flags = ["--device=cuda", "--host-data", f"--precision={precision}"]
        ours = common.bench_fuseline(program, model, inputs, *flags)
        for name, array in expected.items():
            common.require_close(name, ours.outputs[name], torch.from_numpy(array), tolerance)
        row.append(ours.median_us)
    return [*row, common.median_us(lambda: theirs.run(names, arrays), "cpu", seconds=0.1)]


def main(argv: list[str]) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("cases", type=Path, nargs="+", metavar="CASE_FOLDER")
    flags = parser.parse_args(argv)
    times = [
        f"{name}, us" for name in [*common.TOLERANCES, f"ONNX Runtime {onnxruntime.__version__}"]
    ]
    rows = [measure(case, flags.fuseline) for case in flags.cases]
    common.print_table(["model", "launches", "host steps", *times], rows)
