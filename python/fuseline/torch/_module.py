"""The module that `accelerate` returns. Stored files name these two classes."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fuseline._session import Precision
from fuseline.torch._runner import Runner
from fuseline.torch._tracer import ENDS_A_GRAPH, Settings

_SHARED_TABLES = (
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_load_state_dict_post_hooks",
)


class Forward:
    """Has the signature of the module's `forward`."""

    def __init__(self, module: nn.Module, precision: Precision, fullgraph: bool = False) -> None:
        self.module = module
        self.runner = Runner(module, Settings(precision, fullgraph))
        with contextlib.suppress(ValueError):  # PyTorch's builtins have no signature.
            self.__signature__ = inspect.signature(module.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # Dynamo must end its graph here, and not look inside.
            return _call_untraced(self, args, kwargs)
        return self.runner.call(args, kwargs)

    def __reduce__(self) -> tuple[type[Self], tuple[nn.Module, Precision, bool]]:
        settings = self.runner.settings
        return type(self), (self.module, settings.precision, settings.fullgraph)


@torch.compiler.disable(reason=ENDS_A_GRAPH)
def _call_untraced(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward.runner.call(args, kwargs)


class AcceleratedModule(nn.Module):
    """Has hooks of its own. Its weights, children, mode and attributes are the original's."""

    runs_by_itself = True  # So it is no region of a parent.

    def __init__(self, module: nn.Module, precision: Precision, fullgraph: bool) -> None:
        super().__init__()
        del self.__dict__["training"]
        self.__dict__.update({table: vars(module)[table] for table in _SHARED_TABLES})
        self.__dict__["forward"] = Forward(module, precision, fullgraph)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The base class is slow to find that there are no hooks, and would run global ones twice.
        own = self.__dict__
        if (
            own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
        ):
            return super().__call__(*args, **kwargs)
        forward = own["forward"]
        if type(forward) is not Forward or is_dynamo_compiling():
            return forward(*args, **kwargs)
        return forward.runner.call(args, kwargs)  # Calling an object is slow.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "forward" not in self.__dict__:
            return super().__getattr__(name)
        value = getattr(self.forward.module, name)
        if inspect.ismethod(value) and value.__self__ is self.forward.module:
            return functools.wraps(value)(functools.partial(self.forward.runner.call_method, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or name == "_compiled_call_impl" or "forward" not in self.__dict__:
            super().__setattr__(name, value)
        else:
            setattr(self.forward.module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.forward.module, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Files of release 0.1.0 have a mode of their own, and always ran in evaluation mode.
        if state.pop("training", None) is not None:
            state["forward"].module.eval()
        self.__dict__.update(state)

    def __getitem__(self, key: Any) -> Any:
        return self.forward.module[key]

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.forward.module.apply(fn)
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward.module.load_state_dict(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self.forward.module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward.module.state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return self.forward.module.extra_repr()

    def _get_name(self) -> str:
        return f"Accelerated{self.forward.module._get_name()}"

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forward.module._load_from_state_dict(*args, **kwargs)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.forward.module._apply(function, recurse)
        return self
