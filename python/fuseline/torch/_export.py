"""From one call of a module to a model.

It uses PyTorch's tracing exporter, which keeps LSTMs and GRUs whole with their length open.
"""

import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fuseline import _native
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._exporter_faults import Respelling, mended_exporter
from fuseline.torch._reads import Read, ReadFinder, Source

Call = Callable[[Mapping[str, Tensor]], list[Tensor]]

_OPSET = 17
_EXPORTER_LOCK = threading.Lock()  # The exporter has global state.


class Export(NamedTuple):
    model: _native.Model
    # The sizes that the module took into Python, by the names of further outputs that give them.
    size_reads: dict[str, Read]


class _Traced(torch.nn.Module):
    """Has the module as a child, so that the exporter finds its weights."""

    def __init__(self, module: torch.nn.Module, call: Call, input_names: Sequence[str]) -> None:
        super().__init__()
        self.training = False
        self.module = module
        self.call = call
        self.input_names = input_names
        self.reads: list[Read] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with Respelling(), ReadFinder(tensors) as finder:
            outputs = self.call(dict(zip(self.input_names, tensors, strict=True)))
        self.reads = finder.reads
        for read in self.reads:
            if read.source == Source.DATA:
                raise UnsupportedModuleError(
                    f"{read.place} reads a value that depends on the inputs' data, and a trace "
                    "would keep the example's. torch.where can often take the place of an `if`"
                )
        # An output that is an input, or another output, needs a name of its own.
        return (*(output.clone() for output in outputs), *(read.tensor for read in self.reads))


def export(
    module: torch.nn.Module,
    call: Call,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    open_sizes: bool,
) -> Export:
    """`call` runs `module`, which must be in evaluation mode, on tensors like `inputs`."""
    traced = _Traced(module, call, list(inputs))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "module.onnx"
        _write(traced, inputs, outputs, path, open_sizes)
        try:
            model = _native.Model.load(path)
        except (NotImplementedError, ValueError) as error:
            raise UnsupportedModuleError(str(error).removeprefix(f"{path}: ")) from None
    return Export(
        model.fix_needed_sizes({name: tensor.shape for name, tensor in inputs.items()}),
        dict(zip(model.output_names()[len(outputs) :], traced.reads, strict=True)),
    )


def _write(
    traced: _Traced,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    path: Path,
    open_sizes: bool,
) -> None:
    axes = {name: {i: f"{name}.{i}" for i in range(x.ndim)} for name, x in inputs.items()}
    with _EXPORTER_LOCK, mended_exporter(_OPSET), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ReadFinder is more exact than the tracer's warnings.
        try:
            torch.onnx.export(
                traced,
                tuple(inputs.values()),
                str(path),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes=axes if open_sizes else None,
                opset_version=_OPSET,
                dynamo=False,
            )
        except (torch.OutOfMemoryError, UnsupportedModuleError):
            raise
        except Exception as error:
            complaint = str(error).partition("\n")[0].partition("[Caused by")[0].strip()
            raise UnsupportedModuleError(f"PyTorch's ONNX exporter says: {complaint}") from error
