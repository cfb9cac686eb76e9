"""The two examples of record functions: from the host beside a plain loop, and on the device.

Each example checks and times 100,000 records itself. The model that it saves then runs on ten
million that are already on the GPU, and is checked against the CPU. Needs the Python package.
"""

import subprocess
import tempfile
from pathlib import Path

import common
import numpy as np
import torch
from torch import Tensor

import fuseline

HOST_RECORDS = 100_000
DEVICE_RECORDS = 10_000_000

# For each input: its type, its leaves, and the least and greatest value to draw.
Fields = dict[str, tuple[torch.dtype, int, int, int]]
EXAMPLES: dict[str, Fields] = {
    "find_pattern": {"text": (torch.uint8, 32, 97, 99), "pattern": (torch.uint8, 3, 97, 99)},
    "kv_store": {
        "keys": (torch.uint8, 16, 0, 15),
        "values": (torch.uint16, 16, 0, 65535),
        "op": (torch.uint8, 1, 0, 2),
        "key": (torch.uint8, 1, 1, 15),
        "value": (torch.uint16, 1, 0, 65535),
    },
}


def run_example(program: Path, model: Path) -> list[float]:
    """Saves the model, and returns the times of the plain loop, one CPU thread and the GPU."""
    command = [str(program.resolve()), str(HOST_RECORDS), str(model)]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [float(line.split()[-2]) for line in lines if line.endswith(" us")]


def time_on_device(model: Path, fields: Fields) -> tuple[float, int]:
    """The time, and the bytes read and written."""
    inputs = {
        name: torch.randint(low, high + 1, (DEVICE_RECORDS, leaves), device="cuda").to(dtype)
        for name, (dtype, leaves, low, high) in fields.items()
    }
    session = fuseline.Session(model, device="cuda")
    outputs: dict[str, Tensor] = {}
    replay = common.as_cuda_graph(lambda: outputs.update(session.run(inputs)))
    time = common.median_us(replay, seconds=0.03)

    on_host = {name: x.numpy(force=True) for name, x in inputs.items()}
    for name, expected in fuseline.Session(model, device="cpu").run(on_host).items():
        if not np.array_equal(outputs[name].numpy(force=True), expected):
            raise RuntimeError(f"the GPU and the CPU differ in {name}")
    return time, sum(x.nbytes for x in [*inputs.values(), *outputs.values()])


def main(argv: list[str]) -> None:
    programs = common.make_parser(__doc__).parse_args(argv).fuseline.parent
    ceilings = common.measure_ceilings()
    rows = []
    for name, fields in EXAMPLES.items():
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "model.onnx"
            host_times = run_example(programs / name, model)
            time, bytes_moved = time_on_device(model, fields)
        rows.append([name, *host_times, time, ceilings.floor_us(bytes_moved)])
    print(f"{ceilings}; microseconds")
    from_host = ["plain loop", "CPU, one thread", "GPU, from the host"]
    common.print_table(["example", *from_host, "10 million on the GPU", "their floor"], rows)
