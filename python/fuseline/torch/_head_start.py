"""Lets the GPU start on a call while the host still checks that the trace covers it.

The guards take about as long as a small call's kernels. A program writes only its own new results,
and refuses arguments that are not laid out as in its last call. So if the guards fail, dropping the
results undoes it. A capture gets no head start, since its graph would repeat the dropped work.
"""

import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.torch._program import Program

Guards = Callable[[dict[str, Any]], bool]

# The guards of this thread's call and their variables, until the call reaches its program.
_unchecked: ContextVar[list[tuple[Guards, dict[str, Any]]]] = ContextVar("unchecked")


class UncoveredError(Exception):
    """The trace does not cover the call, which has had no effect."""

    def __init__(self, has_wasted_work: bool) -> None:
        self.has_wasted_work = has_wasted_work


def with_head_start(module: fx.GraphModule) -> Callable[..., Any] | None:
    """An assembly's function for `call_unchecked`, if its first work is a program on the GPU."""
    first = next(node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr"))
    name = first.args[0].target if first.op == "call_method" else ""
    program = getattr(module, name, None)
    if not isinstance(program, Program) or program.device.type != "cuda":
        return None
    is_capturing = torch._C._cuda_isCurrentStreamCapturing

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        guards, variables = _unchecked.get().pop()
        results = None if is_capturing() else program.run_if_alike(*arguments)
        if not guards(variables):
            raise UncoveredError(has_wasted_work=results is not None)
        return results or program.run(*arguments)

    reads = module.graph.find_nodes(op="get_attr")
    attributes = {node.target: getattr(module, node.target) for node in reads}
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    twin = fx.GraphModule(attributes | {name: types.SimpleNamespace(run=run)}, graph)
    forward: Callable[..., Any] = twin.forward
    return forward


def call_unchecked(function: Callable[..., Any], guards: Guards, variables: dict[str, Any]) -> Any:
    """`function` fetches a graph's inputs and calls it with a head start. Raises UncoveredError."""
    unchecked = [(guards, variables)]
    token = _unchecked.set(unchecked)
    try:
        return function(*variables.values())
    except Exception:
        if unchecked:  # An input is no longer where it was.
            raise UncoveredError(has_wasted_work=False) from None
        raise
    finally:
        _unchecked.reset(token)
