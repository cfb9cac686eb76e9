"""Runs a module under Dynamo, set up as `accelerate` needs it.

torch.compile would do, but its settings hold for the whole process, and applying them around each
call costs more than a small call does. This applies them only while a frame is being traced.
"""

import contextlib
import dataclasses
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from traceback import FrameSummary
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import fx, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._C._dynamo.guards import GuardManager
from torch._dynamo import config, convert_frame, exc, utils
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.types import ConvertFrameReturn, GuardedCode
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental import _config as shape_config

from fuseline._session import Precision
from fuseline.torch._backend import compile_graph
from fuseline.torch._chunk_loops import IS_A_CHUNK_LOOP, ChunkLoops, Place
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._head_start import HeadStart
from fuseline.torch._later_trips import drop_trip_numbers
from fuseline.torch._library_kernels import library_kernels_as_formulas
from fuseline.torch._notices import Fallback, describe, progress, users_line
from fuseline.torch._package_probes import package_probes_answered
from fuseline.torch._regions import SKIP_WITH_CALLEES
from fuseline.torch._replay import replaying_frames
from fuseline.torch._size_cache import size_arithmetic_cached
from fuseline.torch._transformer_paths import encoders_as_if_nested
from fuseline.torch._whole_ops import whole_ops
from fuseline.torch._whole_trace import WholeTrace
from fuseline.torch._window_views import window_views_as_written

# For one function. Layers that know their own index take a trace each, for each kind of call.
MOST_TRACES = 256
# Of a real attribute, such as the rate of dropout in two stacks. Each of these is a constant.
_MOST_SETTINGS = 2
# A whole stack is slow to trace. So few kinds of call get that, and none that loops over the stack.
_MOST_TRIALS = 4
_MOST_TRIAL_NODES = 2000
UNTRACED = "Python code"
NO_WHOLE_TRACE = object()
ENDS_A_GRAPH = "an accelerated module runs by itself"


@dataclasses.dataclass(frozen=True)
class Settings:
    """Dynamo's back end. Modules share a trace only if their settings are equal."""

    precision: Precision
    fullgraph: bool = False
    owner: object = None  # Set it to share with no one.

    def __call__(self, module: fx.GraphModule, example: Sequence[Any]) -> Callable[..., Any]:
        frame = _traced_frame.get()
        frame.loops.require_ended()
        drop_trip_numbers(module.graph)
        module.recompile()
        compiled = compile_graph(module, example, self.precision, frame.roots)
        frame.fallbacks += compiled.fallbacks
        frame.head_start = compiled.head_start
        return compiled.function


@dataclasses.dataclass
class _Frame:
    roots: dict[str, str]  # The names of the modules that its variables hold.
    loops: ChunkLoops
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)
    head_start: Callable[..., Any] | None = None


_traced_frame: ContextVar[_Frame] = ContextVar("traced_frame")


def _call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module._call_impl(*args, **kwargs)


class GraphBreakError(Exception):
    """Ends the first call in which a module is no single graph, before any of it has run."""


@dataclasses.dataclass
class _Entry:
    """Dynamo keeps traces with a function's code, so modules of one structure share this."""

    function: Callable[..., Any]
    has_broken: bool = False
    has_failed_trial: bool = False
    unjoinable: set[Place] = dataclasses.field(default_factory=set)
    attributes: dict[str, set[float]] = dataclasses.field(default_factory=lambda: defaultdict(set))
    whole_traces: dict[Settings, list[WholeTrace]] = dataclasses.field(default_factory=dict)


@functools.lru_cache(1024)
def _entry_for(structure: tuple[object, ...]) -> _Entry:
    name = f"call_{hash(structure) % 2**32:08x}"
    return _Entry(types.FunctionType(_call.__code__.replace(co_name=name), globals()))


def _structure_of(module: nn.Module) -> tuple[object, ...]:
    def own_forward(part: nn.Module) -> object:
        return getattr(vars(part).get("forward"), "__code__", None)

    parts = [(name, type(part), own_forward(part)) for name, part in module.named_modules()]
    return *parts, *(x.shape for x in module.parameters() if not nn.parameter.is_lazy(x))


