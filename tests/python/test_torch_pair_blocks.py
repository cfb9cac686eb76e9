"""The blocks of a structure model's trunk, at sizes that fill the kernels' tiles or the card."""

import copy
import gc

import pytest
import torch

from fuseline.torch import accelerate
from torch_modules import assert_same, esmfold_block, randomized

pytestmark = pytest.mark.usefixtures("inference")


def outer_product_mean(sequences, n):
    from boltz.model.layers.outer_product_mean import OuterProductMean

    mask = (torch.rand(2, sequences, n) < 0.8).float()
    return OuterProductMean(64, 32, 128), [torch.randn(2, sequences, n, 64), mask]


def pair_weighted_averaging(sequences, n):
    from boltz.model.layers.pair_averaging import PairWeightedAveraging

    mask = (torch.rand(1, n, n) < 0.8).float()
    inputs = [torch.randn(1, sequences, n, 64), torch.randn(1, n, n, 128), mask, False]
    return PairWeightedAveraging(64, 128, 32, 8), inputs


@pytest.mark.gpu
@pytest.mark.parametrize("make", [outer_product_mean, pair_weighted_averaging])
def test_a_block_of_the_alignment_is_as_accurate_as_in_pytorch_and_repeats(make):
    module, inputs = make(333, 301)
    module = randomized(module).cuda()
    inputs = [x.cuda() if torch.is_tensor(x) else x for x in inputs]
    exact = copy.deepcopy(module)(*inputs)
    fast = accelerate(module)
    with torch.autocast("cuda", torch.bfloat16):
        result = fast(*inputs)
        assert (result - exact).norm() <= 1.5 * (module(*inputs) - exact).norm()
        assert_same(result.float(), exact, 2e-2)
        assert torch.equal(result, fast(*inputs))


def test_a_call_that_has_no_room_for_its_workspace_runs_in_slices(device, monkeypatch):
    empty = torch._C._dynamo.guards._empty_strided_cpu
    workspaces, room = [], float("inf")

    def within_room(size):
        workspaces.append(size)
        if size > room:
            raise torch.OutOfMemoryError("no room")
        return size

    def empty_within_room(shape, strides, dtype):
        return empty((within_room(*shape),) if dtype == torch.uint8 else shape, strides, dtype)

    if device == "cuda":
        name = "_cuda_cudaCachingAllocator_raw_alloc"
        allocate = getattr(torch._C, name)
        monkeypatch.setattr(torch._C, name, lambda size, on: allocate(within_room(size), on))
    else:
        monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", empty_within_room)
    module = randomized(esmfold_block().tri_att_end).to(device)
    x = torch.randn(1, 90, 90, module.c_in, device=device)
    fast = accelerate(module, precision="strict")
    whole = fast(x)

    room = workspaces.pop() * 2 // 3
    assert_same(fast(x), whole)
    workspaces.clear()
    assert_same(fast(x), whole)
    assert len(workspaces) == 1  # It does not ask for the whole again.

    room = 100
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        fast(x)


@pytest.mark.gpu
def test_the_workspace_goes_back_to_pytorch_after_each_call():
    module = randomized(esmfold_block().tri_att_end).cuda()
    x = torch.randn(1, 90, 90, module.c_in, device="cuda")
    fast = accelerate(module)
    fast(x)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        fast(x)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() > before + 2 * x.nbytes
