"""Fixes the sizes that an attention is fused for, where a module's arguments left them open."""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_static_value

from fuseline.torch._conversion import Trace
from fuseline.torch._lowering.equalities import Equalities

_SOFTMAXES = {"aten::_softmax", "aten::_safe_softmax"}
_MATMULS = {"fuseline::matmul", "fuseline::einsum", "aten::mm", "aten::bmm", "aten::baddbmm"}
_ATTENTION = "fuseline::attention"
_FURTHEST_MATMUL = 12  # In ops from the softmax.
_WIDEST_HEAD = 256  # A longer axis is more likely a length, which would be traced anew each time.


def fix_head_sizes(trace: Trace) -> None:
    equalities = functools.cache(trace.find_equalities)
    for node in trace.graph.nodes:
        if _name(node) == _ATTENTION:
            query, key, value = (x.meta["val"].shape for x in node.args[:3])
            _fix([query[-1], value[-1]])
            if min(len(query), len(key)) > 2 and _hint(query[-3]) != _hint(key[-3]):
                _fix([query[-3], key[-3]])
        elif _name(node) in _SOFTMAXES:
            before = [*_matmuls(node, lambda x: x.all_input_nodes, _FURTHEST_MATMUL)]
            after = [*_matmuls(node, lambda x: x.users, _FURTHEST_MATMUL)]
            if after and not all(map(_has_a_fixed_matrix, before)):
                for matmul in before + after:
                    _fix(_channels(matmul, node, equalities()))


def _name(node: fx.Node) -> str:
    return str(node.target._schema.name) if isinstance(node.target, torch._ops.OpOverload) else ""


def _has_a_fixed_matrix(matmul: fx.Node) -> bool:
    """Such as a weight. Scores that are only projected have no keys, and their heads no width."""
    shapes = [x.meta["val"].shape for x in matmul.all_input_nodes]
    return any(len(shape) == 2 and all(map(has_static_value, shape)) for shape in shapes)


def _hint(size: int | torch.SymInt) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def _fix(sizes: Iterable[int | torch.SymInt]) -> None:
    for size in sizes:
        if (hint := _hint(size)) is not None and hint <= _WIDEST_HEAD:
            int(size)  # This guards the trace on its value.


def _matmuls(
    node: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]], steps: int
) -> Iterator[fx.Node]:
    """The first matmuls on each way from `node`."""
    seen = frontier = {node}
    for _ in range(steps):
        frontier = {other for x in frontier for other in neighbours(x)} - seen
        seen = seen | frontier
        found = {x for x in frontier if _name(x) in _MATMULS}
        yield from found
        frontier -= found


def _channels(matmul: fx.Node, softmax: fx.Node, equalities: Equalities) -> Iterator[torch.SymInt]:
    """The open sizes of its operands that do not follow from those of the scores."""

    def symbols_of(size: int | torch.SymInt) -> set[object]:
        return set() if isinstance(size, int) else equalities.apply(size.node.expr).free_symbols

    of_scores = set().union(*map(symbols_of, softmax.meta["val"].shape))
    for operand in matmul.all_input_nodes:
        for size in getattr(operand.meta["val"], "shape", ()):
            if isinstance(size, torch.SymInt) and not symbols_of(size) & of_scores:
                yield size
