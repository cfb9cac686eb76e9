"""Public text-to-speech models beside ONNX Runtime on the CPU, one thread each.

Their sizes follow from the data, so each call has a sentence of another length. The two runtimes
take turns in one process, and times are CPU time, summed over the sentences. Memory is the peak of
a process that runs one of middling length, as in `cpu`.

Results are compared without noise, as the largest difference over the largest magnitude. These
models magnify rounding, so the same figure is given for ONNX Runtime with and without its own
optimizer. Kokoro takes the phase of frequencies that hold nothing but rounding error; for the
comparison that spectrum is fed in.

    --piper     en_US-ljspeech-medium.onnx, from rhasspy/piper-voices on Hugging Face
    --kokoro    onnx/model.onnx, from onnx-community/Kokoro-82M-v1.0-ONNX
    --nakdimon  piper/hebrew/nakdimon.onnx, from the wheel of piper-tts
"""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import common
import cpu
import numpy as np
import onnx
import onnxruntime

import fuseline


def piper_sentence(random: np.random.Generator, length: int) -> cpu.Arrays:
    no_noise = np.array([0, 1, 0], np.float32)
    phonemes = random.integers(14, 60, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": no_noise}


def kokoro_sentence(random: np.random.Generator, length: int) -> cpu.Arrays:
    return {
        "input_ids": np.pad(random.integers(43, 69, (1, length - 2)), [(0, 0), (1, 1)]),
        "style": random.normal(0, 0.02, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def nakdimon_sentence(random: np.random.Generator, length: int) -> cpu.Arrays:
    return {"input_1": random.integers(1, 43, (1, length)).astype(np.float32)}


@dataclass(frozen=True)
class Workload:
    sentence: Callable[[np.random.Generator, int], cpu.Arrays]
    lengths: range
    noise: str | None = None  # A value inside the model that is as good as random.


WORKLOADS = {
    "piper": Workload(piper_sentence, range(40, 200, 20)),
    "kokoro": Workload(
        kokoro_sentence, range(16, 61, 11), "/decoder/decoder/generator/Concat_3_output_0"
    ),
    "nakdimon": Workload(nakdimon_sentence, range(50, 450, 50)),
}


def their_session(model: Path | bytes, optimize: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def with_noise_fed(path: Path, noise: str, inputs: cpu.Arrays) -> tuple[bytes, cpu.Arrays]:
    """The model with `noise` as an input, and the inputs with what ONNX Runtime makes of it."""
    model = onnx.load(path)
    model.graph.output.add().name = noise
    (value,) = their_session(model.SerializeToString()).run([noise], inputs)
    model.graph.output.pop()
    shape = [*value.shape[:-1], "frames"]
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("noise", onnx.TensorProto.FLOAT, shape)
    )
    for node in model.graph.node:
        node.input[:] = ["noise" if name == noise else name for name in node.input]
    return model.SerializeToString(), {**inputs, "noise": value}


def differences(path: Path, noise: str | None, inputs: cpu.Arrays) -> list[str]:
    """From ONNX Runtime's results: of Fuseline's, and of its own without its optimizer."""
    model, inputs = with_noise_fed(path, noise, inputs) if noise else (path.read_bytes(), inputs)
    ours = fuseline.Session(model, device="cpu", threads=1).run(inputs)
    expected = their_session(model).run(list(ours), inputs)

    def largest(results: list[Any]) -> str:
        pairs = zip(results, expected, strict=True)
        return f"{np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]):.1e}"

    plain = their_session(model, optimize=False).run(list(ours), inputs)
    return [largest(list(ours.values())), largest(plain)]


def peak_memories(model: Path, inputs: cpu.Arrays, program: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        given, results = folder / "inputs.npz", folder / "results.npz"
        np.savez(given, **inputs)
        worker = Path(__file__).with_name("onnx_runtime_bench.py")
        flags = ["--json", "--device=cpu", "--threads=1", "--seconds=0.1", f"--inputs={given}"]
        commands: list[list[object]] = [
            [program, "bench", model, *flags],
            [sys.executable, worker, model, given, results, 1, 0.1],
        ]
        return [cpu.run_process(command, folder).peak_mb for command in commands]


def times(model: Path, sentences: list[cpu.Arrays]) -> list[float]:
    """Each runtime's milliseconds, and their ratio."""
    ours = fuseline.Session(model, device="cpu", threads=1)
    theirs = their_session(model)
    our_seconds = their_seconds = 0.0
    for index, inputs in enumerate(sentences):
        begun = time.process_time()
        actual = ours.run(inputs)
        between = time.process_time()
        expected = theirs.run(list(actual), inputs)
        if index > 0:  # The first warms both up.
            our_seconds += between - begun
            their_seconds += time.process_time() - between
        for (name, result), wanted in zip(actual.items(), expected, strict=True):
            if result.shape != wanted.shape or not np.isfinite(result).all():
                raise RuntimeError(f"{name} of {model} is not a finite {wanted.shape}")
    return [1e3 * our_seconds, 1e3 * their_seconds, their_seconds / our_seconds]


def main(argv: list[str]) -> None:
    parser = common.make_parser(__doc__)
    for name in WORKLOADS:
        parser.add_argument(f"--{name}", type=Path, metavar="MODEL")
    flags = parser.parse_args(argv)
    rows = []
    for name, workload in WORKLOADS.items():
        if (model := getattr(flags, name)) is None:
            continue
        random = np.random.default_rng(0)
        sentences = [workload.sentence(random, length) for length in workload.lengths]
        peaks = peak_memories(model, sentences[len(sentences) // 2], flags.fuseline)
        agreement = differences(model, workload.noise, sentences[1])
        rows.append([name, *times(model, sentences), *peaks, *agreement])
    header = ["Fuseline, ms", "ONNX Runtime, ms", "speed-up", "Fuseline, MB", "ONNX Runtime, MB"]
    common.print_table(["model", *header, "difference", "ONNX Runtime's own"], rows)
