"""Traces a module on an example, and checks the result against it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fuseline._session import Precision
from fuseline.torch._agreement import require_agreement
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._export import export
from fuseline.torch._structure import flatten, tensors_in
from fuseline.torch._variant import Variant

Call = Callable[[Mapping[str, Tensor]], Any]


def trace(
    module: torch.nn.Module, call: Call, example: Mapping[str, Tensor], precision: Precision
) -> Variant:
    """`call` runs `module` on tensors like `example`. Sizes are left open if that works."""
    device = _device_of(example)
    with for_inference(module), _plainly_on(device):
        inputs = {name: tensor.detach().clone() for name, tensor in example.items()}
        result = _call_without_effects(call, inputs)
        names = [f"result {i}" for i, _ in enumerate(tensors_in(result))]
        if not names:
            raise UnsupportedModuleError("it returns no tensor")

        def attempt(open_sizes: bool) -> Variant:
            exported = export(
                module, lambda x: _tensors_as_in(result, call(x)), inputs, names, open_sizes
            )
            try:
                variant = Variant(exported, inputs, result, device, precision)
                require_agreement(variant.run(list(inputs.values())), result)
            except (NotImplementedError, ValueError) as error:
                raise UnsupportedModuleError(str(error)) from None
            return variant

        with contextlib.suppress(UnsupportedModuleError):
            variant = attempt(open_sizes=True)
            _check_at_other_sizes(variant, call, inputs)
            return variant
        return attempt(open_sizes=False)


@contextlib.contextmanager
def for_inference(module: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode and no gradients, for a while."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


@contextlib.contextmanager
def _plainly_on(device: torch.device) -> Iterator[None]:
    """Makes `device` current, and suspends the caller's modes that would change a trace."""
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _device_of(example: Mapping[str, Tensor]) -> torch.device:
    for name, tensor in example.items():
        if tensor.device.type not in ("cpu", "cuda"):
            raise UnsupportedModuleError(f"'{name}' is on {tensor.device}, not the CPU or CUDA")
    return next((x.device for x in example.values() if x.is_cuda), torch.device("cpu"))


def _call_without_effects(call: Call, inputs: Mapping[str, Tensor]) -> Any:
    versions = {name: tensor._version for name, tensor in inputs.items()}
    result = call(inputs)
    for name, tensor in inputs.items():
        if tensor._version != versions[name]:
            raise UnsupportedModuleError(f"it writes into its input '{name}'")
    return result


def _tensors_as_in(expected: Any, result: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    if flatten((result,), tensors) != flatten((expected,), []):
        raise UnsupportedModuleError("it returns a size, or something else when it is traced")
    return tensors


def _check_at_other_sizes(variant: Variant, call: Call, inputs: Mapping[str, Tensor]) -> None:
    """The exporter may have taken one of the example's sizes for a constant.

    Axes of equal size change together. Sizes that the variant or the module refuses prove nothing.
    """
    for size in {size for tensor in inputs.values() for size in tensor.shape} - {0}:
        other = {name: _resized(tensor, size) for name, tensor in inputs.items()}
        try:
            # First, and from the host: an index out of range is an error there, but fatal on a GPU.
            actual = variant.run([tensor.cpu() for tensor in other.values()])
            expected = call(other)
        except (AssertionError, IndexError, RuntimeError, ValueError):
            continue
        require_agreement(actual, expected)


def _resized(tensor: Tensor, size: int) -> Tensor:
    """Halves each axis of this size, or doubles it if it is short."""
    picks = torch.arange(size // 2 if size >= 4 else 2 * size, device=tensor.device) % size
    for axis in range(tensor.ndim):
        if tensor.shape[axis] == size:
            tensor = tensor.index_select(axis, picks)
    return tensor
