"""Turns an ATen graph into a function that runs Fuseline's stages and PyTorch's in turn."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fuseline._session import Precision
from fuseline.torch import _layouts as layouts
from fuseline.torch._conversion import REFUSALS, Conversion, Trace, is_host_scalar, tensors_of
from fuseline.torch._head_sizes import fix_head_sizes
from fuseline.torch._later_trips import LATER_TRIPS, is_of_later_trips, require_joined
from fuseline.torch._notices import Fallback
from fuseline.torch._origins import line_of, module_of, op_of
from fuseline.torch._parts import Part, scope
from fuseline.torch._program import Program
from fuseline.torch._replay import mark_for_replay
from fuseline.torch._rewrites import prepare
from fuseline.torch._schedule import (
    Schedule,
    draws,
    has_effects,
    is_view,
    reads_strides,
    writes_into_input,
)

aten = torch.ops.aten


class Assembly:
    """`module` takes the trace's inputs. `fallbacks` is the work that it leaves to PyTorch."""

    def __init__(self, trace: Trace, precision: Precision, roots: Mapping[str, str]) -> None:
        """`roots` is as for `module_of`."""
        fix_head_sizes(trace)
        prepare(trace)
        self._trace = trace
        self.device = trace.device
        self._precision = precision
        self._roots = roots
        self._refusals: dict[fx.Node, str] = {}
        self._schedule = Schedule(trace, self._find_takeable())
        self.fallbacks: list[Fallback] = []
        self._graph = fx.Graph()
        self._values: dict[fx.Node, fx.Node] = {}
        self._attributes: dict[str, Any] = {}
        for node in trace.graph.find_nodes(op="placeholder"):
            self._value_of(node)
        for is_ours, members in self._schedule:
            if is_ours:
                self._add_stage(members)
            for node in members:
                if node.op == "output" or (not is_ours and (tensors_of(node) or has_effects(node))):
                    self._value_of(node)
        self.module = fx.GraphModule(self._attributes, self._graph)

    def _find_takeable(self) -> set[fx.Node]:
        sees_strides = any(map(reads_strides, self._trace.graph.nodes))
        takeable = set()
        for node in self._trace.graph.nodes:
            if node.op != "call_function" or not tensors_of(node):
                continue
            if node.target is operator.getitem:
                if node.args[0] in takeable and node.users:
                    takeable.add(node)
                continue
            try:
                if sees_strides and not is_view(node):
                    _require_dense(node)
                Conversion(self._trace).add(node)
                takeable.add(node)
            except REFUSALS as error:
                self._refusals[node] = str(error).partition("\n")[0]
        return takeable

    def _add_stage(self, members: list[fx.Node]) -> None:
        results = self._schedule.results_of(members)
        if not results:
            return
        try:
            conversion = self._convert(members, results)
            program = Program(conversion, self._precision)
        except REFUSALS as error:
            self._refusals |= dict.fromkeys(members, str(error))
            for node in members:
                self._value_of(node)
            return
        arguments = [self._argument_for(node, conversion) for node in conversion.inputs]
        for source, part in conversion.sizes.used.values():
            value = self._value_of(source)
            arguments.append(self._graph.call_function(part, (value,)) if part else value)
        call = self._graph.call_method("run", (self._attribute(program), *arguments))
        for position, node in enumerate(results):
            self._values[node] = self._graph.call_function(operator.getitem, (call, position))

    def _convert(self, members: list[fx.Node], results: list[fx.Node]) -> Conversion:
        needed = {*members, *results}
        for node in reversed(self._trace.graph.nodes):
            if node in needed:
                needed.update(filter(self._schedule.is_shared_view, node.all_input_nodes))
        conversion = Conversion(self._trace)
        for node in filter(needed.__contains__, self._trace.graph.nodes):
            name = LATER_TRIPS if is_of_later_trips(node) else module_of(node, self._roots)
            conversion.add(node, name)
        for node in results:
            conversion.add_output(node)
        if any(map(is_of_later_trips, needed)) and not conversion.graph.joins_away(LATER_TRIPS):
            require_joined(needed)
        return conversion

    def _argument_for(self, node: fx.Node, conversion: Conversion) -> fx.Node:
        value = self._value_of(node)
        if columns := conversion.columns.get(node):
            return self._graph.call_function(columns.whole, (value,))
        if is_host_scalar(node, self._trace.device):
            return self._graph.call_function(_scalar_on, (value, self._trace.device))
        return value

    def _attribute(self, value: object) -> fx.Node:
        name = f"held_{len(self._attributes)}"
        self._attributes[name] = value
        return self._graph.create_node("get_attr", name)

    def _value_of(self, node: fx.Node) -> fx.Node:
        """Has PyTorch compute it, unless it is there."""
        if node not in self._values:
            self._values[node] = self._leave_to_pytorch(node)
        return self._values[node]

    def _leave_to_pytorch(self, node: fx.Node) -> fx.Node:
        if node.op == "get_attr":
            return self._attribute(operator.attrgetter(node.target)(self._trace.module))
        if tensors_of(node) or has_effects(node):
            require_joined([node])
        copy = self._graph.node_copy(node, self._value_of)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            copy.target = aten.reshape.default  # Fuseline stores no gaps, so strides may differ.
        elif node in self._refusals and not is_view(node) and node.target is not operator.getitem:
            why = self._reason_for(node)
            part = Part(module_of(node, self._roots), op_of(node), True, why)
            copy.target = _in_scope(node.target, part)
        return copy

    def _reason_for(self, node: fx.Node) -> str:
        """Records a fallback too, unless the node is no work that Fuseline could take over."""
        if writes_into_input(node):
            return "it writes into an input or a buffer"
        if not node.users and draws(node):
            return "it only advances the random generator"
        if is_host_scalar(node, self._trace.device):
            return "it computes a number on the host"
        fallback = Fallback(op_of(node), self._refusals[node], line_of(node))
        self.fallbacks.append(fallback)
        return f"{fallback.why} ({fallback.line})" if fallback.line else fallback.why


def _require_dense(node: fx.Node) -> None:
    if not all(map(layouts.is_dense, tensors_of(node))):
        raise NotImplementedError("as_strided may read the gaps in its result")


def _scalar_on(value: Tensor | float, device: torch.device) -> Tensor:
    """A fill, where a copy from the host would wait for the stream."""
    if isinstance(value, Tensor):
        return torch.full((), value.item(), dtype=value.dtype, device=device)
    return torch.full((), value, dtype=torch.float64, device=device)


def _in_scope(op: Callable[..., Any], part: Part) -> Callable[..., Any]:
    def run_in_pytorch(*args: Any, **kwargs: Any) -> Any:
        try:
            if not torch._C._autograd._profiler_enabled():
                return op(*args, **kwargs)
            with scope(part):
                return op(*args, **kwargs)
        except Exception as error:
            mark_for_replay(error)
            raise

    return run_in_pytorch
