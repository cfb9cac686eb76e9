"""Runs a module's calls through Fuseline."""

import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fuseline.torch import _parts as parts
from fuseline.torch._backend import NEEDS_GRADIENTS
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._notices import Fallback, describe, warn
from fuseline.torch._regions import (
    Regions,
    Run,
    call_catching,
    holds_deep_stack,
    is_worth_a_whole_trace,
)
from fuseline.torch._tracer import NO_WHOLE_TRACE, GraphBreakError, Settings, Tracer, TrialTracer

_is_grad_enabled = torch.is_grad_enabled
_is_profiling = torch._C._autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_has_transforms = torch._C._are_functorch_transforms_active
_forward_ad = torch.autograd.forward_ad


class Runner:
    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self.module = module
        self.settings = settings
        self._told: set[Fallback] = set()
        self._untold: list[Fallback] = []
        self._root = _Region(module, "", settings, self._untold)
        self._is_split = not settings.fullgraph and holds_deep_stack(module)
        has_plain_call = type(module).__call__ is nn.Module.__call__
        self._is_direct = has_plain_call and not self._is_split
        is_tried = has_plain_call and self._is_split and is_worth_a_whole_trace(module)
        self._trial = TrialTracer(module, settings) if is_tried else None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_direct:
            if (
                self._trial
                and (result := _try_whole(self._trial, args, kwargs)) is not NO_WHOLE_TRACE
            ):
                return result
            return self.call_method(self.module, *args, **kwargs)
        result = self._root.run(args, kwargs)
        if self._untold:
            self._tell()
        return result

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`method` runs as Python, and the modules that it calls run through Fuseline."""
        runs = self._root.runs_below()
        if not self._is_split:
            runs = {**runs, self.module: self._root.run}
        attempts = Tracer.attempts
        result = call_catching(runs, functools.partial(method, *args, **kwargs))
        if Tracer.attempts != attempts:
            gc.collect()  # Dynamo leaves cycles that hold the frames above it, with their tensors.
        if self._untold:
            self._tell()
        return result

    def report(self, fallbacks: list[Fallback]) -> None:
        warn(f"part of {self.module._get_name()} stays in PyTorch:{describe(fallbacks)}")

    def _tell(self) -> None:
        news = [fallback for fallback in self._untold if fallback not in self._told]
        self._untold.clear()
        if news:
            self._told.update(news)
            self.report(news)


def _is_left_to_pytorch(args: tuple[Any, ...]) -> bool:
    for x in args:
        if type(x) is Tensor and x.is_nested:  # Dynamo's guards would abort the process.
            return True
    # Whoever traces or transforms the call must see PyTorch's ops.
    return (
        _dispatch_modes() > 0
        or _is_jit_tracing()
        or _has_transforms()
        or _forward_ad._current_level >= 0
    )


def _try_whole(trial: TrialTracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NO_WHOLE_TRACE, with nothing done, if the call must go a block at a time."""
    if _is_grad_enabled() or _is_left_to_pytorch(args):  # Some blocks may need no gradients.
        return NO_WHOLE_TRACE
    if (result := trial.run_whole_trace(args, kwargs)) is not NO_WHOLE_TRACE:
        return result
    try:
        return trial.run(args, kwargs)
    except GraphBreakError:
        return NO_WHOLE_TRACE


class _Region:
    """A module that is traced on its own."""

    def __init__(
        self, module: nn.Module, name: str, settings: Settings, fallbacks: list[Fallback]
    ) -> None:
        """What stays in PyTorch is appended to `fallbacks`."""
        self._module = module
        self._name = name
        self._settings = settings
        self._fallbacks = fallbacks
        self._tracer = Tracer(module, settings, fallbacks)
        self._below: Regions | None = None
        self._runs: dict[nn.Module, Run] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_left_to_pytorch(args) or (
            _is_grad_enabled() and self._needs_gradients(args, kwargs)
        ):
            return self._module._call_impl(*args, **kwargs)
        try:
            if not _is_profiling():
                return self._run_traced(args, kwargs)
            with parts.in_region(self._name):
                return self._run_traced(args, kwargs)
        except BaseException:
            self._fallbacks.clear()  # What could not be traced was this error.
            raise

    def runs_below(self) -> Mapping[nn.Module, Run]:
        """For the calls that the module's code makes where it runs as Python."""
        if self._below is None or not self._below.are_current():
            below = Regions(self._module)
            self._runs = {
                module: self._runs.get(module) or self._region(module, name).run
                for module, name in below.names.items()
            }
            self._below = below
        return self._runs

    def _region(self, module: nn.Module, name: str) -> "_Region":
        return _Region(module, parts.join_names(self._name, name), self._settings, self._fallbacks)

    def _run_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """After a graph break, Dynamo would leave the modules of torch.nn to PyTorch."""
        tracer = self._tracer
        if (result := tracer.run_whole_trace(args, kwargs)) is not NO_WHOLE_TRACE:
            return result
        if not tracer.entry.has_broken:
            try:
                return tracer.run(args, kwargs)
            except GraphBreakError:
                pass
        return call_catching(self.runs_below(), functools.partial(tracer.run, args, kwargs))

    def _needs_gradients(self, *arguments: object) -> bool:
        module = self._module
        if not any(parameter.requires_grad for parameter in module.parameters()) and not any(
            isinstance(x, Tensor) and x.requires_grad for x in pytree.tree_leaves(arguments)
        ):
            return False
        if self._settings.fullgraph:
            why = NEEDS_GRADIENTS.why
            raise UnsupportedModuleError(f"{module._get_name()} would run in PyTorch: {why}")
        if not module.training:  # Whoever trains expects it.
            self._fallbacks.append(NEEDS_GRADIENTS)
        return True
