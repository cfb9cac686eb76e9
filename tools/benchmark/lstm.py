"""Stacked LSTMs and GRUs with a Linear on the last step, beside PyTorch and cuDNN as a CUDA graph.

Each timed result is checked against float64. With PyTorch's default weights such a model forgets
within a few steps, which hides faults, so these weights are larger and some units keep their state.
"""

import copy
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import common
import cudnn_rnn
import torch

SECONDS = 0.03  # For each median.


@dataclass(frozen=True)
class Case:
    cell: type[torch.nn.LSTM | torch.nn.GRU] = torch.nn.LSTM
    batch: int = 10
    steps: int = 512
    inputs: int = 128
    hidden: int = 256
    layers: int = 6
    bidirectional: bool = False
    general: bool = False  # Whether to take the path of cards without clusters.
    in_float16: bool = False  # Whether to also time the model stored in float16.

    @property
    def state_names(self) -> str:
        return "hc" if self.cell is torch.nn.LSTM else "h"

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1


WIDE = Case(batch=16, steps=256, inputs=512, hidden=1024, layers=2, in_float16=True)
CASES = {
    "lstm": Case(),
    "bidirectional-lstm": Case(bidirectional=True),
    "gru": Case(cell=torch.nn.GRU),
    "bidirectional-gru": Case(cell=torch.nn.GRU, bidirectional=True),
    "batch-1": Case(batch=1),
    "batch-64": Case(batch=64),
    "one-step": Case(batch=1, steps=1),
    "hidden-512": Case(hidden=512),
    "hidden-1024": WIDE,
    "hidden-1024-batch-256": replace(WIDE, batch=256, steps=64),
    "hidden-2560": replace(WIDE, batch=8, steps=64, hidden=2560, layers=1),
    "general": Case(general=True, in_float16=True),
}


class Stack(torch.nn.Module):
    """Returns the Linear's result and, if `whole`, the sequence and the final states."""

    def __init__(self, case: Case, whole: bool) -> None:
        super().__init__()
        self.whole = whole
        self.rnn = case.cell(
            case.inputs,
            case.hidden,
            case.layers,
            batch_first=True,
            bidirectional=case.bidirectional,
        )
        self.head = torch.nn.Linear(case.hidden * case.directions, 10)
        for name, values in self.rnn.named_parameters():
            if name.startswith("weight"):
                values.data *= 3 if name.startswith("weight_ih") else 1.5
            elif name.startswith("bias_hh"):
                # The second gate of either cell keeps the state: up to about a thousand steps.
                memory = torch.linspace(1, 7, case.hidden // 16)
                values.data[case.hidden : case.hidden + len(memory)] += memory
                if case.cell is torch.nn.LSTM:
                    # Admitting as little as they forget keeps the model from being chaotic.
                    values.data[: len(memory)] -= memory

    def forward(self, x: torch.Tensor, *states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sequence, final = self.rnn(x, states if len(states) == 2 else states[0])
        y = self.head(sequence[:, -1])
        if not self.whole:
            return (y,)
        return (y, sequence, *(final if isinstance(final, tuple) else (final,)))


def make_inputs(case: Case) -> dict[str, torch.Tensor]:
    state = (case.layers * case.directions, case.batch, case.hidden)
    states = {f"{name}0": torch.randn(state) for name in case.state_names}
    return {"x": torch.randn(case.batch, case.steps, case.inputs), **states}


def on_gpu(
    model: Stack, inputs: dict[str, torch.Tensor], dtype: torch.dtype
) -> tuple[Stack, dict[str, torch.Tensor]]:
    moved = {name: tensor.to("cuda", dtype) for name, tensor in inputs.items()}
    return copy.deepcopy(model).to("cuda", dtype), moved


def time_pytorch(model: Stack, inputs: dict[str, torch.Tensor]) -> list[float]:
    """Eager in float32, then as a CUDA graph in float32 and in float16."""
    single, single_inputs = on_gpu(model, inputs, torch.float32)
    half, half_inputs = on_gpu(model, inputs, torch.float16)
    calls = [lambda: single(*single_inputs.values()), lambda: half(*half_inputs.values())]
    return [
        common.median_us(c, seconds=SECONDS) for c in [calls[0], *map(common.as_cuda_graph, calls)]
    ]


def time_persistent_cudnn(case: Case, model: Stack) -> float | None:
    try:
        forward = cudnn_rnn.persistent_forward(model.rnn, case.steps, case.batch)
        forward()
    except cudnn_rnn.RefusedError:
        return None
    torch.cuda.synchronize()
    return common.median_us(common.as_cuda_graph(forward), seconds=SECONDS)


def time_fuseline(
    program: Path, case: Case, model: Stack, inputs: dict[str, torch.Tensor]
) -> list[float | None]:
    """The time and the error under fast, under strict, and of the float16 model."""
    exact, exact_inputs = on_gpu(model, inputs, torch.float64)
    with torch.no_grad():
        names = ["y", "sequence", *(f"{name}n" for name in case.state_names)]
        expected = dict(zip(names, exact(*exact_inputs.values()), strict=False))
    os.environ["FUSELINE_CUDA_GENERAL"] = str(int(case.general))

    def measure(dtype: torch.dtype, *precisions: str) -> Iterator[float]:
        typed, typed_inputs = on_gpu(model, inputs, dtype)
        with tempfile.TemporaryDirectory() as folder:
            path = common.export(typed, typed_inputs, list(expected), Path(folder) / "model.onnx")
            for precision in precisions:
                flags = ["--device=cuda", f"--precision={precision}", f"--seconds={SECONDS}"]
                run = common.bench_fuseline(program, path, typed_inputs, *flags)
                yield run.median_us
                yield max(
                    common.require_close(
                        name, run.outputs[name], value, common.TOLERANCES[precision]
                    )
                    for name, value in expected.items()
                )

    single = measure(torch.float32, "fast", "strict")
    return [*single, *(measure(torch.float16, "fast") if case.in_float16 else (None, None))]


def main(argv: list[str]) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument(
        "--whole", action="store_true", help="also return and check the sequence and final states"
    )
    arguments = parser.parse_args(argv)

    rows = []
    for name in arguments.case or CASES:
        torch.manual_seed(0)
        case = CASES[name]
        model, inputs = Stack(case, arguments.whole).eval(), make_inputs(case)
        others = [*time_pytorch(model, inputs), time_persistent_cudnn(case, model)]
        rows.append([name, *others, *time_fuseline(arguments.fuseline, case, model, inputs)])
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, microseconds")
    theirs = ["PyTorch", "graph, fp32", "graph, fp16", "persistent, fp16"]
    ours = ["fast", "error", "strict", "error", "fp16 model", "error"]
    common.print_table(["case", *theirs, *ours], rows)
