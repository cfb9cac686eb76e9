"""Keeps products, attention and recurrent layers whole while PyTorch traces.

Left alone, it would flatten a product's axes, unroll a recurrent layer, and guard on the sizes that
choose its own kernels. So for the time of a trace these ops dispatch to ops of our own. That
happens below autocast, which has therefore cast their operands already.
"""

import contextlib
import functools
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.backends import opt_einsum
from torch.fx.experimental.symbolic_shapes import size_hint, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from fuseline.torch._transformer_paths import encoder_layer, multi_head_attention

aten = torch.ops.aten
_LIBRARY = torch.library.Library("fuseline", "DEF")
_RECURRENT = {"lstm": aten.lstm, "gru": aten.gru, "tanh": aten.rnn_tanh, "relu": aten.rnn_relu}


def _define(schema: str, in_pytorch: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Decorates the rule for an op's result, and gives the op. Strides must be PyTorch's own."""

    def run(*args: Any) -> Any:
        with no_python_dispatcher():
            return in_pytorch(*args)

    def define(result_of: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fuseline::{name}", result_of, lib=_LIBRARY)
        return getattr(torch.ops.fuseline, name).default

    return define


def _check_alike(first: Tensor, *others: Tensor | None) -> None:
    torch._check(
        all(x is None or (x.dtype, x.device) == (first.dtype, first.device) for x in others),
        lambda: "the operands of a product differ in their element types or devices",
    )


def _check_sizes(a: int, b: int) -> None:
    torch._check(a == b, lambda: f"a product pairs the sizes {a} and {b}")


def _empty_in_order(like: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


@_define("matmul(Tensor a, Tensor b) -> Tensor", torch.matmul)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    _check_alike(a, b)
    _check_sizes(a.shape[-1], b.shape[-min(b.ndim, 2)])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty([*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())])


@_define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", torch.nn.functional.linear)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_alike(x, weight, bias)
    _check_sizes(x.shape[-1], weight.shape[1])
    if bias is not None:
        torch.broadcast_shapes(bias.shape, weight.shape[:1])
    return x.new_empty([*x.shape[:-1], weight.shape[0]])


@_define(
    "einsum(Tensor a, str left, Tensor b, str right, str result) -> Tensor",
    lambda a, left, b, right, result: torch.einsum(f"{left},{right}->{result}", a, b),
)
def _einsum(a: Tensor, left: str, b: Tensor, right: str, result: str) -> Tensor:
    _check_alike(a, b)
    sizes: dict[str, int] = {}
    for letter, size in zip(left + right, a.shape + b.shape, strict=True):
        [sizes[letter]] = torch.broadcast_shapes([sizes.get(letter, 1)], [size])

    def group(axis: int) -> int:
        """PyTorch's result is a batch of matrices: shared axes, then those of a, then of b."""
        letter = result[axis]
        return 0 if letter in left and letter in right else 1 if letter in left else 2

    return _empty_in_order(a, [sizes[c] for c in result], sorted(range(len(result)), key=group))


@_define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale) -> Tensor",
    lambda q, k, v, mask, is_causal, scale: aten.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[:-2] != k.shape[:-2]
    ),
)
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> Tensor:
    _check_alike(q, k, v)
    _check_sizes(q.shape[-1], k.shape[-1])
    _check_sizes(k.shape[-2], v.shape[-2])
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    shape = [*batch, *q.shape[-3:-1], v.shape[-1]]
    if mask is not None:
        scores = [*shape[:-1], k.shape[-2]]
        for size, wanted in zip(torch.broadcast_shapes(mask.shape, scores), scores, strict=True):
            _check_sizes(size, wanted)
    has_heads_inside = q.ndim == 4 and statically_known_true(q.stride(1) == q.shape[3])
    return _empty_in_order(q, shape, (0, 2, 1, 3) if has_heads_inside else [*range(q.ndim)])


def _recurrent_in_pytorch(
    cell: str, x: Tensor, states: list[Tensor], parameters: list[Tensor], *options: Any
) -> list[Tensor]:
    has_biases, layers, dropout, *rest = options
    state = states if cell == "lstm" else states[0]
    op = _RECURRENT[cell].input
    return list(op(x, state, parameters, has_biases, layers, dropout, dropout > 0, *rest))


@_define(
    "recurrent(str cell, Tensor x, Tensor[] states, Tensor[] parameters, bool has_biases,"
    " int layers, float dropout, bool is_bidirectional, bool is_batch_first) -> Tensor[]",
    _recurrent_in_pytorch,
)
def _recurrent(
    cell: str, x: Tensor, states: list[Tensor], parameters: list[Tensor], *options: Any
) -> list[Tensor]:
    *_, is_bidirectional, is_batch_first = options
    _check_alike(x, *states, *parameters)
    _check_sizes(x.shape[2], parameters[0].shape[1])
    _check_sizes(states[0].shape[2], parameters[1].shape[1])
    for state in states:
        _check_sizes(x.shape[not is_batch_first], state.shape[1])
    shape = [*x.shape[:2], states[0].shape[2] * (1 + is_bidirectional)]
    sequence = _empty_in_order(x, shape, (1, 0, 2) if is_batch_first else (0, 1, 2))
    return [sequence, *(state.new_empty(state.shape) for state in states)]


# Each of these takes the arguments of an ATen op, and gives None to leave them to PyTorch.


def _keep_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    is_plain = weight.ndim == 2 and (bias is None or bias.ndim == 1)
    return _linear(x, weight, bias) if is_plain else None


