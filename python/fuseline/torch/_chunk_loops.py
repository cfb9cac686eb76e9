"""Loops that take a tensor a chunk at a time, which models use to save memory.

Dynamo would unroll one, and so trace its body many times over, and anew for each size. Here it
makes two trips, the second of which stands for all later ones; see `_later_trips.py`. A loop that
does not allow that is left to Python, where it calls modules that are traced once.
"""

import contextlib
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch._dynamo import exc
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    IteratorVariable,
    VariableTracker,
)
from torch.utils._sympy.functions import FloorDiv, IntTrueDiv

from fuseline.torch._later_trips import LaterTrips, Observer, UnjoinableError, number_of
from fuseline.torch._symbols import follows_from_a_size

IS_A_CHUNK_LOOP = "a loop over chunks runs as Python, and fuses less than one chunk would"

Place: TypeAlias = tuple[CodeType, int]


class ChunkLoops:
    """Those of one frame's trace."""

    def __init__(self, unjoinable: set[Place], may_unroll: bool) -> None:
        """`unjoinable` are the loops that an earlier trace had to give up."""
        self._unjoinable = unjoinable
        self._may_unroll = may_unroll
        self._begun: set[Place] = set()
        self._open: set[Place] = set()
        self._observer = Observer()

    def give_up(self) -> bool:
        """After a failed trace: whether one that joins no loop would go otherwise."""
        begun, self._begun = self._begun, set()
        self._unjoinable |= self._open or begun
        return bool(begun)

    def require_ended(self) -> None:
        if self._open:
            raise UnjoinableError("a loop over chunks must run to its end")

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        call = BuiltinVariable.call_function

        def call_unless_chunked(builtin: Any, tracer: Any, args: Sequence[Any], kwargs: Any) -> Any:
            if builtin.fn is range and (bounds := _bounds_of_chunks(args)):
                return self._range(tracer, *bounds) or call(builtin, tracer, args, kwargs)
            return call(builtin, tracer, args, kwargs)

        with (
            mock.patch.object(BuiltinVariable, "call_function", call_unless_chunked),
            self._observer.installed(),
        ):
            yield

    def _range(self, tracer: Any, start: Any, stop: Any, step: Any) -> VariableTracker | None:
        """None to have it unrolled."""
        if stop <= start + step:
            trips = 1 if stop > start else 0  # The same numbers, with `stop` left open.
            bounds = [ConstantVariable.create(int(x)) for x in (start, start + trips * step, step)]
            return BuiltinVariable(range).call_function(tracer, bounds, {})
        place = tracer.f_code, tracer.current_instruction.offset
        if place in self._unjoinable or not _heads_a_for_loop(tracer):
            if self._may_unroll:
                return None
            exc.unimplemented(
                gb_type=IS_A_CHUNK_LOOP, context="", explanation="", hints=[], skip_frame=True
            )
        if self._open:  # Dynamo has started again at a graph break in a loop, or they are nested.
            raise UnjoinableError("a loop over chunks must end before another begins")
        self._begun.add(place)
        self._open.add(place)
        return _Trips(self._two_trips(tracer, place, int(start), stop, int(step)))

    def _two_trips(
        self, tracer: Any, place: Place, start: int, stop: Any, step: int
    ) -> Iterator[VariableTracker]:
        later = LaterTrips(tracer, (stop - start + step - 1) // step)
        yield ConstantVariable.create(start)
        with self._observer.observing(later):
            yield later.counter(start, step)
        self._open.remove(place)


class _Trips(IteratorVariable):
    def __init__(self, counters: Iterator[VariableTracker]) -> None:
        super().__init__()
        self._counters = counters

    def next_variable(self, tracer: Any) -> VariableTracker:
        return next(self._counters)


def _heads_a_for_loop(tracer: Any) -> bool:
    following = tracer.instructions[tracer.instruction_pointer :][:3]
    return [x.opname for x in following if x.opname != "EXTENDED_ARG"][:2] == [
        "GET_ITER",
        "FOR_ITER",
    ]


def _bounds_of_chunks(args: Sequence[Any]) -> tuple[Any, Any, Any] | None:
    """The start, stop and step of `range(0, size, chunk)` or `range(size // chunk + ...)`."""
    numbers = [*map(number_of, args)]
    if not 1 <= len(numbers) <= 3 or any(x is None for x in numbers):
        return None
    start, stop, step = [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]
    if not isinstance(stop, torch.SymInt):
        return None
    if not any(follows_from_a_size(x, stop.node.shape_env) for x in stop.node.expr.free_symbols):
        return None
    is_quotient = stop.node.expr.has(FloorDiv, IntTrueDiv)
    return (start, stop, step) if step > 1 or (step == 1 and is_quotient) else None
