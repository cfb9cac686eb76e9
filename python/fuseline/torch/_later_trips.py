"""One trip of a chunk loop that stands for all after the first.

Its number is a symbol with no value, so Python can decide nothing by it. A slice that takes that
trip's chunk takes all the rest of the axis instead. The trace is then that of the real loop if:

- the chunks cover the axis, and Python would do the same for a chunk of any size;
- a trip hands the next nothing but counters, running sums and slices that it assigned;
- `join_chunks` makes the two trips one, which shows that it does not matter how the axis is cut.

The back end checks the last. Whatever fails raises UnjoinableError, and the trace is made again.
"""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import SymInt, Tensor, fx
from torch._dynamo import exc
from torch._dynamo.bytecode_analysis import TERMINAL_OPCODES
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    SliceVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
    VariableTracker,
    base,
)
from torch.fx.experimental.symbolic_shapes import statically_known_true

LATER_TRIPS = "the later trips of a loop"  # Marks their nodes.


class UnjoinableError(exc.TorchDynamoException):
    """The trace of a loop as two trips is not known to be right."""


def _require(condition: object, what: str) -> None:
    if not condition:
        raise UnjoinableError(f"a loop over chunks must {what}")


def is_of_later_trips(node: fx.Node) -> bool:
    return LATER_TRIPS in node.meta.get("custom", ())


def require_joined(nodes: Iterable[fx.Node]) -> None:
    """For nodes that would run as they were traced."""
    _require(not any(map(is_of_later_trips, nodes)), "compute each chunk as it would the whole")


def number_of(variable: VariableTracker) -> Any:
    """Its int or SymInt, or None."""
    variable = variable.realize()
    if isinstance(variable, SymNodeVariable):
        number = variable.sym_num
    else:
        number = variable.as_python_constant() if variable.is_python_constant() else None
    return number if type(number) in (int, SymInt) else None


def _trip_number() -> int:
    raise AssertionError("only stands in the graph until `drop_trip_numbers`")


def drop_trip_numbers(graph: fx.Graph) -> None:
    """They have chosen the chunks. Any other use, in the loop or after it, would be wrong."""
    numbers = {*graph.find_nodes(op="call_function", target=_trip_number)}
    for node in graph.nodes if numbers else ():
        if not numbers.isdisjoint(node.all_input_nodes):
            is_number = isinstance(node.meta.get("example_value"), SymInt | torch.SymBool)
            _require(is_number, "use its counters only to slice")
            numbers.add(node)
    for node in reversed(graph.nodes):
        if node in numbers:
            graph.erase_node(node)


