"""A wide Linear with its bias and epilogue, against the library's matmul with neither.

Each time is the mean of a run of equal calls in one CUDA graph. Float32 runs as TF32 on both sides.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final

import common
import torch
from torch import Tensor, nn

import fuseline

DEVICE: Final = "cuda"
RUN_LENGTH = 20
EPILOGUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "three results": lambda y, residual: y,
    "GELU": lambda y, residual: nn.functional.gelu(y),
    "a residual": torch.add,
    "ReLU": lambda y, residual: y.relu(),
}
CASES = [
    (16384, 768, 2304, torch.float16, "three results"),
    (16384, 768, 3072, torch.float16, "GELU"),
    (16384, 3072, 768, torch.float16, "a residual"),
    (128, 768, 3072, torch.float16, "GELU"),
    (8192, 1024, 1024, torch.float32, "ReLU"),
    (65536, 128, 256, torch.float32, "ReLU"),
]


class Layer(nn.Module):
    def __init__(self, depth: int, columns: int, epilogue: str) -> None:
        super().__init__()
        count = 3 if epilogue == "three results" else 1
        self.parts = nn.ModuleList(nn.Linear(depth, columns // count) for _ in range(count))
        self.epilogue = EPILOGUES[epilogue]

    def forward(self, x: Tensor, residual: Tensor) -> list[Tensor]:
        return [self.epilogue(part(x), residual) for part in self.parts]


def mean_of_a_run(call: Callable[[], object]) -> float:
    def run() -> None:
        for _ in range(RUN_LENGTH):
            call()

    return common.median_us(common.as_cuda_graph(run), seconds=0.02) / RUN_LENGTH


def measure(rows: int, depth: int, columns: int, dtype: torch.dtype, epilogue: str) -> list[float]:
    with torch.device(DEVICE):
        layer = Layer(depth, columns, epilogue).to(dtype)
        x, residual = torch.randn(rows, depth, dtype=dtype), torch.randn(rows, columns, dtype=dtype)
    inputs = {"x": x, "residual": residual}
    names = [f"y{index}" for index in range(len(layer.parts))]
    with tempfile.TemporaryDirectory() as folder:
        model = common.export(layer, inputs, names, Path(folder) / "layer.onnx")
        session = fuseline.Session(model, device=DEVICE)
    used = {name: inputs[name] for name in session.input_names}
    exact = copy.deepcopy(layer).double()(x.double(), residual.double())
    for result, expected in zip(session.run(used).values(), exact, strict=True):
        common.require_close(epilogue, result, expected, common.TOLERANCES["fast"])
    weight = torch.cat([part.weight for part in layer.parts])
    return [mean_of_a_run(lambda: session.run(used)), mean_of_a_run(lambda: x @ weight.T)]


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.preferred_blas_library("cublaslt")
    with torch.no_grad():
        rows = [[" x ".join(map(str, case[:3])), *case[3:], *measure(*case)] for case in CASES]
    print(torch.cuda.get_device_name())
    common.print_table(["us", "type", "epilogue", "fused", "cuBLASLt, bare"], rows)
