import copy
import gc
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import fuseline
from onnx_models import affine, affine_inputs, affine_result, parse, powers, transpose


@pytest.fixture
def session(device):
    return fuseline.Session(affine(), device=device)


def test_runs_at_any_size(session):
    for n in (5, 0, 1, 300):
        inputs = affine_inputs(n)
        outputs = session.run(inputs)
        assert list(outputs) == ["y", "total"]
        assert_array_equal(outputs["y"], affine_result(inputs), strict=True)
        assert_array_equal(outputs["total"], affine_result(inputs).sum(-1), strict=True)


def test_the_data_may_decide_an_outputs_size(device):
    model = parse("g (float[n] x) => (int64[1,k] y) { y = NonZero(x) }")
    session = fuseline.Session(model, device=device)
    for values in ([0, 3, 0, 5], [0, 0], [1]):
        x = np.array(values, np.float32)
        assert_array_equal(session.run({"x": x})["y"], np.array(x.nonzero()), strict=True)


def test_writes_into_the_buffers_that_it_is_given(session):
    inputs = affine_inputs(5)
    expected = affine_result(inputs)
    outputs = session.run(inputs, {"y": inputs["b"]})
    assert outputs["y"] is inputs["b"]
    assert_array_equal(inputs["b"], expected)
    assert_array_equal(outputs["total"], expected.sum(-1))


def test_writes_into_tensors_and_tells_autograd(session, device):
    import torch

    inputs = affine_inputs(5)
    y = torch.zeros(5, 3, device=device)
    loss = (torch.ones(3, device=device, requires_grad=True) * y).sum()
    outputs = session.run({**inputs, "x": inputs["x"].astype(np.int8)}, {"y": y})
    assert outputs["y"] is y
    assert_array_equal(y.cpu(), affine_result(inputs))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for buffer in (y.T.contiguous().T, y.clone().requires_grad_()):
        with pytest.raises(ValueError, match="dense, writable"):
            session.run(inputs, {"y": buffer})


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ({"z": np.zeros((5, 3), "f")}, "no output 'z'"),
        ({"y": np.zeros((4, 3), "f")}, r"these inputs give float32\[5,3\]"),
        ({"y": np.zeros((5, 3))}, "is float64"),
        ({"y": np.zeros((3, 5), "f").T}, "dense, writable"),
        ({"y": np.zeros((5, 3), ">f")}, "dense, writable"),
        ({"y": np.frombuffer(bytes(60), "f").reshape(5, 3)}, "dense, writable"),
        ({"total": [0.0] * 5}, "dense, writable"),
    ],
)
def test_refuses_a_buffer_that_it_cannot_write(session, outputs, cause):
    with pytest.raises(ValueError, match=cause):
        session.run(affine_inputs(5), outputs)
    assert not any(np.any(buffer) for buffer in outputs.values())


def test_a_seed_repeats_the_draws_of_a_session(device):
    model = parse("g () => (float[8] y) { y = RandomNormal<shape = [8]>() }")
    first = fuseline.Session(model, device=device, seed=2**63)
    draws = [first.run({})["y"] for _ in range(2)]
    again = pickle.loads(pickle.dumps(first))
    assert_array_equal([again.run({})["y"] for _ in range(2)], draws)
    others = [fuseline.Session(model, device=device, seed=s).run({})["y"] for s in (1, None, None)]
    assert len({y.tobytes() for y in draws + others}) == 5


def test_describes_itself(session, device):
    assert session.device == device
    assert session.input_names == ["x", "b"]
    assert session.output_names == ["y", "total"]


def test_loads_a_path_of_any_kind(tmp_path):
    path = tmp_path / "mod\udcffel.onnx"
    path.write_bytes(affine())
    assert (
        fuseline.Session(path).input_names == fuseline.Session(str(path)).input_names == ["x", "b"]
    )


def test_computes_only_the_outputs_wanted():
    session = fuseline.Session(affine(), outputs=["total"])
    assert list(session.run(affine_inputs(2))) == session.output_names == ["total"]


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "float16", "float32", "float64", ml_dtypes.bfloat16),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    ],
)
def test_takes_every_element_type(dtype, device):
    x = (np.arange(6).reshape(2, 3) % 4).astype(dtype)
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    y = fuseline.Session(transpose(element), device=device).run({"x": x})["y"]
    assert_array_equal(y, x.T, strict=True)


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[::-1, ::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        misaligned,
    ],
    ids=["fortran", "reversed", "strided", "broadcast", "big-endian", "read-only", "misaligned"],
)
def test_takes_any_layout(session, view):
    inputs = {name: view(array) for name, array in affine_inputs(6).items()}
    assert_array_equal(session.run(inputs)["y"], affine_result(inputs))