def _keep_einsum(equation: str, operands: list[Tensor], path: object = None) -> Tensor | None:
    sources, arrow, result = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or sources.count(",") != 1:
        return None
    spare = "".join(c for c in string.ascii_letters if c not in equation)
    named = list(zip(sources.split(","), operands, strict=True))
    hidden = [x.ndim - len(letters) + 3 if "..." in letters else 0 for letters, x in named]
    dots = spare[: max(hidden)]
    left, right = (
        letters.replace("...", dots[len(dots) - count :])
        for (letters, _), count in zip(named, hidden, strict=True)
    )
    if not arrow:
        result = "..." + "".join(sorted(c for c in sources if c.isalpha() and sources.count(c) < 2))
    result = result.replace("...", dots)
    a, b = operands
    summed = [a.shape[left.index(c)] for c in set(left) & set(right) - set(result)]
    has_repeats = any(len(set(letters)) < len(letters) for letters in (left, right, result))
    if has_repeats or all(statically_known_true(size == 1) for size in summed):
        return None
    if torch.is_autocast_enabled(a.device.type):  # On the CPU it casts only in the product within.
        dtype = torch.get_autocast_dtype(a.device.type)
        a, b = (x.to(dtype) if _is_autocast(x) else x for x in operands)
    return _einsum(a, left, b, right, result)


def _is_autocast(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


def _keep_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout > 0 or not q.ndim == k.ndim == v.ndim:
        return None
    if mask is not None and (is_causal or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return None
    if q.ndim > 2:
        heads, shared = q.shape[-3], k.shape[-3]
        if shared != v.shape[-3] or not (
            heads % shared == 0 if enable_gqa else shared in (heads, 1)
        ):
            return None
    return _attention(q, k, v, mask, is_causal, scale)


def _keep_recurrent(
    cell: str, x: Tensor, state: Any, parameters: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    has_biases, layers, dropout, is_training, *rest = options
    options = has_biases, layers, dropout if is_training else 0.0, *rest
    states = list(state) if cell == "lstm" else [state]
    if not torch.is_autocast_enabled(x.device.type):
        return tuple(_recurrent(cell, x, states, parameters, *options))
    dtypes = _types_under_autocast(cell, x, states, parameters, (has_biases, layers, 0.0, *rest))
    states, parameters = ([part.to(dtypes[0]) for part in parts] for parts in (states, parameters))
    results = _recurrent(cell, x.to(dtypes[0]), states, parameters, *options)
    return tuple(map(Tensor.to, results, dtypes))


def _types_under_autocast(
    cell: str, x: Tensor, states: list[Tensor], parameters: list[Tensor], options: Sequence[Any]
) -> list[torch.dtype]:
    """They depend on the library that PyTorch would call, so it is given one step to run."""

    def zeros(like: Tensor, *shape: int) -> Tensor:
        return torch.zeros([*map(int, shape)], dtype=like.dtype, device=like.device)

    with _disable_current_modes(), unset_fake_temporarily(), no_python_dispatcher():
        results = _recurrent_in_pytorch(
            cell,
            zeros(x, 1, 1, x.shape[2]),
            [zeros(state, state.shape[0], 1, state.shape[2]) for state in states],
            [zeros(parameter, *parameter.shape) for parameter in parameters],
            *options,
        )
    return [result.dtype for result in results]


def _checked_one_hot(x: Tensor, classes: int = -1) -> Tensor | None:
    """As PyTorch traces it, a class out of range would give zeros and no error."""
    if classes < 0 or x.dtype != torch.int64:
        return None
    known = torch.arange(classes, device=x.device)
    return (torch.embedding(known[:, None], x) == known).long()


_KEEPERS: dict[torch._ops.OpOverload, Callable[..., Any]] = {
    aten.matmul.default: _matmul,
    aten.linear.default: _keep_linear,
    aten.einsum.default: _keep_einsum,
    aten.one_hot.default: _checked_one_hot,
    aten._native_multi_head_attention.default: multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
    aten.scaled_dot_product_attention.default: _keep_attention,
    **{op.input: functools.partial(_keep_recurrent, cell) for cell, op in _RECURRENT.items()},
}


def _redirect(op: torch._ops.OpOverload) -> None:
    composite = DispatchKey.CompositeImplicitAutograd
    if not op.has_kernel_for_dispatch_key(composite):
        op.py_kernels[DispatchKey.PythonTLSSnapshot] = _KEEPERS[op]  # The first key of a trace.
        return
    own = op.py_kernels.get(composite) or functools.partial(op._op_dk, composite)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]
        is_strided = all(x.layout == torch.strided and not x.is_nested for x in tensors)
        result = _KEEPERS[op](*args, **kwargs) if is_strided else None
        return own(*args, **kwargs) if result is None else result

    op.py_kernels[composite] = kernel
    if DispatchKey.Autograd in op.py_kernels:
        op.py_kernels[DispatchKey.Autograd] = kernel


class _EinsumPlanner:
    """opt_einsum orders the products of a long einsum, and would fix each size that it read."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def contract_path(self, equation: str, *operands: Tensor, **options: Any) -> Any:
        shapes = [[size_hint(size, fallback=2) for size in x.shape] for x in operands]
        return self._library.contract_path(equation, *shapes, shapes=True, **options)


@contextlib.contextmanager
def whole_ops() -> Iterator[None]:
    """It affects only PyTorch's Python dispatcher, which is off outside of tracing."""
    saved = {op: dict(op.py_kernels) for op in _KEEPERS}
    try:
        for op in _KEEPERS:
            _redirect(op)
            op._dispatch_cache.clear()
        planner = _EinsumPlanner(opt_einsum.get_opt_einsum())
        with mock.patch.object(opt_einsum, "get_opt_einsum", lambda: planner):
            yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
