"""The extension module that python/native defines. It is private, and may change."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

VERSION: str
THREAD_STREAM: int

class Tensor:
    """A view of an array, which it keeps alive."""

def borrow(array: object, as_bfloat16: bool = False) -> Tensor:
    """Wraps a dense array or a DLPack capsule."""

def why_no_gpu(index: int, /) -> str:
    """Empty if that GPU is usable."""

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
        seed: int | None,
    ) -> None: ...
    def is_on_gpu(self) -> bool: ...
    def run_into_new(
        self,
        inputs: Mapping[str, Tensor],
        allocate: Callable[[str, list[int], str], Tensor],
        stream: int,
        /,
    ) -> None:
        """Runs into the buffer that `allocate` gives for each name, shape and element type."""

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

_Size: TypeAlias = Dim | int

class Dim:
    """A symbolic size. `==` is a proof, and `!=` only the lack of one."""

    def __init__(self, value: int, /) -> None: ...
    @staticmethod
    def symbol(name: str, /) -> Dim:
        """Its value is never negative."""

    @property
    def constant(self) -> int | None: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __add__(self, other: _Size, /) -> Dim: ...
    def __sub__(self, other: _Size, /) -> Dim: ...
    def __mul__(self, other: _Size, /) -> Dim: ...
    def __floordiv__(self, other: _Size, /) -> Dim: ...
    def min(self, other: _Size, /) -> Dim: ...
    def max(self, other: _Size, /) -> Dim: ...

class Value:
    """It must not be used after its graph has gone."""

    @property
    def element(self) -> str: ...
    @property
    def shape(self) -> list[Dim]: ...

class Window:
    def __init__(
        self, size: int, stride: int, dilation: int, pad_before: int, pad_after: int, /
    ) -> None: ...

class Graph:
    """Each method adds the op of its name, whose contract is in ops/."""

    node_name: str

    def joins_away(self, node_name: str, /) -> bool:
        """Runs `join_chunks` on the complete graph. Whether that leaves no node of this name."""

    def add_input(
        self, name: str, element: str, shape: Sequence[_Size], is_weight: bool, /
    ) -> Value: ...
    def add_output(self, value: Value, /) -> None: ...
    def constant(self, data: Tensor, /) -> Value: ...
    def real(self, element: str, number: float, /) -> Value: ...
    def size(self, size: _Size, /) -> Value: ...
    def iota(self, size: _Size, /) -> Value: ...
    def pointwise(self, kind: str, operands: Sequence[Value], /) -> Value: ...
    def cast(self, x: Value, element: str, /) -> Value: ...
    def expm1(self, x: Value, /) -> Value: ...
    def log1p(self, x: Value, /) -> Value: ...
    def reshape(self, x: Value, shape: Sequence[_Size], /) -> Value: ...
    def broadcast(self, x: Value, shape: Sequence[_Size], /) -> Value: ...
    def transpose(self, x: Value, permutation: Sequence[int], /) -> Value: ...
    def slice(self, x: Value, axis: int, start: _Size, size: _Size, step: int, /) -> Value: ...
    def concat(self, parts: Sequence[Value], axis: int, /) -> Value: ...
    def gather(self, data: Value, indices: Value, axis: int, /) -> Value: ...
    def scatter(
        self, data: Value, indices: Value, updates: Value, axis: int, kind: str, /
    ) -> Value: ...
    def reduce(self, kind: str, x: Value, axes: Sequence[int], /) -> Value: ...
    def normalize(self, x: Value, epsilon: float, centered: bool, /) -> Value: ...
    def softmax(self, x: Value, logarithm: bool, /) -> Value: ...
    def top_k(self, x: Value, count: _Size, largest: bool, /) -> list[Value]: ...
    def cumulative_sum(self, x: Value, /) -> Value: ...
    def project(self, x: Value, weight: Value, /) -> Value: ...
    def contract(
        self, lhs: Value, rhs: Value, letters: tuple[str, str, str], element: str, /
    ) -> Value: ...
    def convolve(
        self, x: Value, weights: Value, windows: Sequence[Window], groups: int, transposed: bool, /
    ) -> Value: ...
    def pool(self, kind: str, x: Value, windows: Sequence[Window], /) -> Value: ...
    def recurrent(
        self, cell: str, is_bidirectional: bool, operands: Sequence[Value], /
    ) -> list[Value]: ...

class Program:
    """A graph, fused for a host framework. python/native/program.h has its contract."""

    def __init__(
        self,
        graph: Graph,
        device: str,
        precision: str,
        host: object,
        input_orders: Sequence[Sequence[int]],
        symbols: Sequence[str],
        output_orders: Sequence[Sequence[int]],
        open_scope: Callable[[int | None], AbstractContextManager[object]],
        /,
    ) -> None: ...
    def run(self, *arguments: Any) -> tuple[Any, ...]: ...
    def run_if_alike(
        self, paths: tuple[tuple[Any, ...], ...], variables: dict[str, Any], /
    ) -> tuple[Program, tuple[Any, ...], tuple[int, ...], tuple[Any, ...]] | None: ...
    def nodes(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """For each node: its kind of fusion or "", and the op and name of each of its members."""

    def remarks(self) -> list[tuple[str, str]]:
        """The node's name and the text of each near miss."""