def test_takes_scalars_and_lists(device):
    model = parse("g (int64 a, int64[2] b) => (int64[2] y, int64 z) { y = Mul(a, b) z = Neg(a) }")
    outputs = fuseline.Session(model, device=device).run({"a": 3, "b": [1, 2]})
    assert_array_equal(outputs["y"], np.array([3, 6]), strict=True)
    assert_array_equal(outputs["z"], np.array(-3), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64"])
def test_takes_whole_numbers_for_a_real_input(session, dtype):
    inputs = affine_inputs(3)
    inputs["x"] = abs(inputs["x"]).astype(dtype)
    expected = affine_result(inputs).astype(np.float32)
    assert_array_equal(session.run(inputs)["y"], expected, strict=True)


def test_reads_only_its_inputs_from_an_archive(session, tmp_path):
    inputs = affine_inputs(3)
    np.savez(tmp_path / "in.npz", x=inputs["x"].astype(int), b=inputs["b"], notes={"by": "me"})
    with np.load(tmp_path / "in.npz") as archive:
        assert_array_equal(session.run(archive)["y"], affine_result(inputs))


def test_an_input_with_an_initializer_may_be_given(device):
    graph = "g (float[2] x, float[2] gain) => (float[2] y) { y = Mul(x, gain) }"
    original = fuseline.Session(parse(graph, gain=np.float32([2, 3])), device=device)
    session = pickle.loads(pickle.dumps(original))
    assert (session.input_names, session.optional_input_names) == (["x"], ["gain"])
    x = np.float32([1, 10])
    assert_array_equal(session.run({"x": x})["y"], [2, 30])
    assert_array_equal(session.run({"x": x, "gain": [5, 7]})["y"], [5, 70])


def test_allocates_nothing_but_the_output():
    session = fuseline.Session(transpose("float"), device="cpu")
    x = np.ones((512, 512), np.float32)
    tracemalloc.start()
    y = session.run({"x": x})["y"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert y.flags.owndata
    assert y.nbytes <= peak < 1.1 * y.nbytes


def test_keeps_no_array_alive(session):
    inputs = affine_inputs(3)
    arrays = [weakref.ref(array) for array in (*inputs.values(), *session.run(inputs).values())]
    with pytest.raises(ValueError, match="missing"):
        session.run({"x": inputs["x"]})
    del inputs
    gc.collect()
    assert [array() for array in arrays] == [None] * 4


def test_threads_share_a_session(session):
    calls = [affine_inputs(1 + seed % 5, seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, outputs in zip(calls, pool.map(session.run, calls), strict=True):
            assert_array_equal(outputs["y"], affine_result(inputs))


def test_other_threads_run_during_a_call():
    """The input changes in the middle of a call, which only a thread with the GIL can do."""
    session = fuseline.Session(powers(40), device="cpu", threads=1)
    x = np.eye(384, dtype=np.float32)
    done = threading.Event()

    def flip_corner():
        while not done.wait(1e-4):
            x[0, 0] = 3 - x[0, 0]

    flipper = threading.Thread(target=flip_corner)
    flipper.start()
    try:
        corners = (session.run({"x": x})["y"][0, 0] for _ in range(100))
        assert any(1 < corner < 2**41 for corner in corners)
    finally:
        done.set()
        flipper.join()


def test_pickles_as_its_model_and_options(tmp_path, device):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(affine()), path, save_as_external_data=True, size_threshold=0)
    session = fuseline.Session(path, device=device, outputs=["y"])
    pickled = pickle.dumps(session)
    for file in tmp_path.iterdir():
        file.unlink()
    inputs = affine_inputs(3)
    for twin in (pickle.loads(pickled), copy.deepcopy(session)):
        assert twin.device == device
        assert list(twin.run(inputs)) == ["y"]
        assert_array_equal(twin.run(inputs)["y"], affine_result(inputs))


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("absent\udcff.onnx", {}, FileNotFoundError, "absent"),
        (b"not a model", {}, ValueError, "ONNX"),
        (42, {}, TypeError, "int"),
        (
            parse("g (float[2] x) => (uint8[h,w,3] y) { y = ImageDecoder(x) }"),
            {},
            NotImplementedError,
            "ImageDecoder",
        ),
        (affine(), {"device": "tpu"}, ValueError, "'cuda' or 'cuda:N', not 'tpu'"),
        (affine(), {"device": "cuda:-1"}, ValueError, "not 'cuda:-1'"),
        (affine(), {"device": "cuda:63"}, RuntimeError, "no usable GPU"),
        (affine(), {"precision": "half"}, ValueError, "'fast' or 'strict', not 'half'"),
        (affine(), {"device": "cpu", "threads": -1}, ValueError, "threads"),
        (affine(), {"outputs": ["z"]}, ValueError, "no output 'z'"),
        (affine(), {"outputs": "y"}, TypeError, "list of names"),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else "",
)
def test_refuses_a_bad_model_or_option(model, options, error, message):
    with pytest.raises(error, match=message):
        fuseline.Session(model, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"z": np.ones(1)}, ValueError, "no input 'z'"),
        ({"x": np.ones((2, 4))}, ValueError, "'x' is float64"),
        ({"x": np.full((2, 4), 2**24 + 1)}, ValueError, "'x' is int64, and not all of its values"),
        ({"x": np.ones((2, 5), np.float32)}, ValueError, r"'x' has shape \[2,5\]"),
        ({"x": np.ones((2, 4), np.complex64)}, TypeError, r"'x' \(complex64\)"),
        ({"x": "text"}, TypeError, r"'x' \(str\)"),
        ({"b": None}, TypeError, r"'b' \(NoneType\)"),
    ],
)
def test_refuses_a_bad_input_and_goes_on(session, changes, error, message):
    inputs = affine_inputs(2)
    with pytest.raises(error, match=message):
        session.run(inputs | changes)
    assert_array_equal(session.run(inputs)["y"], affine_result(inputs))


def test_refuses_inputs_without_names(session):
    with pytest.raises(TypeError, match=r"\['x', 'b'\]"):
        session.run(list(affine_inputs(2).values()))


def test_passing_the_memory_limit_is_a_memory_error(device):
    session = fuseline.Session(powers(3), device=device, memory_limit=4096)
    with pytest.raises(MemoryError, match="4096"):
        session.run({"x": np.eye(256, dtype=np.float32)})
