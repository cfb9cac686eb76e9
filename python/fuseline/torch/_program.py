"""One of Fuseline's stages, as a function of PyTorch's tensors."""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from fuseline import _native
from fuseline._session import Precision
from fuseline.torch._conversion import Conversion
from fuseline.torch._host import Host
from fuseline.torch._notices import progress
from fuseline.torch._parts import Part, fused_part, scope


class Program:
    """`run` takes the conversion's inputs and then the symbols of its sizes."""

    def __init__(self, conversion: Conversion, precision: Precision) -> None:
        device = self.device = conversion.trace.device
        parts: list[Part] = []
        self.native = _native.Program(
            conversion.graph,
            str(device),
            precision,
            Host(device),
            [*conversion.inputs.values()],
            [*conversion.sizes.used],
            [*conversion.outputs.values()],
            functools.partial(_open_scope, parts),
        )
        remarks = defaultdict(list)
        for module, text in self.native.remarks():
            remarks[module].append(text)
        for kind, members in self.native.nodes():
            notes = (text for op, module in members if op == "Contract" for text in remarks[module])
            parts.append(fused_part(kind, members, () if kind == "projection" else notes))
        self.run: Callable[..., tuple[Tensor, ...]]
        self.run = self._run_first if device.type == "cuda" else self.native.run

    def _run_first(self, *arguments: Any) -> tuple[Tensor, ...]:
        with progress("compiling kernels"):
            results = self.native.run(*arguments)
        self.run = self.native.run
        return results


def _open_scope(parts: list[Part], position: int | None) -> AbstractContextManager[object]:
    return scope(Part("", "copy") if position is None else parts[position])