class Tracer:
    """Dynamo calls it with each frame that no trace covers."""

    attempts: ClassVar[int] = 0  # At a trace, in this process.

    def __init__(self, module: nn.Module, settings: Settings, fallbacks: list[Fallback]) -> None:
        """What a new trace leaves to PyTorch is appended to `fallbacks`."""
        self._module = module
        self._fallbacks = fallbacks
        self._torchdynamo_orig_backend = settings  # Dynamo looks up traces by this.
        self.entry = _entry_for(_structure_of(module))
        self._whole_traces = self.entry.whole_traces.setdefault(settings, [])
        self._last: WholeTrace | None = None
        self._head_start = HeadStart()

    def run_whole_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """NO_WHOLE_TRACE, with nothing done, if none covers the call."""
        variables = {"module": self._module, "args": args, "kwargs": kwargs}
        started = self._head_start.give(variables)
        trace = self._last
        if not (trace and trace.is_alive() and trace.covers(variables)):
            covering = (x for x in self._whole_traces if x.is_alive() and x.covers(variables))
            trace = self._last = next(covering, None)
        if trace and trace.run_started:
            return self._head_start.run(trace.run_started, variables, started)
        self._head_start.forfeit(started)
        return trace.run(self._module, args, kwargs) if trace else NO_WHOLE_TRACE

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entry, module = self.entry.function, self._module
        previous = set_eval_frame(self)
        try:
            return entry(module, args, kwargs)
        finally:
            set_eval_frame(previous)

    def __call__(self, frame: Any, traces: object, state: dict[str, Any]) -> ConvertFrameReturn:
        convert = convert_frame.catch_errors_wrapper(self._convert, Hooks())
        result: ConvertFrameReturn = convert(frame, traces, state)
        return result

    def _convert(self, frame: Any, *args: Any, **kwargs: Any) -> ConvertFrameReturn:
        module, settings = self._module, self._torchdynamo_orig_backend
        if any(map(nn.parameter.is_lazy, module.parameters())):  # This call makes its weights.
            return ConvertFrameReturn(SKIP_WITH_CALLEES, apply_to_code=False)
        traced = self._start(frame)
        known_breaks = len(utils.graph_break_reasons)
        try:
            result = self._trace(traced, frame, *args, **kwargs)
            has_broken = len(utils.graph_break_reasons) > known_breaks
        except exc.TorchDynamoException as error:
            if traced.loops.give_up():
                return self._convert(frame, *args, **kwargs)
            result, has_broken = self._give_up(error, traced), not _may_be_the_callers(error)
        for cause in utils.graph_break_reasons[known_breaks:]:
            traced.fallbacks += _untraced(cause.reason, cause.user_stack)
        if settings.fullgraph and traced.fallbacks:
            raise UnsupportedModuleError(
                f"part of {module._get_name()} would stay in PyTorch:{describe(traced.fallbacks)}"
            )
        is_entry = frame.f_code is self.entry.function.__code__
        if is_entry and has_broken and not self.entry.has_broken:
            self.entry.has_broken = True
            raise GraphBreakError
        if is_entry and not has_broken and result.guarded_code is not None:
            self._keep_whole(result.guarded_code, frame, traced)
        self._fallbacks += traced.fallbacks
        return result

    def _start(self, frame: Any) -> _Frame:
        names = {id(part): name for name, part in self._module.named_modules()}
        roots = {key: names[id(x)] for key, x in frame.f_locals.items() if id(x) in names}
        may_unroll = self._torchdynamo_orig_backend.fullgraph
        return _Frame(roots, ChunkLoops(self.entry.unjoinable, may_unroll))

    def _trace(self, traced: _Frame, /, *args: Any, **kwargs: Any) -> ConvertFrameReturn:
        """`args` and `kwargs` are Dynamo's, and start with the frame."""
        Tracer.attempts += 1
        token = _traced_frame.set(traced)
        try:
            with (
                progress(f"tracing {self._module._get_name()}"),
                _configured(self.entry),
                traced.loops.caught(),
            ):
                settings = self._torchdynamo_orig_backend
                convert = convert_frame.convert_frame_assert(settings, one_graph=settings.fullgraph)
                result: ConvertFrameReturn = convert(*args, **kwargs)
            traced.loops.require_ended()
            return result
        finally:
            _traced_frame.reset(token)

    def _keep_whole(self, code: GuardedCode, frame: Any, traced: _Frame) -> None:
        alive = filter(WholeTrace.is_alive, self._whole_traces)
        self._whole_traces[:] = WholeTrace(code, frame.f_globals, traced.head_start), *alive

    @staticmethod
    def _give_up(error: exc.TorchDynamoException, traced: _Frame) -> ConvertFrameReturn:
        """PyTorch runs the frame, and so raises the module's own error for wrong arguments."""
        cause = getattr(error, "inner_exception", error)
        traced.fallbacks += _untraced(str(cause), getattr(error, "real_stack", None) or ())
        if IS_A_CHUNK_LOOP in str(cause):  # What slices the chunks is worth no trace.
            return ConvertFrameReturn(SKIP_WITH_CALLEES)
        if error.frame_exec_strategy is not None:
            return ConvertFrameReturn(error.frame_exec_strategy)
        return ConvertFrameReturn(apply_to_code=not _may_be_the_callers(error))


