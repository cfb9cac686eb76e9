"""What runs where in one call of a model, and how long it takes."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity

from fuseline.torch import _parts as parts
from fuseline.torch._module import AcceleratedModule
from fuseline.torch._notices import Fallback
from fuseline.torch._parts import Part
from fuseline.torch._regions import is_deep_stack
from fuseline.torch._rehearsal import copy_of_arguments, without_effects
from fuseline.torch._runner import Runner
from fuseline.torch._tracer import UNTRACED, Settings


class Row(NamedTuple):
    """A fusion or an op of Fuseline's, or an op that stayed in PyTorch."""

    module: str
    what: str
    is_in_pytorch: bool
    note: str  # Why it stayed in PyTorch, or why it was not fused.
    calls: int
    share: float  # Of the time of all rows.


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Print it. `rows` are in the order of their first calls, with repeated blocks as one."""

    rows: list[Row]
    untraced: list[str]  # Each place where PyTorch could not trace the Python code, and why.
    microseconds: float  # On the GPU if the call used one.

    def __str__(self) -> str:
        left = sum(row.share for row in self.rows if row.is_in_pytorch)
        width = max(map(len, ["module", *(row.module for row in self.rows)]))
        lines = [
            f"{self.microseconds:,.0f} us, {left:.0%} of it in PyTorch",
            f"{'share':>6} {'calls':>5}  {'module':{width}}  {'runs in':8}  what",
        ]
        for row in self.rows:
            where = "PyTorch" if row.is_in_pytorch else "Fuseline"
            what = f"{row.what}: {row.note}" if row.note else row.what
            lines.append(f"{row.share:6.1%} {row.calls:5}  {row.module:{width}}  {where:8}  {what}")
        return "\n".join([*lines, *self.untraced])

    __repr__ = __str__


class _QuietRunner(Runner):
    def __init__(self, module: nn.Module, settings: Settings) -> None:
        super().__init__(module, settings)
        self.fallbacks: list[Fallback] = []

    def report(self, fallbacks: list[Fallback]) -> None:
        self.fallbacks += fallbacks


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """Says what Fuseline fuses in `model(*args, **kwargs)`, and what stays in PyTorch and why.

    It traces the call anew and profiles it once, without gradients and on copies of the arguments.
    `model` may have been accelerated.
    """
    settings = Settings("fast")
    if isinstance(model, AcceleratedModule):
        model, settings = model.forward.module, model.forward.runner.settings
    runner = _QuietRunner(model, Settings(settings.precision, owner=object()))
    with without_effects(model):
        runner.call(*copy_of_arguments((args, kwargs)))

    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * torch.cuda.is_initialized()]
    seen: dict[str, Part] = {}
    token = parts.collected.set(seen)
    try:
        with without_effects(model):
            arguments = copy_of_arguments((args, kwargs))
            with torch.profiler.profile(activities=activities, acc_events=True) as profile:
                runner.call(*arguments)
    finally:
        parts.collected.reset(token)

    events = [event for event in profile.events() if event.cpu_parent is None]
    timed = list(_find_parts(events, seen, ""))
    is_on_gpu = any(event.device_time_total > 0 for _, steps in timed for event in steps)
    stacks = [name for name, part in model.named_modules() if is_deep_stack(part)]
    times = defaultdict(list)
    for part, steps in timed:
        time = sum(x.device_time_total if is_on_gpu else x.cpu_time_total for x in steps)
        if time > 0:
            times[_with_stacks_merged(part, stacks)].append(time)
    total = sum(map(sum, times.values()))
    rows = [Row(*part, len(each), sum(each) / total) for part, each in times.items()]
    untraced = (str(x) for x in runner.fallbacks if x.what == UNTRACED)
    return Explanation(rows, [*dict.fromkeys(untraced)], total)


def _find_parts(
    events: Iterable[FunctionEvent], seen: Mapping[str, Part], module: str
) -> Iterator[tuple[Part, list[FunctionEvent]]]:
    """Each call of a part, with its events. On a GPU, a fusion has one for each launch."""
    for name, run in itertools.groupby(events, lambda event: event.name):
        part = seen.get(name)
        if part and part.what != parts.REGION:
            steps = [*run]
            yield from ((part, [x]) for x in steps) if part.is_in_pytorch else [(part, steps)]
        elif not name.startswith("aten::"):
            for event in run:
                yield from _find_parts(event.cpu_children, seen, part.module if part else module)
        else:
            what, why = name.removeprefix("aten::"), "the Python code that calls it is not traced"
            yield from ((Part(module, what, True, why), [x]) for x in run if _does_work(x))


def _does_work(event: FunctionEvent) -> bool:
    """A view, a read of a size or a cast to the same type is no part."""
    name = event.name.removeprefix("aten::")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    if name.startswith("empty") or any(overload.is_view for overload in overloads):
        return any(map(_does_work, event.cpu_children))
    return True


def _with_stacks_merged(part: Part, stacks: Iterable[str]) -> Part:
    """The blocks of a deep stack get one name, with * for their index."""
    module = part.module
    for stack in stacks:
        module = re.sub(rf"^({re.escape(stack)}\.?)\d+\b", r"\1*", module)
    return part._replace(module=module)
