import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from numpy.lib.npyio import NpzFile

from fuseline import _native
from fuseline._arrays import (
    Array,
    as_declared,
    borrow_input,
    borrow_output,
    leading_array,
    library_of,
)

Precision: TypeAlias = Literal["fast", "strict"]


class Session:
    """A model, fused and compiled for one device. Threads may share it.

    It pickles as its model and options, so `device="auto"` chooses again where it is unpickled.

    Args:
        model: The path of an ONNX file, or its contents.
        device: "cpu", "cuda", or one of several GPUs, as "cuda:1". "auto" takes the GPU if one is
            usable, and the CPU otherwise.
        precision: "fast" lets a GPU round matrix operands as TF32 does; "strict" is float32.
        fusion: False runs every op on its own.
        threads: CPU threads. 0 takes one for each core, within the affinity mask, the
            container's CPU quota and OMP_NUM_THREADS.
        memory_limit: The most workspace for one call, in bytes. 0 sets no limit.
        outputs: The outputs to compute. All of them by default.
        seed: For the model's random ops, from 0 to 2**64 - 1. Sessions with one seed draw the same
            numbers in their first call, in their second, and so on. By default no two do.

    Raises:
        FileNotFoundError: The model, or its external data, is missing.
        ValueError: The model is malformed, or an option is wrong.
        NotImplementedError: The model needs an op or a type that Fuseline lacks.
        RuntimeError: `device` names a GPU that is not usable.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | _native.Model,
        *,
        device: str = "auto",
        precision: Precision = "fast",
        fusion: bool = True,
        threads: int = 0,
        memory_limit: int = 0,
        outputs: Sequence[str] = (),
        seed: int | None = None,
    ) -> None:
        if isinstance(outputs, str):
            raise TypeError(f"outputs takes a list of names, such as [{outputs!r}]")
        if seed is not None and not 0 <= seed < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
        self._model = _read(model)
        self._options: dict[str, Any] = {
            "device": device,
            "precision": precision,
            "fusion": fusion,
            "threads": threads,
            "memory_limit": memory_limit,
            "outputs": list(outputs),
            "seed": seed,
        }
        self._engine = _native.Engine(self._model, **self._options)

    def run(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Runs the model on NumPy, PyTorch or CuPy arrays, and returns all outputs by name.

        New outputs have the library and device of the first array on a GPU, or else of the first
        array. With all arrays on the GPU, the call only enqueues work on that library's current
        stream. Inputs are copied only if they are not dense or not on the session's device, or
        if they are integers or booleans where the model takes reals. Of a .npz archive, only the
        arrays that the model takes are read.

        Args:
            inputs: By name.
            outputs: Dense arrays to write some or all of the outputs into. One may be an input.

        Raises:
            ValueError: An input is missing, a name is unknown, an array has the wrong element
                type or shape, or one of `outputs` cannot be written.
            TypeError: An input is no array of numbers.
            MemoryError: The workspace passes `memory_limit`, or cannot be had.
        """
        try:
            return self._run_as_given(inputs, outputs)
        except ValueError:
            # Types are looked at only now, so that other calls do not pay for it.
            converted = self._converted(inputs)
            if not converted:
                raise
        return self._run_as_given({**self._without_extras(inputs), **converted}, outputs)

    def _converted(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A copy of each input that converts exactly to the model's other type."""
        dtypes = self._model.input_dtypes()
        given = {name: inputs[name] for name in dtypes if name in inputs}
        taken = {name: as_declared(name, array, dtypes[name]) for name, array in given.items()}
        return {name: array for name, array in taken.items() if array is not given[name]}

    def _without_extras(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        if not isinstance(inputs, NpzFile):
            return inputs
        return {name: inputs[name] for name in self._model.input_dtypes() if name in inputs}

    def _run_as_given(
        self, inputs: Mapping[str, Array], buffers: Mapping[str, Array] | None
    ) -> dict[str, Array]:
        if buffers is None and type(inputs) is dict and inputs:
            exchange = library_of(type(next(iter(inputs.values())))).exchange
            if exchange and (outputs := exchange.run(self._engine, inputs)):
                return outputs
        return self._run_any(self._without_extras(inputs), {} if buffers is None else buffers)

    def _run_any(
        self, inputs: Mapping[str, Array], buffers: Mapping[str, Array]
    ) -> dict[str, Array]:
        if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
            raise TypeError(f"run takes a dict with the keys {self.input_names}")
        if not isinstance(buffers, Mapping):
            raise TypeError(f"outputs takes a dict with some of the keys {self.output_names}")
        if buffers and (unknown := buffers.keys() - self.output_names):
            raise ValueError(
                f"the session has no output {unknown.pop()!r}; it gives {self.output_names}"
            )
        like, library = leading_array(itertools.chain(inputs.values(), buffers.values()))
        stream = library.current_stream(like)
        sources = {name: borrow_input(name, array, library) for name, array in inputs.items()}
        outputs = {}

        def allocate(name: str, shape: list[int], dtype: str) -> _native.Tensor:
            if name in buffers:
                outputs[name] = buffers[name]
                return borrow_output(name, buffers[name], library)
            outputs[name] = library.empty(like, shape, dtype)
            return library.borrow(outputs[name])

        self._engine.run_into_new(sources, allocate, stream)
        return outputs

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        """Where the session runs."""
        return "cuda" if self._engine.is_on_gpu() else "cpu"

    @property
    def input_names(self) -> list[str]:
        """The inputs that `run` needs, in the model's order."""
        return self._model.input_names()

    @property
    def optional_input_names(self) -> list[str]:
        """The inputs that have an initializer, which `run` takes in its place if they are given."""
        return self._model.optional_input_names()

    @property
    def output_names(self) -> list[str]:
        """The outputs that `run` returns, in the model's order."""
        wanted = self._options["outputs"]
        return [name for name in self._model.output_names() if not wanted or name in wanted]

    def __getstate__(self) -> tuple[bytes, dict[str, Any]]:
        return self._model.to_bytes(), self._options

    def __setstate__(self, state: tuple[bytes, dict[str, Any]]) -> None:
        model, options = state
        Session.__init__(self, model, **options)

    def __repr__(self) -> str:
        return f"<fuseline.Session on {self.device}: {self.input_names} -> {self.output_names}>"


def _read(model: str | os.PathLike[str] | bytes | _native.Model) -> _native.Model:
    if isinstance(model, _native.Model):
        return model
    if isinstance(model, bytes):
        return _native.Model.from_bytes(model)
    return _native.Model.load(os.fspath(model))