class TrialTracer(Tracer):
    """For a module that could as well run a block at a time. It takes a call only as one graph of
    bounded size that leaves nothing to PyTorch, and raises GraphBreakError for any other."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        super().__init__(module, settings, [])
        self._trials_left = _MOST_TRIALS

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.entry.has_failed_trial or self._trials_left == 0:
            raise GraphBreakError
        return super().run(args, kwargs)

    def _convert(self, frame: Any, *args: Any, **kwargs: Any) -> ConvertFrameReturn:
        if frame.f_code is not self.entry.function.__code__:
            return super()._convert(frame, *args, **kwargs)
        if any(map(nn.parameter.is_lazy, self._module.parameters())):
            raise GraphBreakError
        self._trials_left -= 1
        traced = self._start(frame)
        try:
            with _graphs_limited_to(_MOST_TRIAL_NODES), torch._dynamo.error_on_graph_break(True):
                result = self._trace(traced, frame, *args, **kwargs)
        except exc.TorchDynamoException as error:
            self.entry.has_failed_trial = not _may_be_the_callers(error)
            raise GraphBreakError from None
        if traced.fallbacks or result.guarded_code is None:
            self.entry.has_failed_trial = True
            raise GraphBreakError
        self._keep_whole(result.guarded_code, frame, traced)
        return result


@contextlib.contextmanager
def _graphs_limited_to(most_nodes: int) -> Iterator[None]:
    create_node = SubgraphTracer.create_node

    def create_within_limit(tracer: SubgraphTracer, *args: Any, **kwargs: Any) -> fx.Node:
        if len(tracer.graph.nodes) >= most_nodes:
            raise OverflowError(f"a trace has over {most_nodes} nodes")
        return create_node(tracer, *args, **kwargs)

    with mock.patch.object(SubgraphTracer, "create_node", create_within_limit):
        yield


def _may_be_the_callers(error: exc.TorchDynamoException) -> bool:
    kind = getattr(error, "gb_type", None) or ""
    return isinstance(error, exc.TorchRuntimeError) or "exception" in kind.lower()


def _untraced(message: str, stack: Sequence[FrameSummary]) -> list[Fallback]:
    if ENDS_A_GRAPH in message:
        return []
    line = users_line([(frame.filename, frame.lineno or 0) for frame in stack])
    headline = message.strip().partition("\n")[0]
    why = IS_A_CHUNK_LOOP if IS_A_CHUNK_LOOP in message else f"PyTorch cannot trace it ({headline})"
    return [Fallback(UNTRACED, why, line)]


def _read_size_directly(source: TensorPropertySource, code: Any) -> None:
    """Dynamo's own bytecode goes through two Python calls for each size, to hide it from modes."""
    code(source.base)
    code.load_method(source.prop.method_name())
    if source.idx is not None:
        code.append_output(code.create_load_const(source.idx))
    code.call_method(int(source.idx is not None))


_add_no_hasattr_guard = GuardManager.add_no_hasattr_guard


def _guard_unless_a_mark(manager: GuardManager, name: str, *rest: Any) -> None:
    """All sizes are open, so `mark_dynamic` changes nothing. Looking for its mark is slow."""
    if name != "_dynamo_dynamic_indices":
        _add_no_hasattr_guard(manager, name, *rest)


@contextlib.contextmanager
def _configured(entry: _Entry) -> Iterator[None]:
    wrap_as_dynamo = VariableBuilder.wrap_symfloat

    def wrap_real(builder: VariableBuilder, value: float) -> Any:
        """Sizes start open, but a real is a constant until it is seen to change."""
        seen = entry.attributes[builder.source.name]
        if builder.source.guard_source.is_unspecialized_nn_module():
            seen.add(value)
        with config.patch(
            assume_static_by_default=True, specialize_float=0 < len(seen) <= _MOST_SETTINGS
        ):
            return wrap_as_dynamo(builder, value)

    has_modes = torch._C._len_torch_function_stack() > 0
    read_size = TensorPropertySource.reconstruct if has_modes else _read_size_directly
    with (
        config.patch(
            accumulated_recompile_limit=MOST_TRACES,
            allow_rnn=True,
            assume_static_by_default=False,
            recompile_limit=MOST_TRACES,
            record_runtime_overhead=False,
            use_lamba_guard_for_object_aliasing=False,  # Such a guard would run Python.
        ),
        encoders_as_if_nested(),
        replaying_frames(),
        package_probes_answered(),
        library_kernels_as_formulas(),
        size_arithmetic_cached(),
        whole_ops(),
        window_views_as_written(),
        # This guard runs Python in each call, for a backward pass that our graphs do not have.
        mock.patch.object(GuardBuilder, "AUTOGRAD_SAVED_TENSORS_HOOKS", lambda *_: None),
        mock.patch.object(GuardManager, "add_no_hasattr_guard", _guard_unless_a_mark),
        mock.patch.object(TensorPropertySource, "reconstruct", read_size),
        # Two sizes that are equal in the first call need not be so in the next.
        shape_config.patch(use_duck_shape=False),
        mock.patch.object(VariableBuilder, "wrap_symfloat", wrap_real),
    ):
        yield
