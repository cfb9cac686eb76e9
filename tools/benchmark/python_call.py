"""What a call from PyTorch costs beyond the same call from C++, on models that take little time."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import common
import torch
import triangle_models
from torch import Tensor, nn

import fuseline.torch
from fuseline.torch._structure import tensors_in


class StreamingLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        y, state = self.lstm(x, state)
        return self.head(y[:, -1]), state


def measure(program: Path, module: nn.Module, *arguments: object) -> list[float]:
    """The times from C++, of `Session.run`, of the accelerated module, and of the original."""
    fast = fuseline.torch.accelerate(module.cuda().eval(), arguments)
    [[variant]] = fast.forward.variants.values()
    session = variant.session
    inputs = dict(zip(session.input_names, tensors_in(arguments), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.onnx"
        model.write_bytes(session._model.to_bytes())
        native = common.bench_fuseline(program, model, inputs, "--device=cuda")
    with torch.no_grad():
        results = zip(tensors_in(fast(*arguments)), tensors_in(module(*arguments)), strict=True)
        for name, (actual, expected) in zip(session.output_names, results, strict=True):
            common.require_close("the accelerated module", actual, expected, 1e-2)
            common.require_close("the call from C++", native.outputs[name], expected, 1e-2)
    calls: list[Callable[[], object]] = [
        lambda: session.run(inputs),
        lambda: fast(*arguments),
        lambda: module(*arguments),
    ]
    return [native.median_us, *(common.median_us(call, seconds=0.1) for call in calls)]


def main(argv: list[str]) -> None:
    program = common.make_parser(__doc__).parse_args(argv).fuseline
    x, mask = torch.randn(1, 64, 64, 128, device="cuda"), torch.ones(1, 64, 64, device="cuda")
    frame, state = torch.randn(1, 1, 128, device="cuda"), torch.randn(2, 2, 1, 256, device="cuda")
    times = {
        "triangle block, N=64": measure(program, triangle_models.PackedBlock(128, False), x, mask),
        "LSTM + Linear, one step with states": measure(
            program, StreamingLstm(), frame, tuple(state)
        ),
    }
    print(torch.cuda.get_device_name())
    common.print_table(
        ["us", "C++", "Session.run", "accelerate", "PyTorch alone", "accelerate - C++"],
        ([name, *row, row[2] - row[0]] for name, row in times.items()),
    )
