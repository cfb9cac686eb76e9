"""The module that `accelerate` returns, and its choice of a variant for each call."""

import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from fuseline._session import Precision
from fuseline.torch._errors import UnsupportedModuleError
from fuseline.torch._structure import flatten, rebuilder, tensors_in
from fuseline.torch._trace import for_inference, trace
from fuseline.torch._variant import Variant

MOST_VARIANTS = 8  # Each holds a copy of the weights.


class _Keywords(NamedTuple):
    """Ends a tuple of arguments, if some of them cannot be given by position."""

    pairs: tuple[tuple[str, Any], ...]


def _split_keywords(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if arguments and isinstance(arguments[-1], _Keywords):
        return arguments[:-1], dict(arguments[-1].pairs)
    return arguments, {}


class Forward:
    """Has the signature of the module's `forward`, and runs the variant that suits each call."""

    def __init__(self, module: torch.nn.Module, precision: Precision) -> None:
        self.module = module
        self.precision = precision
        self.__signature__ = inspect.signature(module.forward)
        self._positional_names = [
            name
            for name, parameter in self.__signature__.parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        self.variants: dict[Hashable, list[Variant]] = {}
        self._lock = threading.Lock()  # Held while the original's mode is changed.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # torch.compile must end its graph here, and not look inside.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        arguments = self._normalize(args, kwargs) if kwargs else args
        tensors: list[Tensor] = []
        refusal = None
        for variant in self.variants.get(flatten(arguments, tensors), ()):
            try:
                return variant.run(tensors)
            except ValueError as error:
                refusal = str(error)  # If the arguments are at fault, the original will say so.

        if sum(map(len, self.variants.values())) >= MOST_VARIANTS:
            self._warn(f"has been traced {MOST_VARIANTS} times, so other calls run the original")
            with self._lock, for_inference(self.module):
                return self.module(*args, **kwargs)
        variant = self._add_variant(arguments)
        if refusal:
            self._warn(f"was traced again for new sizes: {refusal}")
        return variant.run(tensors)

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Traces and checks the module for calls like this one."""
        self._add_variant(self._normalize(args, kwargs))

    def _normalize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Gives `f(x, mask)` and `f(x, mask=mask)` one form."""
        named = dict(kwargs)
        for name in self._positional_names[len(args) :]:
            if name not in named:
                break
            args += (named.pop(name),)
        return (*args, _Keywords(tuple(sorted(named.items())))) if named else args

    def _add_variant(self, arguments: tuple[Any, ...]) -> Variant:
        tensors: list[Tensor] = []
        kind = flatten(arguments, tensors)
        example = dict(zip(self._tensor_names(arguments), tensors, strict=True))
        rebuild = rebuilder(arguments, iter(example))

        def call(inputs: Mapping[str, Tensor]) -> Any:
            args, kwargs = _split_keywords(rebuild(inputs))
            return self.module(*args, **kwargs)

        with self._lock:
            try:
                variant = trace(self.module, call, example, self.precision)
            except UnsupportedModuleError as error:
                error.args = (f"cannot accelerate {self.module._get_name()}: {error}",)
                raise
            self.variants[kind] = [variant, *self.variants.get(kind, ())]
        return variant

    def _tensor_names(self, arguments: tuple[Any, ...]) -> Iterator[str]:
        """Names from the signature, for the session's errors."""
        args, kwargs = _split_keywords(arguments)
        names = self._positional_names + [f"args[{i}]" for i in range(len(args))]
        for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
            if isinstance(value, Tensor):
                yield name
            else:
                yield from (f"{name}[{i}]" for i, _ in enumerate(tensors_in(value)))

    def _warn(self, message: str) -> None:
        warnings.warn(
            f"fuseline: {self.module._get_name()} {message}", RuntimeWarning, stacklevel=2
        )

    def __reduce__(self) -> tuple[type[Self], tuple[torch.nn.Module, Precision]]:
        return type(self), (self.module, self.precision)  # A copy traces on its first call.


class AcceleratedModule(torch.nn.Module):
    """Shares the original's tables of weights and children, so its `state_dict` is the same."""

    def __init__(self, module: torch.nn.Module, precision: Precision) -> None:
        super().__init__()
        self.forward = Forward(module, precision)
        self.training = False
        for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            self.__dict__[table] = module.__dict__[table]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The base class takes as long to find that there are no hooks as the rest of the call.
        own = self.__dict__
        if (
            own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or _global_forward_hooks
            or _global_forward_pre_hooks
        ):
            return super().__call__(*args, **kwargs)
        return own["forward"](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "forward" not in self.__dict__:
            return super().__getattr__(name)
        return getattr(self.forward.module, name)

    def _get_name(self) -> str:
        return f"Accelerated{self.forward.module._get_name()}"

    def extra_repr(self) -> str:
        return self.forward.module.extra_repr()

    # Variants hold copies of the weights, so these two drop them when the weights change.

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forward.module._load_from_state_dict(*args, **kwargs)
        self.forward.variants.clear()

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self._weight_types()
        self.forward.module._apply(function, recurse)
        if self._weight_types() != before:
            self.forward.variants.clear()
        return self

    def _weight_types(self) -> list[tuple[torch.dtype, torch.device]]:
        return [(weight.dtype, weight.device) for weight in (*self.parameters(), *self.buffers())]
