"""A call that traces and compiles, and changes nothing of the user's."""

import contextlib
import copy
import dataclasses
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fuseline.torch._module import AcceleratedModule


def rehearse(accelerated: AcceleratedModule, example: Any) -> None:
    """`example` is as for `accelerate`."""
    if isinstance(example, Mapping):
        arguments = (), dict(example)
    else:
        arguments = tuple(example) if type(example) in (tuple, list) else (example,), {}
    with without_effects(accelerated.forward.module):
        args, kwargs = copy_of_arguments(arguments)
        accelerated.forward(*args, **kwargs)


def copy_of_arguments(arguments: Any) -> Any:
    """Tensors are copied apart, so that the trace does not count on two of them being one."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone() if leaf.is_contiguous() else copy.deepcopy(leaf.detach())
        return leaf if callable(leaf) else copy.deepcopy(leaf)

    return pytree.tree_map(copied, arguments)


@contextlib.contextmanager
def without_effects(module: nn.Module) -> Iterator[None]:
    """No gradients. Afterwards the random generators and all but the weights are as before."""
    held = [*_reachable(module, set())]
    tables = [(x, copy.copy(x)) for x in held if isinstance(x, dict | list | deque)]
    states = {
        x: x.clone()
        for x in held
        if type(x) is Tensor and x.layout == torch.strided and not (x.requires_grad or x.is_meta)
    }
    gpus = {x.device.index for x in (*module.parameters(), *states) if x.is_cuda}
    if torch.cuda.is_initialized():
        gpus.add(torch.cuda.current_device())
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            yield
    finally:
        for table, contents in tables:
            if _identities(table) != _identities(contents):
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(contents)
        with torch.no_grad():
            for state, before in states.items():
                if not torch.equal(state, before):
                    state.copy_(before)


def _identities(table: Iterable[Any]) -> list[int]:
    return [*map(id, [*table, *table.values()] if isinstance(table, dict) else table)]


def _reachable(value: Any, seen: set[int]) -> Iterator[Any]:
    """Through containers, modules and objects that only hold data."""
    # The first call of a lazy module makes its weights.
    if id(value) in seen or isinstance(value, nn.modules.lazy.LazyModuleMixin):
        return
    seen.add(id(value))
    yield value
    parts: Iterable[Any] = ()
    if isinstance(value, dict | list | tuple | deque):
        parts = [*(value.values() if isinstance(value, dict) else value)]
    elif isinstance(value, nn.Module | types.SimpleNamespace) or dataclasses.is_dataclass(
        type(value)
    ):
        parts = [getattr(value, "__dict__", None)]
    for part in parts:
        yield from _reachable(part, seen)
