"""What a call from Python costs beyond the same model's call from C++.

The C++ call and `Session.run` have the weights as constants. `accelerate` reads the module's own in
each call, so the large cases show what that costs.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import common
import lstm
import torch
import triangle_models
from torch import Tensor, nn

import fuseline.torch


class StreamingLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        y, state = self.lstm(x, (h, c))
        return self.head(y[:, -1]), *state


def results_of(call: Callable[[], Tensor | tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    results = call()
    return (results,) if isinstance(results, Tensor) else tuple(results)


@torch.no_grad()
def measure(program: Path, module: nn.Module, inputs: dict[str, Tensor]) -> list[float]:
    """The times from C++, of `Session.run`, of the accelerated module, and of the original."""
    arguments = tuple(inputs.values())
    fast = fuseline.torch.accelerate(module.cuda().eval(), arguments, fullgraph=True)
    expected = results_of(lambda: module(*arguments))
    names = [f"y{i}" for i, _ in enumerate(expected)]
    with tempfile.TemporaryDirectory() as folder:
        model = common.export(module, inputs, names, Path(folder) / "model.onnx")
        session = fuseline.Session(model, device="cuda")
        native_us = triangle_models.bench_on_gpu(program, model, inputs)["median_us"]
    for results in (results_of(lambda: fast(*arguments)), session.run(inputs).values()):
        for actual, wanted in zip(results, expected, strict=True):
            common.require_close(type(module).__name__, actual, wanted, 2e-2)
    calls: list[Callable[[], object]] = [
        lambda: session.run(inputs),
        lambda: fast(*arguments),
        lambda: module(*arguments),
    ]
    return [native_us, *(common.median_us(call, seconds=0.1) for call in calls)]


def cases() -> Iterator[tuple[str, nn.Module, dict[str, Tensor]]]:
    def pairs(n: int, dtype: torch.dtype) -> dict[str, Tensor]:
        x = torch.randn(1, n, n, 128, device="cuda", dtype=dtype)
        return {"x": x, "mask": torch.ones_like(x[..., 0]).contiguous()}

    for n, dtype in [
        (64, torch.float32),
        (512, torch.float32),
        (384, torch.bfloat16),
        (1024, torch.bfloat16),
    ]:
        block = triangle_models.PackedBlock(128, False).to(dtype)
        triangle_models.randomize(block)
        yield f"triangle block, N = {n}, {str(dtype)[6:]}", block, pairs(n, dtype)
    h, c = (torch.randn(2, 1, 256, device="cuda") for _ in "hc")
    frame = {"x": torch.randn(1, 1, 128, device="cuda"), "h": h, "c": c}
    yield "two LSTM layers and a Linear, one step", StreamingLstm(), frame
    frames = {name: x.cuda() for name, x in lstm.make_inputs(lstm.Case()).items()}
    yield "six LSTM layers and a Linear, 512 steps", lstm.Stack(lstm.Case(), whole=False), frames


def main(argv: list[str]) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    flags = parser.parse_args(argv)
    print(torch.cuda.get_device_name())
    common.print_table(
        ["us", "C++", "Session.run", "accelerate", "PyTorch alone"],
        (
            [name, *measure(flags.fuseline, module, inputs)]
            for name, module, inputs in cases()
            if flags.only in name
        ),
    )
