"""Ways around what PyTorch's tracing exporter gets wrong or lacks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.onnx.symbolic_helper import parse_args
from torch.overrides import TorchFunctionMode


class Respelling(TorchFunctionMode):
    """Replaces calls with equal ones that export."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "rms_norm":
            function = _rms_norm
        elif name in ("__eq__", "__ne__", "eq", "ne") and isinstance(args[-1], bool):
            args = (args[0], torch.tensor(args[-1], dtype=args[0].dtype))
        return function(*args, **kwargs or {})


def _rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    wide = x.float() if x.element_size() == 2 else x
    mean_square = (wide * wide).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    y = wide / torch.sqrt(mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return (y if weight is None else y * weight).to(x.dtype)


@parse_args("v", "is")
def _permute(graph: Any, x: Any, axes: list[int]) -> Any:
    """The exporter passes negative axes on, and its own shape inference crashes on them."""
    return graph.op("Transpose", x, perm_i=[axis % len(axes) for axis in axes])


@parse_args("v", "i", "v")
def _unflatten(graph: Any, x: Any, axis: int, sizes: Any) -> Any:
    """The exporter loses the rank here, and then takes the example's sizes for constants.

    That fixes the length of every nn.MultiheadAttention.
    """
    parts = [graph.op("Shape", x, end_i=axis), sizes]
    if axis != -1:
        parts.append(graph.op("Shape", x, start_i=axis + 1))
    return graph.op("Reshape", x, graph.op("Concat", *parts, axis_i=0))


@contextlib.contextmanager
def mended_exporter(opset: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, translation in {"aten::permute": _permute, "aten::unflatten": _unflatten}.items():
            torch.onnx.register_custom_op_symbolic(name, translation, opset)
            stack.callback(torch.onnx.unregister_custom_op_symbolic, name, opset)
        # On any failure it would print the whole graph.
        stack.enter_context(mock.patch.object(torch._C, "_jit_onnx_log", create=True))
        yield
