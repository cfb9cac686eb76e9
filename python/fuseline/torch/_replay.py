"""Lets a module's own `try` see an error that its data causes, such as an index out of range.

A graph runs ahead of all the Python that it was traced from, outside of any handler there. But it
has changed nothing when one of its ops fails, so the frame can start again as it was written.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo.bytecode_transformation import (
    Instruction,
    InstructionExnTabEntry,
    cleaned_instructions,
    create_call_function,
    create_instruction,
    create_load_const,
    create_swap,
)
from torch._dynamo.output_graph import OutputGraph

from fuseline.torch._regions import hidden_from_dynamo

_MARK = "_fuseline_replays"


def mark_for_replay(error: Exception) -> None:
    """For PyTorch's own error in an op, while the graph has written nothing."""
    setattr(error, _MARK, True)


@hidden_from_dynamo
def _raise_unless_marked(error: BaseException) -> None:
    if not hasattr(error, _MARK):
        raise error


@contextlib.contextmanager
def replaying_frames() -> Iterator[None]:
    """In the code that Dynamo writes, a marked error from the graph jumps to the original code."""
    call_graph = OutputGraph.compile_and_call_fx_graph

    def call_graph_or_replay(output: OutputGraph, *args: Any) -> list[Instruction]:
        instructions = call_graph(output, *args)
        if not instructions:
            return instructions
        call, handler = instructions[-1], create_load_const(_raise_unless_marked, checked=False)
        # Dynamo cannot start a range at an instruction with a long argument, as a call of over 255
        # inputs has.
        start, success = create_instruction("NOP"), create_instruction("NOP")
        for covered in (start, *instructions):
            covered.exn_tab_entry = InstructionExnTabEntry(start, call, handler, 0, lasti=False)
        return [
            start,
            *instructions,
            create_instruction("JUMP_FORWARD", target=success),
            handler,
            *create_swap(2),
            *create_call_function(1, push_null=True),
            create_instruction("POP_TOP"),
            *cleaned_instructions(output.root_tx.f_code)[len(output.root_tx.prefix_insts) :],
            success,
        ]

    with mock.patch.object(OutputGraph, "compile_and_call_fx_graph", call_graph_or_replay):
        yield
