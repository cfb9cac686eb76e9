"""The parts of a call, as PyTorch's profiler and `explain` show them."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch

# Ops that only change how values are held, and would crowd a name.
_UNREMARKABLE = {
    "Broadcast",
    "Cast",
    "Constant",
    "Reshape",
    "SizeValue",
    "FromPlanes",
    "ToPlanes",
    "PeakExponents",
    "ScaleToHalf",
    "Unscale",
}


class Part(NamedTuple):
    """A step of Fuseline's, or an op that PyTorch runs."""

    module: str
    what: str
    is_in_pytorch: bool = False
    note: str = ""  # Why it is in PyTorch, or why it was not fused.


# What the part that encloses all others of a region is called.
REGION = "module"
# The module whose trace is running. The names in a trace are relative to it.
_region: ContextVar[str] = ContextVar("region", default="")
# Where `explain` collects the parts that ran, by the names of their scopes.
collected: ContextVar[dict[str, Part] | None] = ContextVar("collected", default=None)


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


def fused_part(kind: str, members: Sequence[tuple[str, str]], notes: Iterable[str]) -> Part:
    """`members` are the op and the module of each node in a step."""
    working = [member for member in members if member[0] not in _UNREMARKABLE] or members
    if not working:
        return Part("", f"{kind} on weights")
    module = os.path.commonpath([name.replace(".", "/") for _, name in working]).replace("/", ".")
    counts = Counter(op for op, _ in working)
    ops = ", ".join(op if count == 1 else f"{count} {op}" for op, count in counts.items())
    return Part(module, f"{kind}({ops})" if kind else ops, note="; ".join(dict.fromkeys(notes)))


def scope(part: Part) -> contextlib.AbstractContextManager[object]:
    """A range in PyTorch's profiler, which owns the kernels that are launched within it."""
    part = part._replace(module=join_names(_region.get(), part.module))
    name = f"{'pytorch' if part.is_in_pytorch else 'fuseline'}::{part.what} {part.module}".strip()
    if (parts := collected.get()) is not None:
        parts[name] = part
    recorder: contextlib.AbstractContextManager[object]
    recorder = torch._C._profiler._RecordFunctionFast(name)
    return recorder


@contextlib.contextmanager
def in_region(name: str) -> Iterator[None]:
    token = _region.set(name)
    try:
        with scope(Part("", REGION)):
            yield
    finally:
        _region.reset(token)
