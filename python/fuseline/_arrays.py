"""The array libraries that a session takes inputs from and gives outputs to.

Outputs are allocated by the caller's library, so they follow its rules on streams, caching and
graph capture.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np

from fuseline import _native

Array: TypeAlias = Any

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_REALS = ("float16", "bfloat16", "float32", "float64")
_WHOLE_NUMBERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


class Library(Protocol):
    @property
    def exchange(self) -> _native.Exchange | None:
        """A shorter way to make most calls, if the library offers one."""

    def is_on_gpu(self, array: Array) -> bool: ...

    def current_stream(self, like: Array) -> int: ...

    def borrow(self, array: Array) -> _native.Tensor:
        """A view of `array` if it is dense, and otherwise of a dense copy."""

    def claim(self, array: Array) -> bool:
        """Notes that `array` will be written. False unless `borrow` gives it as it is, writable."""

    def empty(self, like: Array, shape: list[int], dtype: str) -> Array:
        """A new array on the device of `like`."""

    def from_dlpack(self, array: Array) -> Array:
        """A view of another library's array, whose pending work the current stream waits for."""

    def dtype_of(self, array: Array) -> str:
        """The element type, as NumPy names it."""

    def cast(self, array: Array, dtype: str) -> Array: ...


class _NumPy:
    exchange = None

    def is_on_gpu(self, array: Array) -> bool:
        return False

    def current_stream(self, like: Array) -> int:
        return _native.THREAD_STREAM

    def borrow(self, array: Array) -> _native.Tensor:
        array = np.asarray(array)
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        if array.dtype == _BFLOAT16:
            return _native.borrow(array.view(np.uint16), as_bfloat16=True)
        return _native.borrow(array)

    def claim(self, array: Array) -> bool:
        return isinstance(array, np.ndarray) and array.flags.carray and array.dtype.isnative

    def empty(self, like: Array, shape: list[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def from_dlpack(self, array: Array) -> Array:
        return np.from_dlpack(array)

    def dtype_of(self, array: Array) -> str:
        return np.asarray(array).dtype.name

    def cast(self, array: Array, dtype: str) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(array).astype(dtype)


class _PyTorch:
    def __init__(self, torch: ModuleType) -> None:
        if torch.__version__ < (2, 11):
            raise ImportError(f"Fuseline needs PyTorch 2.11 or later, not {torch.__version__}")
        self._torch = torch
        self._dtypes = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
        # What torch.compile allocates with. It goes around the dispatcher.
        quick = torch._C._dynamo.guards
        self.exchange = _native.Exchange(
            torch.Tensor, quick._empty_strided_cpu, quick._empty_strided_cuda, self._dtypes
        )

    def is_on_gpu(self, array: Array) -> bool:
        return array.is_cuda

    def current_stream(self, like: Array) -> int:
        if not like.is_cuda:
            return _native.THREAD_STREAM
        return self._torch.cuda.current_stream(like.device).cuda_stream

    def borrow(self, array: Array) -> _native.Tensor:
        return _native.borrow(self._torch.utils.dlpack.to_dlpack(array.resolve_neg().contiguous()))

    def claim(self, array: Array) -> bool:
        if array.requires_grad or array.is_neg() or not array.is_contiguous():
            return False
        self._torch.autograd.graph.increment_version(array)
        return True

    def empty(self, like: Array, shape: list[int], dtype: str) -> Array:
        return like.new_empty(shape, dtype=self._dtypes[dtype])

    def from_dlpack(self, array: Array) -> Array:
        return self._torch.from_dlpack(array)

    def dtype_of(self, array: Array) -> str:
        return str(array.dtype).removeprefix("torch.")

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(self._dtypes[dtype])


class _CuPy:
    exchange = None
    _NO_WAIT = -1  # DLPack's stream for a consumer that works on the producer's own.

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy

    def is_on_gpu(self, array: Array) -> bool:
        return True

    def current_stream(self, like: Array) -> int:
        return self._cupy.cuda.get_current_stream(like.device.id).ptr

    def borrow(self, array: Array) -> _native.Tensor:
        if not array.flags.c_contiguous:
            array = array.copy(order="C")
        as_bfloat16 = array.dtype == _BFLOAT16
        if as_bfloat16:
            array = array.view(np.uint16)
        return _native.borrow(array.__dlpack__(stream=self._NO_WAIT), as_bfloat16)

    def claim(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def empty(self, like: Array, shape: list[int], dtype: str) -> Array:
        with like.device:
            return self._cupy.empty(shape, np.dtype(dtype))

    def from_dlpack(self, array: Array) -> Array:
        return self._cupy.from_dlpack(array)

    def dtype_of(self, array: Array) -> str:
        return array.dtype.name

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(np.dtype(dtype))


def _find_library(kind: type) -> Library:
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return _PyTorch(torch)
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return _CuPy(cupy)
    return _NumPy()


# By the type of an array. NumPy stands for all other types, and no library is imported for this.
library_of: Callable[[type], Library] = functools.cache(_find_library)


def leading_array(arrays: Iterable[Array]) -> tuple[Array, Library]:
    """The array that decides the outputs' library and device: the first on a GPU, or the first."""
    first = None
    for array in arrays:
        library = library_of(type(array))
        if library.is_on_gpu(array):
            return array, library
        first = first or (array, library)
    return first or (None, _NumPy())


def borrow_input(name: str, array: Array, leader: Library) -> _native.Tensor:
    """A view of `array` that is ready on the current stream of `leader`."""
    library = library_of(type(array))
    try:
        if type(library) is not type(leader) and library.is_on_gpu(array):
            return leader.borrow(leader.from_dlpack(array))
        return library.borrow(array)
    except (TypeError, BufferError) as error:
        kind = getattr(array, "dtype", type(array).__name__)
        raise TypeError(f"cannot take input '{name}' ({kind}): {error}") from None


def borrow_output(name: str, array: Array, leader: Library) -> _native.Tensor:
    """A view through which the current stream of `leader` may write to `array`."""
    library = library_of(type(array))
    if type(library) is not type(leader) and library.is_on_gpu(array):
        raise ValueError(f"the buffer of output '{name}' is of another library than the call")
    if not library.claim(array):
        raise ValueError(
            f"the buffer of output '{name}' must be a dense, writable array that needs no gradient"
        )
    try:
        return library.borrow(array)
    except (TypeError, BufferError) as error:
        raise TypeError(f"cannot write output '{name}' ({array.dtype}): {error}") from None


def as_declared(name: str, array: Array, dtype: str) -> Array:
    """A copy as `dtype` if that is real and `array` holds whole numbers, and otherwise `array`.

    Raises:
        ValueError: A value would change.
    """
    library = library_of(type(array))
    given = library.dtype_of(array)
    if given not in _WHOLE_NUMBERS or dtype not in _REALS:
        return array
    reals = library.cast(array, dtype)
    # Looking at the values waits for a GPU, so it is left out where the types settle it.
    if given != "bool" and np.iinfo(given).max > 2 ** (ml_dtypes.finfo(dtype).nmant + 1):
        is_kept = (library.cast(reals, given) == array) & (abs(reals) != np.inf)
        if not is_kept.all():
            raise ValueError(
                f"input '{name}' is {given}, and not all of its values fit the model's {dtype}"
            ) from None
    return reals
