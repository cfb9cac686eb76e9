"""Finds where a module takes a value out of its tensors, which a trace records as a constant."""

import enum
import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary


class Source(enum.IntEnum):
    """What a tensor depends on. While PyTorch traces, a size is a tensor too."""

    WEIGHTS = 0
    SIZES = 1
    DATA = 2


_READS_VALUE = {
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__", "__len__"),
    *("allclose", "equal", "is_nonzero", "item", "numpy", "tolist"),
}
_USES_ONLY_SIZES = {
    *("__len__", "shape", "size", "numel", "nelement"),
    *("new_empty", "new_full", "new_ones", "new_zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}
_DISPATCH_MODULES = (__name__, "torch.overrides", "torch._tensor")


class Read(NamedTuple):
    source: Source
    place: str  # The file and line.
    tensor: Tensor


class ReadFinder(TorchFunctionMode):
    """While active, collects the reads of values that depend on `inputs`."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.reads: list[Read] = []
        self._sources = WeakIdKeyDictionary(dict.fromkeys(inputs, Source.DATA))

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = _name_of(function)
        sources = [self._sources.get(tensor, Source.WEIGHTS) for tensor in _tensors(args, kwargs)]
        source = max(sources, default=Source.WEIGHTS)
        if name in _USES_ONLY_SIZES:
            source = min(source, Source.SIZES)
        result = function(*args, **kwargs or {})
        if source == Source.WEIGHTS:
            return result
        if name in _READS_VALUE:
            read = [args[0].size(0)] if name == "__len__" else _tensors(args)
            if place := _place_of_read(source):
                self.reads += [Read(source, place, tensor.clone()) for tensor in read]
        else:
            for tensor in _tensors(args[0] if name == "__setitem__" else result):
                self._sources[tensor] = source
        return result


def _place_of_read(source: Source) -> str | None:
    """None in PyTorch's own layers, which trace for any size and for packed sequences' lengths."""
    stack = traceback.walk_stack(inspect.currentframe())
    callers = ((frame.f_globals.get("__name__", ""), frame, line) for frame, line in stack)
    module, frame, line = next(caller for caller in callers if caller[0] not in _DISPATCH_MODULES)
    if module.startswith("torch.") and (source == Source.SIZES or module.endswith(".rnn")):
        return None
    return f"{frame.f_code.co_filename}:{line}"


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function, "__self__").__name__ if name == "__get__" else name  # noqa: B009


def _tensors(*values: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(values)
    # To pytree a torch.Size is a leaf.
    parts = (part for leaf in leaves for part in (leaf if type(leaf) is torch.Size else [leaf]))
    return [part for part in parts if isinstance(part, Tensor)]
