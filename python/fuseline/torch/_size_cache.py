"""Remembers PyTorch's arithmetic on open sizes, which is otherwise a fifth of the time of a trace.

For each tensor that it makes up, PyTorch multiplies and compares the same few sizes again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

# Their results follow from their operands alone, and they add no guard.
_PURE = ("_add", "_sub", "_mul", "_sym_max", "_eq", "_ne", "_lt", "_le", "_gt", "_ge")

Arithmetic = Callable[[SymNode, SymNode], SymNode]


def _remembering(compute: Arithmetic) -> Arithmetic:
    known: dict[tuple[object, ...], SymNode] = {}

    def recall(a: SymNode, b: SymNode) -> SymNode:
        if get_proxy_mode():  # It records each step in a graph.
            return compute(a, b)
        key = a.shape_env, a._expr, a.pytype, b._expr, b.pytype
        if (result := known.get(key)) is None:
            result = known[key] = compute(a, b)
        twin = object.__new__(SymNode)  # PyTorch tells sizes apart by their identity.
        vars(twin).update(vars(result))
        return twin

    return recall


@contextlib.contextmanager
def size_arithmetic_cached() -> Iterator[None]:
    methods: dict[str, Any] = {name: _remembering(getattr(SymNode, name)) for name in _PURE}
    with mock.patch.multiple(SymNode, **methods):
        yield
