"""Changes to an ATen graph that keep PyTorch from needing what Fuseline would not store."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fuseline.torch._conversion import Trace
from fuseline.torch._schedule import is_view

aten = torch.ops.aten

_SIZE_READS = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)
# With the op that makes ones from the same first argument.
_UNIFORM_DRAWS = {
    aten.rand.default: aten.ones.default,
    aten.rand_like.default: aten.ones_like.default,
}


def prepare(trace: Trace) -> None:
    for node in trace.graph.nodes:
        if node.target in _SIZE_READS and node.args[0].op != "placeholder":
            _compute_size_from_symbols(trace, node)
        elif _keeps_everything(node):
            _replace_by_true(node)
        elif node.target is aten.as_strided.default and _moves_nothing(node):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}


def _compute_size_from_symbols(trace: Trace, node: fx.Node) -> None:
    size = node.meta["val"]
    if isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= trace.symbols.keys():
        expression = size.node.expr
        symbols = [*expression.free_symbols]

        def size_from_symbols(*values: int) -> int:
            known = dict(zip(symbols, values, strict=True))
            return int(sympy_interp(PythonReferenceAnalysis, known, expression))

        node.target, node.args = size_from_symbols, tuple(map(trace.symbols.get, symbols))


def _moves_nothing(view: fx.Node) -> bool:
    """Whether only axes of size 1 get new strides, as when a global pool stays channels-last."""
    old, new = view.args[0].meta["val"], view.meta["val"]
    return (
        not is_view(view.args[0])  # An input's offset is not guarded, and a view may be of one.
        and view.args[0].op != "placeholder"
        and old.ndim == new.ndim
        and statically_known_true(old.storage_offset() == new.storage_offset())
        and all(
            statically_known_true(size == new.shape[axis])
            and (
                statically_known_true(size == 1) or statically_known_true(step == new.stride(axis))
            )
            for axis, (size, step) in enumerate(zip(old.shape, old.stride(), strict=True))
        )
    )


def _keeps_everything(node: fx.Node) -> bool:
    """Whether it is the mask of a dropout at rate 0: `rand(...) >= 0`."""
    return (
        node.target is aten.ge.Scalar
        and node.args[0].target in _UNIFORM_DRAWS
        and isinstance(node.args[1], int | float)
        and node.args[1] <= 0
    )


def _replace_by_true(node: fx.Node) -> None:
    """The draw stays, so that later ones give the same numbers as in the module."""
    draw = node.args[0]
    node.target, node.args = _UNIFORM_DRAWS[draw.target], draw.args[:1]
    node.kwargs = {"dtype": torch.bool, "device": node.meta["val"].device}
