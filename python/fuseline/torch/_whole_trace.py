"""Calls a trace without Dynamo's frame hook, which costs as much as a small call's kernels."""

import types
from collections.abc import Callable
from typing import Any

from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.types import GuardedCode


class WholeTrace:
    """Of a function with no graph break, so that nothing which it calls is left to trace.

    `run` may stand for the function if `is_alive()`, and if `covers` its arguments by name.
    `run_started` is for `HeadStart.run`, if the trace has one.
    """

    def __init__(
        self, traced: GuardedCode, scope: dict[str, Any], head_start: Callable[..., Any] | None
    ) -> None:
        """`scope` has the function's globals. `head_start` may take the place of its graph."""
        self._guards = traced.guard_manager
        self.covers: Callable[[dict[str, Any]], bool] = self._guards.root.check
        # Dynamo wraps the graph in a function that turns its hook off.
        used = {name: innermost_fn(scope[name]) for name in traced.code.co_names if name in scope}
        self.run: Callable[..., Any] = types.FunctionType(traced.code, used)
        self.run_started: Callable[..., Any] | None = None
        # Python's random numbers are drawn ahead of the graph.
        if head_start and not any(name.startswith("__gen_rand_values") for name in used):
            [graph] = (name for name in used if name.startswith("__compiled_fn"))
            self.run_started = types.FunctionType(traced.code, used | {graph: head_start})

    def is_alive(self) -> bool:
        """Dynamo drops a trace when it is reset, or when an object that it guards is freed."""
        return self._guards.cache_entry is not None
