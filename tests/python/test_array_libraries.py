"""PyTorch's and CuPy's arrays, their streams and their graphs."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import fuseline
from onnx_models import affine, affine_inputs, affine_result, parse, transpose

gpu = pytest.mark.gpu
LONG_WAIT_CYCLES = 200_000_000


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def gpu_session():
    """It has run once, so that no compilation hides a missing wait."""
    session = fuseline.Session(affine(), device="cuda")
    session.run(as_tensors(affine_inputs(64), "cuda"))
    return session


def as_tensors(arrays, device):
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=gpu)])
def test_tensors_give_tensors_on_their_device(device, home):
    session = fuseline.Session(affine(), device=device)
    for n in (7, 0):
        inputs = affine_inputs(n)
        y = session.run(as_tensors(inputs, home))["y"]
        assert y.device.type == home
        assert_array_equal(y.cpu().numpy(), affine_result(inputs), strict=True)


@pytest.mark.parametrize(
    ("element", "dtype"),
    [("float", torch.float32), ("bfloat16", torch.bfloat16), ("bool", torch.bool)],
)
def test_tensors_may_be_any_view(device, element, dtype):
    session = fuseline.Session(transpose(element), device=device)
    x = (torch.arange(48, device=device).reshape(6, 8) % 5).to(dtype)
    for view in (x, x.T, x[1:, ::3], x[:1].expand(4, 8), x.flatten()[1:13].view(3, 4)):
        torch.testing.assert_close(session.run({"x": view})["y"], view.T, rtol=0, atol=0)


def test_dense_tensors_take_the_short_way(device, monkeypatch):
    monkeypatch.delattr(fuseline.Session, "_run_any")
    inputs = affine_inputs(3)
    y = fuseline.Session(affine(), device=device).run(as_tensors(inputs, device))["y"]
    assert y.is_contiguous()
    assert_array_equal(y.cpu().numpy(), affine_result(inputs), strict=True)


def test_a_lazily_negated_tensor_keeps_its_sign(device):
    session = fuseline.Session(affine(), device=device)
    inputs = as_tensors(affine_inputs(3), device)
    negated = {name: (-x)._neg_view() for name, x in inputs.items()}
    torch.testing.assert_close(session.run(negated), session.run(inputs))


def test_a_parameter_is_an_input(device):
    x = torch.nn.Parameter(torch.rand(2, 3, device=device))
    y = fuseline.Session(transpose("float"), device=device).run({"x": x})["y"]
    assert type(y) is torch.Tensor
    assert torch.equal(y, x.T)


def test_a_tensor_without_data_is_refused():
    with pytest.raises(TypeError, match="input 'x'"):
        fuseline.Session(transpose("float")).run({"x": torch.empty(2, 2, device="meta")})


@gpu
def test_a_call_allocates_nothing_but_its_outputs(gpu_session):
    inputs = as_tensors(affine_inputs(64), "cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    outputs = gpu_session.run(inputs)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == len(outputs)


@gpu
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_a_call_is_enqueued_on_the_current_torch_stream(gpu_session, layout):
    arrays = {name: layout(array) for name, array in affine_inputs(64, seed=1).items()}
    ready = as_tensors(arrays, "cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        inputs = {name: torch.zeros_like(tensor) for name, tensor in ready.items()}
        gpu_session.run(inputs)["y"].clone()
        torch.cuda.synchronize()
        torch.cuda._sleep(LONG_WAIT_CYCLES)
        for name, tensor in inputs.items():
            tensor.copy_(ready[name])
        y = gpu_session.run(inputs)["y"]
        assert not stream.query()
        assert_array_equal(y.cpu().numpy(), affine_result(arrays))


@gpu
def test_an_input_that_decides_a_shape_is_read_after_the_stream():
    model = parse("g (float[6] x, int64[2] shape) => (float[m, n] y) { y = Reshape(x, shape) }")
    session = fuseline.Session(model, device="cuda")
    x = torch.rand(6, device="cuda")
    shape, later = torch.tensor([[2, 3], [6, 1]], device="cuda")
    assert session.run({"x": x, "shape": shape})["y"].shape == (2, 3)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_WAIT_CYCLES)
        assert session.run({"x": x, "shape": shape.copy_(later)})["y"].shape == (6, 1)


@gpu
def test_a_first_call_may_be_inside_a_torch_graph():
    session = fuseline.Session(affine(), device="cuda")
    inputs = as_tensors(affine_inputs(9), "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = session.run(inputs)["y"]
    for seed in (1, 2):
        arrays = affine_inputs(9, seed)
        for name, tensor in as_tensors(arrays, "cuda").items():
            inputs[name].copy_(tensor)
        graph.replay()
        assert_array_equal(y.cpu().numpy(), affine_result(arrays))


@gpu
def test_cupy_arrays_give_cupy_arrays(gpu_session, cupy):
    arrays = affine_inputs(5)
    y = gpu_session.run({"x": cupy.asarray(arrays["x"], order="F"), "b": arrays["b"]})["y"]
    assert isinstance(y, cupy.ndarray)
    assert_array_equal(y.get(), affine_result(arrays), strict=True)


@gpu
def test_cupy_arrays_may_be_bfloat16(cupy):
    x = np.arange(6).reshape(2, 3).astype("bfloat16")
    y = fuseline.Session(transpose("bfloat16")).run({"x": cupy.asarray(x)})["y"]
    assert_array_equal(y.get(), x.T, strict=True)


@gpu
@pytest.mark.parametrize("first", ["cupy", "torch"])
def test_a_call_follows_the_current_cupy_stream(gpu_session, cupy, first):
    arrays = affine_inputs(64, seed=2)
    x = (cupy.asarray if first == "cupy" else torch.Tensor.cuda)(torch.from_numpy(arrays["x"]))
    b, ready = cupy.zeros((64, 3), np.float32), cupy.asarray(arrays["b"])
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(LONG_WAIT_CYCLES)
        b.data.copy_from_device_async(ready.data, b.nbytes)
        y = gpu_session.run({"x": x, "b": b})["y"]
        assert type(y) is type(x)
        assert_array_equal(y.tolist(), affine_result(arrays))
