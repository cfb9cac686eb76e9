"""Runs PyTorch modules through Fuseline."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fuseline._session import Precision
from fuseline.torch._backend import require_precision
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._explain import Explanation, explain
from fuseline.torch._module import AcceleratedModule
from fuseline.torch._notices import warn
from fuseline.torch._rehearsal import rehearse

__all__ = ["Explanation", "UnsupportedModuleError", "accelerate", "explain"]


def accelerate(
    module: nn.Module,
    example_inputs: torch.Tensor | tuple[Any, ...] | Mapping[str, Any] | None = None,
    *,
    precision: Precision = "fast",
    fullgraph: bool = False,
) -> nn.Module:
    """Returns a module that behaves as `module` does, and runs it through Fuseline.

    A call is traced when no earlier trace covers it. Sizes stay open, and weights are read where
    they lie. What Fuseline lacks stays in PyTorch, with a warning, and so does a call that needs
    gradients.

    Args:
        module: It is left as it is. The result shares its weights, children, mode and attributes.
        example_inputs: The arguments of one call: a tensor, a tuple, or a dict by name. If given,
            such a call is traced and compiled now, without gradients.
        precision: As for `fuseline.Session`.
        fullgraph: Traces the module as one graph, and leaves nothing to PyTorch.

    Raises:
        UnsupportedModuleError: With `fullgraph`, here or in a call, if something would stay in
            PyTorch.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}")
    require_precision(precision)
    if isinstance(module, AcceleratedModule):
        module = module.forward.module
    if any(map(_behaves_for_training, module.modules())):
        warn(f"{module._get_name()} is in training mode; for inference, call eval() on it")
    accelerated = AcceleratedModule(module, precision, fullgraph)
    if example_inputs is not None:
        rehearse(accelerated, example_inputs)
    return accelerated


def _behaves_for_training(module: nn.Module) -> bool:
    is_dropout = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
    return module.training and (is_dropout or isinstance(module, nn.modules.batchnorm._BatchNorm))
