"""Which modules are traced, each on its own, and how their calls are caught.

A model with many repeated blocks would take minutes to trace whole. So the modules above the blocks
run as Python, and each module that they call is a region with a trace of its own. Regions of one
structure share that trace, with its kernels, because their weights are its inputs.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import jit, nn
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.compiler import is_dynamo_compiling

# A stack is split into regions if that spares the trace at least this many modules.
_FEWEST_SPARED = 64
# Up to this many modules, a model with such a stack is still tried as one graph. That takes longer,
# but saves a call and a packing of weights for each block, and lets attention see what its mask is.
_MOST_TRIED_WHOLE = 256

SKIP_WITH_CALLEES = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """If it is called after a graph break, neither it nor what it calls is traced."""
    set_code_exec_strategy(function.__code__, SKIP_WITH_CALLEES)
    return function


def _kind_of(block: nn.Module) -> tuple[int, object]:
    """Its count of modules, and what else blocks must have in common to share a trace."""
    shapes = [x.shape for x in block.parameters() if not nn.parameter.is_lazy(x)]
    return len([*block.modules()]), (type(block), *shapes)


def is_deep_stack(module: nn.Module) -> bool:
    kinds = Counter(map(_kind_of, module.children()))
    return any(size > 1 and (n - 1) * size >= _FEWEST_SPARED for (size, _), n in kinds.items())


def holds_deep_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.TransformerEncoder):  # Untraced, it gives its layers nested tensors.
        return False
    return is_deep_stack(module) or any(map(holds_deep_stack, module.children()))


def is_worth_a_whole_trace(module: nn.Module) -> bool:
    return len([*module.modules()]) <= _MOST_TRIED_WHOLE


class Regions:
    """The regions under a module whose own code runs as Python."""

    def __init__(self, root: nn.Module) -> None:
        self._children: list[tuple[nn.Module, list[nn.Module | None]]] = []
        self.names = dict(self._find(root, ""))

    def _find(self, parent: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str]]:
        self._children.append((parent, [*parent._modules.values()]))
        for name, child in parent.named_children():
            if isinstance(child, jit.ScriptModule) or getattr(type(child), "runs_by_itself", False):
                continue
            if holds_deep_stack(child) or type(child).forward is nn.Module.forward:
                yield from self._find(child, f"{prefix}{name}.")
            else:
                yield child, prefix + name

    def are_current(self) -> bool:
        return all([*parent._modules.values()] == known for parent, known in self._children)


class _Catcher:
    """Takes the place of a module's `_call_impl`, while any thread wants its calls."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.holders = 0

    @hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = None if is_dynamo_compiling() else _runs.get({}).get(self.module)
        return run(args, kwargs) if run else self.module._call_impl(*args, **kwargs)


_runs: ContextVar[Mapping[nn.Module, Run]] = ContextVar("runs")
_lock = threading.Lock()


def call_catching(runs: Mapping[nn.Module, Run], function: Callable[[], Any]) -> Any:
    """While `function` runs, this thread's calls of each module in `runs` go to its entry there."""
    held = []
    with _lock:
        for module in runs:
            # `Module.compile` uses the same attribute. A module that has been compiled keeps it.
            catcher = module._compiled_call_impl or _Catcher(module)
            if isinstance(catcher, _Catcher):
                vars(module)["_compiled_call_impl"] = catcher
                catcher.holders += 1
                held.append(catcher)
    token = _runs.set(runs)
    try:
        return function()
    finally:
        _runs.reset(token)
        with _lock:
            for catcher in held:
                catcher.holders -= 1
                if catcher.holders == 0:
                    del vars(catcher.module)["_compiled_call_impl"]
