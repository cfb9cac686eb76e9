"""Loops that take a tensor a chunk at a time, which models use to save memory.

Dynamo would unroll one, and so trace and compile its body many times over, and anew for each size.
Left to Python, the loop calls modules that are traced once, and still saves its memory.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo import exc
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable
from torch.utils._sympy.functions import FloorDiv, IntTrueDiv

IS_A_CHUNK_LOOP = "a loop over chunks runs as Python, and fuses less than one chunk would"


@contextlib.contextmanager
def chunk_loops_in_python() -> Iterator[None]:
    """While Dynamo traces, it gives up a function whose `range` counts several chunks."""
    call = BuiltinVariable.call_function

    def call_unless_chunked(builtin: Any, tracer: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if builtin.fn is range and (bounds := _bounds_of_chunks(args)):
            start, stop, step = bounds
            if stop > start + step:
                exc.unimplemented(
                    gb_type=IS_A_CHUNK_LOOP, context="", explanation="", hints=[], skip_frame=True
                )
            trips = 1 if stop > start else 0  # The same numbers, with `stop` left open.
            args = [ConstantVariable.create(int(x)) for x in (start, start + trips * step, step)]
        return call(builtin, tracer, args, kwargs)

    with mock.patch.object(BuiltinVariable, "call_function", call_unless_chunked):
        yield


def _bounds_of_chunks(args: Sequence[Any]) -> tuple[Any, Any, Any] | None:
    """The start, stop and step of `range(0, size, chunk)` or `range(size // chunk + ...)`."""
    numbers = [*map(_number_of, args)]
    if not 1 <= len(numbers) <= 3 or not all(isinstance(x, int | torch.SymInt) for x in numbers):
        return None
    start, stop, step = [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]
    if not (isinstance(stop, torch.SymInt) and _follows_from_a_size(stop)):
        return None
    is_quotient = stop.node.expr.has(FloorDiv, IntTrueDiv)
    return (start, stop, step) if step > 1 or (step == 1 and is_quotient) else None


def _number_of(argument: Any) -> Any:
    argument = argument.realize()
    if isinstance(argument, SymNodeVariable):
        return argument.sym_num
    return argument.as_python_constant() if argument.is_python_constant() else None


def _follows_from_a_size(number: torch.SymInt) -> bool:
    return any(
        isinstance(source, TensorPropertySource)
        for symbol in number.node.expr.free_symbols
        for source in number.node.shape_env.var_to_sources.get(symbol, ())
    )
