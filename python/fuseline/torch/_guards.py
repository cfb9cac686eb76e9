"""Tells whether a trace holds at other sizes, although the module took sizes into Python."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from fuseline._session import Session
from fuseline.torch._export import Export

_REMEMBERED_SHAPES = 4096


class Guards:
    """The model computes each value that was read. If all are the example's, so is the trace."""

    def __init__(self, exported: Export, example: Mapping[str, Tensor]) -> None:
        self._expected = {
            name: (read.place, read.tensor.tolist()) for name, read in exported.size_reads.items()
        }
        self._dtypes = {name: example[name].dtype for name in exported.model.input_names()}
        self._session = Session(exported.model, device="cpu", outputs=list(self._expected))
        self._place_that_differs = functools.lru_cache(_REMEMBERED_SHAPES)(self._evaluate)

    def require(self, inputs: Mapping[str, Tensor]) -> None:
        """Raises ValueError unless the trace holds. `inputs` are in the model's order."""
        if place := self._place_that_differs(*[tensor.shape for tensor in inputs.values()]):
            raise ValueError(f"{place} uses a size as a Python value")

    def _evaluate(self, *shapes: torch.Size) -> str | None:
        # These outputs depend on no data, so the memory is never touched.
        inputs = {
            name: torch.empty(shape, dtype=dtype, device="cpu")
            for (name, dtype), shape in zip(self._dtypes.items(), shapes, strict=True)
        }
        values = self._session.run(inputs)
        for name, (place, expected) in self._expected.items():
            if values[name].tolist() != expected:
                return place
        return None
