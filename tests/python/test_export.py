"""What graph-dump writes as ONNX is valid, and ONNX Runtime gives Fuseline's results for it."""

import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import fuseline
from fuseline import _programs
from onnx_models import parse

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["float16", "float32", "float64"]
NUMBERS = INTEGERS + REALS
ORDERED = [dtype for dtype in NUMBERS if dtype != "uint64"]  # ONNX Runtime cannot rank uint64.

# Each body takes a and b of shape [2, 3, 4], and gives y.
BODIES = {
    "edge pad": ('y = Pad<mode = "edge">(a, pads)', ["float32"]),
    "where": ("less = Less(a, b) y = Where(less, a, b)", NUMBERS),
    "where on truths": ("y = Where(a, b, a)", ["bool"]),
    "min and max": ("least = Min(a, b) y = Max(least, b)", NUMBERS),
    "relu": ("y = Relu(a)", ["int8", "int16", "int64"]),
    "neg": ("y = Neg(a)", INTEGERS),
    "shifts": (
        'left = BitShift<direction = "LEFT">(a, b) y = BitShift<direction = "RIGHT">(left, b)',
        INTEGERS,
    ),
    "sum": ("y = ReduceSum(a, last)", NUMBERS),
    "max": ("y = ReduceMax(a, last)", [*ORDERED, "bool"]),
    "running sum": ("y = CumSum(a, axis)", NUMBERS),
    "top two": ("y, places = TopK(a, two)", ORDERED),
    "product": ('y = Einsum<equation = "bik,bjk->bij">(a, b)', NUMBERS),
    "integer convolution": ("y = ConvInteger<pads = [1, 2], strides = [2]>(a, b)", ["uint8"]),
    "saturation": ("y = QuantizeLinear(a, step)", ["float32"]),
    "layer norm": ("y = LayerNormalization(a, b)", REALS),
    "hyperbolic": ("p = Softsign(a) q = Atanh(p) y = Sinh(q)", ["float64"]),
    "unique": ("y = Unique(a)", ["int8", "float32"]),
    "regions": (
        "x = Unsqueeze(a, last) rois = ReduceSum<keepdims = 0>(b, one)"
        " y = RoiAlign<output_height = 2, spatial_scale = 0.5>(x, rois, images)",
        REALS,
    ),
    "log sigmoid": ("p = Sigmoid(a) y = Log(p)", REALS),
}
CONSTANTS = {
    "pads": [0, 1, 2, 0, 2, 1],
    "last": [-1],
    "axis": 1,
    "one": [1],
    "two": [2],
    "images": [1, 0],
    "step": np.float32(0.01),
}


def exported(model, folder):
    source, target = folder / "model.onnx", folder / "exported.onnx"
    source.write_bytes(model)
    command = ["graph-dump", source, "--device", "cpu", "--output", target]
    subprocess.run(command, executable=_programs.EXECUTABLE, check=True)
    onnx.checker.check_model(target, full_check=True)
    return onnxruntime.InferenceSession(target)


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, (_, dtypes) in BODIES.items() for dtype in dtypes]
)
def test_each_op_in_each_type(name, dtype, tmp_path):
    element = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    operands = f"{element}[2, 3, 4] a, {element}[2, 3, 4] b"
    constants = {key: np.array(value) for key, value in CONSTANTS.items()}
    model = parse(f"g ({operands}) => (y) {{ {BODIES[name][0]} }}", **constants)
    random = np.random.default_rng(0)
    inputs = {
        "a": random.integers(-5, 6, (2, 3, 4)).astype(dtype),
        "b": random.integers(0, 3, (2, 3, 4)).astype(dtype),
    }
    expected = fuseline.Session(model, device="cpu").run(inputs)["y"]
    (actual,) = exported(model, tmp_path).run(None, inputs)
    tolerance = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}.get(dtype, 0)
    assert actual.dtype == expected.dtype
    assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected.astype(float)).max())


def test_an_output_may_be_listed_twice_or_be_an_input(tmp_path):
    model = parse("g (float[2] x) => (float[2] y, float[2] y, float[2] x) { y = Neg(x) }")
    outputs = exported(model, tmp_path).run(["y", "x"], {"x": np.float32([1, 2])})
    assert_allclose(outputs, [[-1, -2], [1, 2]])
