"""cuDNN's persistent RNN, called directly, since PyTorch picks it for only a few shapes."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

# Values of the enumerations in cudnn.h.
FLOAT, HALF = 0, 2
PERSIST_STATIC = 1
CELLS = {"LSTM": 2, "GRU": 3}
DOUBLE_BIAS = 2
LINEAR_INPUT = 0
TENSOR_OP_MATH = 1
SEQ_MAJOR_PACKED = 1
INFERENCE = 0


class RefusedError(RuntimeError):
    """cuDNN returned an error, as it does for a layer that its persistent kernel cannot hold."""


def call(function: str, *arguments: Any) -> None:
    library = ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")
    pointers = [
        ctypes.c_void_p(each.data_ptr()) if isinstance(each, torch.Tensor) else each
        for each in arguments
    ]
    if status := getattr(library, f"cudnn{function}")(*pointers):
        raise RefusedError(f"cudnn{function} returned {status}")


def create(kind: str = "") -> ctypes.c_void_p:
    created = ctypes.c_void_p()
    call(f"Create{kind}", ctypes.byref(created))
    return created


def integers(*values: int) -> ctypes.Array[ctypes.c_int]:
    return (ctypes.c_int * len(values))(*values)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16) / 32


def describe_rnn(handle: ctypes.c_void_p, rnn: torch.nn.RNNBase) -> ctypes.c_void_p:
    dropout, description = create("DropoutDescriptor"), create("RNNDescriptor")
    zero = ctypes.c_size_t()
    call("SetDropoutDescriptor", dropout, handle, ctypes.c_float(), None, zero, zero)
    form = (PERSIST_STATIC, CELLS[rnn.mode], DOUBLE_BIAS, rnn.bidirectional, LINEAR_INPUT)
    sizes = (rnn.input_size, rnn.hidden_size, rnn.hidden_size, rnn.num_layers)
    call("SetRNNDescriptor_v8", description, *form, HALF, FLOAT, TENSOR_OP_MATH, *sizes, dropout, 0)
    return description


def described_sequence(steps: int, batch: int, width: int) -> tuple[ctypes.c_void_p, torch.Tensor]:
    description, shape = create("RNNDataDescriptor"), (steps, batch, width)
    lengths = integers(*[steps] * batch)
    call("SetRNNDataDescriptor", description, HALF, SEQ_MAJOR_PACKED, *shape, lengths, None)
    return description, noise(*shape)


def described_state(layers: int, batch: int, hidden: int) -> tuple[ctypes.c_void_p, torch.Tensor]:
    description, state = create("TensorDescriptor"), noise(layers, batch, hidden)
    layout = integers(*state.shape), integers(*state.stride())
    call("SetTensorNdDescriptor", description, HALF, 3, *layout)
    return description, state


def persistent_forward(rnn: torch.nn.RNNBase, steps: int, batch: int) -> Callable[[], None]:
    """A float16 call of the shape of `rnn`, on random data, in PyTorch's current stream.

    The batch is padded to a multiple of 8, without which the call is several times slower.
    """
    batch += -batch % 8
    directions = 2 if rnn.bidirectional else 1
    handle = create()
    description = describe_rnn(handle, rnn)
    x = described_sequence(steps, batch, rnn.input_size)
    y = described_sequence(steps, batch, directions * rnn.hidden_size)
    state = described_state(directions * rnn.num_layers, batch, rnn.hidden_size)
    lengths = torch.full((batch,), steps, dtype=torch.int32, device="cuda")

    weight_bytes, work_bytes, unused = (ctypes.c_size_t() for _ in range(3))
    call("GetRNNWeightSpaceSize", handle, description, ctypes.byref(weight_bytes))
    spaces = ctypes.byref(work_bytes), ctypes.byref(unused)
    call("GetRNNTempSpaceSizes", handle, description, INFERENCE, x[0], *spaces)
    weights = weight_bytes, noise(weight_bytes.value // 2 + 1)
    work = work_bytes, noise(work_bytes.value // 2 + 1)

    def forward() -> None:
        call("SetStream", handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        data = (lengths, *x, *y, *state, None, *state, None)
        memory = (*weights, *work, ctypes.c_size_t(), None)
        call("RNNForward", handle, description, INFERENCE, *data, *memory)

    return forward
