"""What PyTorch lends to a program: its tensors, its allocator, its threads and its profiler."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fuseline import _native
from fuseline.torch._lowering.term import ELEMENTS


class Host:
    """python/native/program.h reads these attributes."""

    array_type = Tensor
    weight_type = torch.nn.Parameter
    threads = staticmethod(torch.get_num_threads)
    is_profiling = staticmethod(torch._C._autograd._profiler_enabled)
    is_capturing = staticmethod(torch.cuda.graphs._cuda_isCurrentStreamCapturing)
    out_of_memory = torch.OutOfMemoryError

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and (why := _native.why_no_gpu(device.index)):
            raise NotImplementedError(why)
        self.dtypes = {name: dtype for dtype, name in ELEMENTS.items()}
        # `empty` takes (shape, strides, dtype). The first two go around the dispatcher, and the
        # second allocates on whichever GPU is current.
        # `allocate` takes (bytes, stream), and gives an address for `free`. Without the two, the
        # workspace is a tensor, which takes twice as long to make.
        self.allocate = self.free = None
        if device.type == "cpu":
            self.empty = torch._C._dynamo.guards._empty_strided_cpu
        elif torch.cuda.device_count() == 1:
            self.empty = torch._C._dynamo.guards._empty_strided_cuda
            self.allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
            self.free = torch._C._cuda_cudaCachingAllocator_raw_delete
        else:
            self.empty = functools.partial(_empty_on, device)

    @staticmethod
    def make_dense(x: Tensor, order: Sequence[int], extents: Sequence[int]) -> Tensor:
        """Only one element is copied along an axis that the program broadcasts."""
        return x.permute(order)[tuple(map(slice, extents))].contiguous()


def _empty_on(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
