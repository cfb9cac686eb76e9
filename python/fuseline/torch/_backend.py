"""The back end of torch.compile: from a graph that Dynamo traced to a function that runs it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, fx
from torch._dynamo import callback_handler, config
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from fuseline._session import Precision
from fuseline.torch._assembly import Assembly
from fuseline.torch._conversion import Trace
from fuseline.torch._decompositions import decompositions
from fuseline.torch._head_start import with_head_start
from fuseline.torch._later_trips import require_joined
from fuseline.torch._notices import Fallback, describe, progress, warn
from fuseline.torch._replay import mark_for_replay
from fuseline.torch._whole_ops import whole_ops

NEEDS_GRADIENTS = Fallback(
    "the call", "it needs gradients; for inference, call it under torch.no_grad()"
)

Function = Callable[..., Any]


class Compiled(NamedTuple):
    function: Function
    fallbacks: list[Fallback]
    head_start: Function | None = None  # The same function, as `with_head_start` gives it.


_until_guarded = contextlib.ExitStack()


def require_precision(precision: object) -> None:
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be 'fast' or 'strict', not {precision!r}")


def backend(
    module: fx.GraphModule, example: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Function:
    """What `torch.compile(model, backend="fuseline")` calls. The one option is "precision"."""
    others = dict(options or {})
    precision = others.pop("precision", "fast")
    require_precision(precision)
    if others:
        raise ValueError(
            f"Fuseline's one option is 'precision', not {', '.join(map(repr, others))}"
        )
    with progress("converting a graph"), whole_ops():
        function, fallbacks, _ = compile_graph(module, example, precision, {})
    if fallbacks:
        warn(f"part of a graph stays in PyTorch:{describe(fallbacks)}")
    return function


def compile_graph(
    module: fx.GraphModule, example: Sequence[Any], precision: Precision, roots: Mapping[str, str]
) -> Compiled:
    """Must be called by Dynamo, under `whole_ops`. `roots` is as for `module_of`."""
    _require_all_guards()
    if obstacle := _obstacle(module, example):
        require_joined(module.graph.nodes)
        return Compiled(module.forward, [obstacle])
    made: list[tuple[Assembly, ViewAndMutationMeta]] = []

    def assemble(functional: fx.GraphModule, _example: Sequence[Any]) -> Function:
        effects = TracingContext.get().fw_metadata
        assembly = Assembly(Trace(functional, effects.static_input_indices), precision, roots)
        made.append((assembly, effects))
        return make_boxed_func(assembly.module.forward)

    # Without this setting an unused random draw is dropped, which changes all later ones.
    with inductor_config.patch(fallback_random=True):
        wrapped = aot_module_simplified(
            module,
            example,
            fw_compiler=assemble,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
    [(assembly, effects)] = made
    if len(effects.input_info) != len(example):
        shared = Fallback("the call", "it writes into inputs that share memory")
        return Compiled(module.forward, [shared])
    is_bare = not assembly.fallbacks and _only_computes(effects)
    function = assembly.module.forward if is_bare else wrapped
    if written := [i for i, info in enumerate(effects.input_info) if info.mutates_data]:
        function = _unless_writes_overlap(function, module.forward, written)
    if assembly.device.type == "cpu":
        function = _with_pytorchs_errors(function, module.forward, written)
    head_start = with_head_start(assembly.module) if is_bare else None
    return Compiled(function, assembly.fallbacks, head_start)


def _obstacle(module: fx.GraphModule, example: Sequence[Any]) -> Fallback | None:
    """Why PyTorch must run all of the graph, if it must."""
    fakes = pytree.tree_leaves(
        [
            node.meta.get("example_value")
            for node in module.graph.nodes
            if node.op not in ("placeholder", "get_attr")
        ]
    )
    if any(isinstance(x, Tensor) and x.grad_fn is not None for x in fakes):
        return NEEDS_GRADIENTS
    resizes = module.graph.find_nodes(op="call_function", target=torch.nn.functional.interpolate)
    if any(node.meta["example_value"].dtype == torch.uint8 for node in resizes):
        return Fallback("interpolate", "PyTorch rounds bytes otherwise when it traces")
    tensors = [x for x in example if isinstance(x, Tensor)]
    if any(type(x) not in (Tensor, torch.nn.Parameter, FakeTensor) for x in tensors):
        return Fallback("the call", "it has a subclass of Tensor")
    if any(x.is_neg() or x.is_conj() for x in tensors):
        return Fallback("the call", "it has a lazily negated or conjugated tensor")
    return None


def _require_all_guards() -> None:
    """By default Dynamo misses a module's first hook, and a weight whose type or shape changes.

    It builds the guards after the back end has returned, so the settings hold until it is done.
    """
    _until_guarded.enter_context(
        config.patch(
            skip_guards_on_constant_func_defaults=False,
            skip_nnmodule_hook_guards=False,
            skip_tensor_guards_with_matching_dict_tags=False,
        )
    )
    if _restore_settings not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_restore_settings)


def _restore_settings(_: object) -> None:
    _until_guarded.close()


def _only_computes(effects: ViewAndMutationMeta) -> bool:
    """Whether AOTAutograd's wrappers, which cost microseconds, would have nothing to do."""
    return (
        not any(
            info.mutates_data or info.mutates_metadata or info.mutates_storage_metadata
            for info in effects.input_info
        )
        and all(info.output_type is OutputType.non_alias for info in effects.output_info)
        and effects.grad_enabled_mutation is None
        and not effects.tokens
    )


def _unless_writes_overlap(
    function: Function, in_pytorch: Function, written: list[int]
) -> Function:
    """A functional graph reads all inputs before it writes any, and no guard sees them overlap."""

    def run(*arguments: Any) -> Any:
        spans = {i: _span_of(x) for i, x in enumerate(arguments) if isinstance(x, Tensor)}
        overlaps = any(
            max(spans[i].start, other.start) < min(spans[i].stop, other.stop)
            for i in written
            for j, other in spans.items()
            if i != j
        )
        return (in_pytorch if overlaps else function)(*arguments)

    return run


def _span_of(x: Tensor) -> range:
    """The addresses from its first element to its last."""
    if x.is_contiguous():
        return range(start := x.data_ptr(), start + x.nbytes)
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(start := x.data_ptr(), start + (reach + 1) * x.itemsize)


def _with_pytorchs_errors(function: Function, in_pytorch: Function, written: list[int]) -> Function:
    """For bad data, such as an index out of range. A call on a GPU has returned by then."""

    def run(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except ValueError as error:
            refusal = str(error)
        copies = [x.clone() if i in written else x for i, x in enumerate(arguments)]
        try:
            results = in_pytorch(*copies)
        except Exception as error:
            mark_for_replay(error)
            raise
        warn(f"a call ran in PyTorch, because Fuseline refused it: {refusal}")
        return in_pytorch(*arguments) if written else results

    return run
