"""Public trained models on the CPU, beside ONNX Runtime with the same threads.

The folder holds NAME.onnx for any of the names below; docs/performance.md says where each is
published. Any other model in it is measured on the inputs in NAME.npz. The runtimes take turns, and
each time is the least, over the rounds, of a round's median call.
"""

import os
import statistics
from collections.abc import Callable
from pathlib import Path

import common
import numpy as np
import onnxruntime
import torch
from torch import Tensor, randint, randn, zeros

Tensors = dict[str, Tensor]
SECONDS_A_ROUND = 0.1


def sound(*shape: int) -> Tensor:
    return 0.1 * randn(shape)


def sentence() -> list[Tensor]:
    return [randint(1000, 30000, (1, 128)), torch.ones(1, 128).long(), zeros(1, 128).long()]


# In the order of each model's inputs. Open sizes are those of one usual call.
INPUTS: dict[str, Callable[[], list[Tensor]]] = {
    "aecmos": lambda: [randn(1, 3, 300, 160), zeros(4, 1, 64)],
    "basic_pitch": lambda: [sound(1, 43844, 1)],
    "dnsmos_p808": lambda: [randn(1, 900, 120)],
    "dnsmos_p835": lambda: [sound(1, 144160)],
    "dtln": lambda: [randn(1, 1, 257).abs(), zeros(1, 2, 128, 2)],
    "gtcrn": lambda: [
        randn(1, 257, 1, 2),
        *map(zeros, [(2, 1, 16, 16, 33), (2, 3, 1, 1, 16), (2, 1, 33, 16)]),
    ],
    "magika": lambda: [randint(32, 127, (1, 2048), dtype=torch.int32)],
    "minilm": sentence,
    "minilm_quantized": sentence,
    "nnsplit": lambda: [randint(97, 123, (1, 256), dtype=torch.uint8)],
    "plc_baseline": lambda: [randn(1, 1, 805), zeros(1, 1, 134), zeros(1, 1, 100)],
    "plcmos": lambda: [randn(1, 1, 500, 257), randn(1, 64)],
    "silero_vad": lambda: [sound(1, 576), zeros(2, 1, 128), torch.tensor(16000)],
    "wakeword_embedding": lambda: [randn(1, 76, 32, 1)],
    "wakeword_spectrogram": lambda: [1e4 * sound(1, 1760)],
    "yunet": lambda: [255 * torch.rand(1, 3, 640, 640)],
}
# A last bit can move a value to the next of 255 steps, and later layers spread that. ONNX Runtime's
# own results differ by 2e-2 with and without its optimizations.
TOLERANCES = {"minilm_quantized": 5e-2}


def open_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def inputs_of(model: Path, session: onnxruntime.InferenceSession) -> Tensors:
    if model.stem in INPUTS:
        torch.manual_seed(0)
        names = (value.name for value in session.get_inputs())
        return dict(zip(names, INPUTS[model.stem](), strict=True))
    with np.load(model.with_suffix(".npz")) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def bench_onnx_runtime(model: Path, threads: int) -> tuple[Tensors, common.Measurement]:
    """The inputs, and the run on them. The session ends here, or its threads would spin on."""
    session = open_session(model, threads)
    inputs = inputs_of(model, session)
    # Bound buffers keep Python's conversions out of the time.
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_cpu_input(name, tensor.numpy())
    names = [output.name for output in session.get_outputs()]
    for name in names:
        binding.bind_output(name)
    time = common.median_us(lambda: session.run_with_iobinding(binding), "cpu", SECONDS_A_ROUND)
    outputs = dict(zip(names, map(torch.tensor, binding.copy_outputs_to_cpu()), strict=True))
    return inputs, common.Measurement({"median_us": time}, outputs)


def compare(model: Path, program: Path, threads: int, rounds: int) -> list[float]:
    """Fuseline's time, ONNX Runtime's, and the largest difference of their results."""
    flags = ["--device=cpu", f"--threads={threads}", f"--seconds={SECONDS_A_ROUND}"]
    our_times, their_times = [], []
    for _ in range(rounds):
        inputs, theirs = bench_onnx_runtime(model, threads)
        ours = common.bench_fuseline(program, model, inputs, *flags)
        our_times.append(ours.median_us)
        their_times.append(theirs.median_us)
    tolerance = TOLERANCES.get(model.stem, common.TOLERANCES["strict"])
    difference = max(
        common.require_close(f"{name} of {model}", ours.outputs[name], expected, tolerance)
        for name, expected in theirs.outputs.items()
    )
    return [min(our_times), min(their_times), difference]


def main(argv: list[str]) -> None:
    parser = common.make_parser(f"{__doc__}\nThe names are {', '.join(INPUTS)}.")
    parser.add_argument("--models", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the models to measure")
    flags = parser.parse_args(argv)
    torch.set_num_threads(1)
    names = flags.only or sorted(model.stem for model in flags.models.glob("*.onnx"))
    if not names:
        parser.error(f"{flags.models} holds no .onnx file")

    rows, speedups = [], []
    for name in names:
        model = flags.models / f"{name}.onnx"
        ours, theirs, difference = compare(model, flags.fuseline, flags.threads, flags.rounds)
        speedups.append(theirs / ours)
        rows.append([name, ours, theirs, speedups[-1], f"{difference:.0e}"])
    print(f"ONNX Runtime {onnxruntime.__version__}, {flags.threads} threads")
    header = ["model", "Fuseline, us", "ONNX Runtime, us", "speed-up", "difference"]
    geomean = statistics.geometric_mean(speedups)
    common.print_table(header, [*rows, ["geomean", None, None, geomean, None]])