class LaterTrips:
    """Make it before the first trip. `begin` and `end` enclose the second."""

    def __init__(self, tracer: Any, trips: SymInt) -> None:
        self._tracer = tracer
        self._graph: fx.Graph = tracer.output.graph
        self._trips = trips
        code = tracer.f_code
        self._live = {*code.co_cellvars, *(x for x in code.co_varnames if _is_live(tracer, x))}
        self._at_first = self._variables()
        self._axes: dict[sympy.Expr, int] = {}  # The size of a chunk, by that of the axis.
        self._assignments: set[fx.Node] = set()
        self._decisions: dict[sympy.Basic, object] = {}
        environment = trips.node.shape_env
        with environment.ignore_fresh_unbacked_symbols():
            self._trip = environment.create_unbacked_symint()
        environment.constrain_symbol_range(self._trip.node.expr, compiler_min=1, compiler_max=2**31)

    def counter(self, first: int | SymInt, step: int) -> VariableTracker:
        """The value, in this trip, of one that starts at `first`."""
        proxy = self._tracer.output.create_proxy("call_function", _trip_number, (), {})
        return SymNodeVariable.create(self._tracer, proxy, first + self._trip * step)

    def begin(self, scope: int) -> None:
        """Dynamo lets the trip change only the objects of `scope`."""
        self._steps: dict[str, int] = {}
        for name, value in self._variables().items():
            old = self._at_first.get(name, value)
            first, second = map(number_of, (old, value)) if old is not value else (None, None)
            if first is not None and second is not None:
                step = self._steps[name] = int(second - first)
                self._assign(name, self.counter(first, step))
        for name in self._tracer.f_code.co_cellvars:
            self._tracer.symbolic_locals[name].mutation_type.scope = scope
        self._at_second = self._variables()
        self._earlier = {node: _version_of(node) for node in self._graph.nodes}

    def end(self) -> None:
        nodes = [node for node in self._graph.nodes if node not in self._earlier]
        for node in nodes:
            if node.op != "placeholder":
                node.meta["custom"] = node.meta.get("custom", {}) | {LATER_TRIPS: True}
        _require(self._axes, "take chunks")
        self._check_decisions()
        self._check_tensors(nodes, dict(self._check_variables()))

    def widened(self, x: TensorVariable, index: VariableTracker) -> VariableTracker:
        """`index`, with the rest of the axis in the place of this trip's chunk."""
        index = index.realize()
        items = [*index.items] if isinstance(index, TupleVariable) else [index]
        places = [i for i, item in enumerate(items) if self._is_chunk(item)]
        if not places:
            return index
        _require(len(places) == 1, "cut one axis of a tensor")
        [place] = places
        extent = x.as_proxy().node.meta["example_value"].shape[_axis_of(items, place)]
        start, stop, step = map(number_of, items[place].items)
        chunk = int(start.node.expr.coeff(self._trip.node.expr))
        ends = start + chunk, torch.sym_min(start + chunk, extent)
        is_next = statically_known_true(start == self._trip * chunk) and step is None
        _require(
            is_next and stop is not None and any(statically_known_true(stop == x) for x in ends),
            "take one chunk after another",
        )
        _require(chunk > 0 and self._trips == (extent + chunk - 1) // chunk, "cover the axis")
        _require(isinstance(extent, SymInt), "cut an axis of open size")
        self._axes[extent.node.expr] = chunk
        items[place] = SliceVariable([*map(ConstantVariable.create, (chunk, None))])
        return TupleVariable(items)

    def note_assignment(self) -> None:
        """Of the last node, to a chunk."""
        self._assignments.add(next(iter(reversed(self._graph.nodes))))

    def note_decision(self, question: sympy.Basic, answer: object) -> None:
        self._decisions[question] = answer

    def _is_chunk(self, item: VariableTracker) -> bool:
        start = number_of(item.items[0]) if isinstance(item, SliceVariable) else None
        return isinstance(start, SymInt) and start.node.expr.has(self._trip.node.expr)

    def _variables(self) -> dict[str, VariableTracker]:
        """Those that a later trip, or the code after the loop, may read."""
        tracer = self._tracer
        found = {name: x for name, x in tracer.symbolic_locals.items() if name in self._live}
        for name in tracer.f_code.co_cellvars:
            cell = found.pop(name)
            written = tracer.output.side_effects.store_attr_mutations.get(cell, {})
            if (contents := written.get("cell_contents", cell.pre_existing_contents)) is not None:
                found[name] = contents
        return found

    def _assign(self, name: str, value: VariableTracker) -> None:
        if name in self._tracer.f_code.co_cellvars:
            self._tracer.output.side_effects.store_cell(self._tracer.symbolic_locals[name], value)
        else:
            self._tracer.symbolic_locals[name] = value

    def _check_decisions(self) -> None:
        """Python saw the rest of the axis as the chunk. It must see no real chunk otherwise."""
        for length, chunk in self._axes.items():
            for question, answer in self._decisions.items():
                if question.free_symbols & length.free_symbols:
                    others = (question.subs(length, chunk + size + 1) for size in range(chunk))
                    _require(all(x == answer for x in others), "treat chunks of all sizes alike")

    def _check_variables(self) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Gives the old and the new node of each tensor that the trip replaced."""
        for name, new in self._variables().items():
            _require(name in self._at_second, f"set {name} in the first trip")
            old = self._at_second[name]
            if name in self._steps:
                has_stepped = number_of(new) == number_of(old) + self._steps[name]
                _require(statically_known_true(has_stepped), f"step {name} evenly")
            elif new is not old:
                _require(old.is_tensor() and new.is_tensor(), f"keep {name}")
                yield old.as_proxy().node, new.as_proxy().node

    def _check_tensors(self, nodes: list[fx.Node], replaced: dict[fx.Node, fx.Node]) -> None:
        """What differs from trip to trip is read only to add to it, or to assign a chunk of it."""
        for old, new in replaced.items():
            _require(_adds_to(new, old), "only add to what it hands on")
        first_versions = {node: 0 for node in nodes if node.op == "placeholder"}
        written = [
            node
            for node, version in (self._earlier | first_versions).items()
            if _version_of(node) not in (version, None)
        ]
        for changing in (*replaced, *written):
            readers = [x for x in changing.users if x in nodes and not _reads_a_size(x)]
            _require(len(readers) <= 1, "only add to what it hands on")
            for reader in readers:
                assigns = reader in self._assignments and reader.args[0] is changing
                _require(assigns or _adds_to(reader, changing), "only add to what it hands on")


def _is_live(tracer: Any, name: str) -> bool:
    """Whether some path from here reads the variable before it sets it."""
    pending, seen = [tracer.current_instruction], set()
    while pending:
        position = tracer.indexof[instruction := pending.pop()]
        if position in seen:
            continue
        seen.add(position)
        if "_FAST" in instruction.opname and instruction.argval == name:
            if instruction.opname == "STORE_FAST":
                continue
            return True
        if instruction.opcode not in TERMINAL_OPCODES:
            pending += tracer.instructions[position + 1 : position + 2]
        pending += [x.target for x in (instruction, instruction.exn_tab_entry) if x and x.target]
    return False


def _version_of(node: fx.Node) -> int | None:
    fake = node.meta.get("example_value")
    return fake._version if isinstance(fake, Tensor) else None


def _adds_to(node: fx.Node, total: fx.Node) -> bool:
    is_sum = node.target in (operator.add, operator.iadd, "add_") and not node.kwargs
    return is_sum and node.args[0] is total and node.args[1] is not total


def _reads_a_size(node: fx.Node) -> bool:
    return node.target in ("size", torch.ops.aten.sym_size.int)


def _axis_of(index: list[VariableTracker], place: int) -> int:
    """Of the tensor, for the item at `place` of an index."""

    def is_constant(item: VariableTracker, value: object) -> bool:
        return isinstance(item, ConstantVariable) and item.value is value

    axes = [(i, item) for i, item in enumerate(index) if not is_constant(item, None)]
    for _, item in axes:
        is_basic = isinstance(item, SliceVariable) or is_constant(item, ...)
        _require(is_basic or number_of(item) is not None, "index a chunk by slices and numbers")
    before = [item for i, item in axes if i < place]
    return len(before) - len(axes) * any(is_constant(item, ...) for item in before)


class Observer:
    """Shows the later trips in hand, if any, what Dynamo does."""

    def __init__(self) -> None:
        self._trips: LaterTrips | None = None

    @contextlib.contextmanager
    def observing(self, trips: LaterTrips) -> Iterator[None]:
        trips.begin(base.current_scope_id() + 1)
        self._trips = trips
        yield
        self._trips = None
        trips.end()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        call, assign = BuiltinVariable.call_function, TensorVariable.method___setitem__
        evaluate, scope_id = SymNodeVariable.evaluate_expr, base.current_scope_id

        def read_chunk(builtin: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
            if self._trips and builtin.fn is operator.getitem and args[0].is_tensor():
                args = [args[0], self._trips.widened(args[0], args[1])]
            return call(builtin, tracer, args, kwargs)

        def assign_chunk(x: Any, tracer: Any, index: Any, value: Any) -> Any:
            wide = self._trips.widened(x, index) if self._trips else index
            result = assign(x, tracer, wide, value)
            if self._trips and wide is not index.realize():
                self._trips.note_assignment()
            return result

        def decide(number: Any, *args: Any) -> Any:
            if not self._trips:
                return evaluate(number, *args)
            question = number.sym_num.node.expr
            answer = evaluate(number, *args)
            self._trips.note_decision(question, answer)
            return answer

        with (
            mock.patch.object(BuiltinVariable, "call_function", read_chunk),
            mock.patch.object(TensorVariable, "method___setitem__", assign_chunk),
            mock.patch.object(SymNodeVariable, "evaluate_expr", decide),
            mock.patch.object(base, "current_scope_id", lambda: scope_id() + bool(self._trips)),
        ):
            yield
