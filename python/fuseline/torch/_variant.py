"""A module as a session, for one kind of call."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fuseline._session import Precision, Session
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._export import Export
from fuseline.torch._guards import Guards
from fuseline.torch._structure import rebuilder, tensors_in

_requires_grad = attrgetter("requires_grad")


class Variant:
    """Serves calls that differ from its example only in their tensors' data and sizes."""

    def __init__(
        self,
        exported: Export,
        example: Mapping[str, Tensor],
        result: Any,
        device: torch.device,
        precision: Precision,
    ) -> None:
        names = exported.model.input_names()  # Without those that the module does not use.
        if not any(example[name].device == device for name in names):
            raise UnsupportedModuleError(f"its results depend on no input on {device}")
        self._positions = [(name, list(example).index(name)) for name in names]
        self._outputs = exported.model.output_names()[: len(tensors_in(result))]
        self._rebuild = rebuilder(result, iter(self._outputs))
        self._guards = Guards(exported, example) if exported.size_reads else None
        self.session = Session(
            exported.model, device=device.type, precision=precision, outputs=self._outputs
        )

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """Raises ValueError for sizes that the trace does not hold at."""
        inputs = {name: tensors[i] for name, i in self._positions}
        if self._guards:
            self._guards.require(inputs)
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            outputs = _RefusesBackward.apply(self.session, inputs, *tensors)
            return self._rebuild(dict(zip(self._outputs, outputs, strict=True)))
        return self._rebuild(self.session.run(inputs))


class _RefusesBackward(torch.autograd.Function):
    """Without it, gradients would flow around the module, and be wrong without a word."""

    @staticmethod
    def forward(
        context: object, session: Session, inputs: dict[str, Tensor], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(session.run(inputs).values())

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> None:
        raise RuntimeError("a module from fuseline.torch.accelerate is for inference only")
