"""A drop-in for a PyTorch module at inference."""

from collections.abc import Mapping
from typing import Any, get_args

import torch

from fuseline._session import Precision
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._module import AcceleratedModule

__all__ = ["UnsupportedModuleError", "accelerate"]


def accelerate(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | tuple[Any, ...] | Mapping[str, Any],
    *,
    precision: Precision = "fast",
) -> torch.nn.Module:
    """Returns a module with the same signature that runs `module` through Fuseline.

    `module` is traced in evaluation mode on the example, and the result is checked against it.
    Batch size, sequence length and all other sizes that the weights do not fix stay free. A call
    that the trace does not cover, as with other flags or element types, is traced in its turn.

    Args:
        module: It is left as it is. The result shares its parameters, children and attributes.
        example_inputs: The arguments of one call: a tensor, a tuple, or a dict by name. The module
            runs on their device.
        precision: As for `fuseline.Session`.

    Raises:
        UnsupportedModuleError: The module cannot be traced, needs an op that Fuseline lacks, or
            gives other results through it.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}")
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be 'fast' or 'strict', not {precision!r}")
    accelerated = AcceleratedModule(module, precision)
    if isinstance(example_inputs, Mapping):
        accelerated.forward.prepare(**example_inputs)
    elif type(example_inputs) in (tuple, list):
        accelerated.forward.prepare(*example_inputs)
    else:
        accelerated.forward.prepare(example_inputs)
    return accelerated
