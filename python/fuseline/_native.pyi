"""The extension module that python/native defines. It is private, and may change."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

VERSION: str
THREAD_STREAM: int

class Tensor:
    """A view of an array, which it keeps alive."""

def borrow(array: object, as_bfloat16: bool = False) -> Tensor:
    """Wraps a dense array or a DLPack capsule."""

class Model:
    @staticmethod
    def load(path: str | os.PathLike[str], /) -> Model: ...
    @staticmethod
    def from_bytes(data: bytes, /) -> Model: ...
    def to_bytes(self) -> bytes: ...
    def input_names(self) -> list[str]: ...
    def optional_input_names(self) -> list[str]: ...
    def input_dtypes(self) -> dict[str, str]:
        """The element type of each input, optional or not."""

    def output_names(self) -> list[str]: ...
    def fix_needed_sizes(self, example: Mapping[str, Sequence[int]], /) -> Model:
        """Fixes, as in the example, the axes that keep one graph from serving all sizes."""

class Engine:
    def __init__(
        self,
        model: Model,
        device: str,
        precision: str,
        fusion: bool,
        threads: int,
        memory_limit: int,
        outputs: Sequence[str],
    ) -> None: ...
    def is_on_gpu(self) -> bool: ...
    def output_types(
        self, inputs: Mapping[str, Tensor], stream: int, /
    ) -> list[tuple[str, list[int], str]]:
        """The name, shape and element type of each output that these inputs give."""

    def run(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], stream: int, /
    ) -> None: ...

class Exchange:
    """The short way for a library that offers DLPack's C exchange API."""

    def __init__(
        self,
        array_type: type,
        empty_on_host: Callable[[tuple[int, ...], tuple[int, ...], Any], Any],
        empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], Any], Any],
        dtypes: dict[str, Any],
        /,
    ) -> None: ...
    def run(self, engine: Engine, inputs: dict[str, Any], /) -> dict[str, Any] | None:
        """None unless all inputs are dense arrays of that type, on one device."""

def fuseline_main(argv: Sequence[bytes], /) -> int: ...
def graph_dump_main(argv: Sequence[bytes], /) -> int: ...
