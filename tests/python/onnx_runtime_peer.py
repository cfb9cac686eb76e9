"""Runs a model in Fuseline and in ONNX Runtime, and compares the results."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import fuseline

MICROSOFT = "com.microsoft"


class Weight:
    """An input that the model holds as a constant."""

    def __init__(self, array):
        self.array = np.asarray(array)


def normal(*shape, scale=1.0):
    return (np.random.default_rng(shape).normal(size=shape) * scale).astype(np.float32)


def distinct(count, *shape):
    """That many normal arrays, no two alike."""
    return list(normal(count, *shape))


def one_node(op, inputs, outputs=1, *, domain="", opset=21, **attributes):
    """The model and its feeds. An input is an array, a Weight, or None to leave it out.

    `outputs` is their count, or says for each whether it is wanted.
    """
    named = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    feeds = {name: np.asarray(x) for name, x in named.items() if not isinstance(x, Weight)}
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{i}" if is_wanted else "" for i, is_wanted in enumerate(wanted)]
    operands = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op, operands, results, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [onnx.numpy_helper.from_array(named[name].array, name) for name in named.keys() - feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def run_onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def expect_results(expected, model, feeds, device, tolerance=1e-4):
    """Fused and unfused, within that share of each output's largest magnitude."""
    for fusion in (True, False):
        session = fuseline.Session(model, device=device, precision="strict", fusion=fusion)
        results = session.run(feeds)
        assert results.keys() == expected.keys()
        for name, wanted in expected.items():
            bound = tolerance * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(
                results[name], wanted, 0, bound, equal_nan=False, err_msg=name, strict=True
            )


def expect_like_onnx_runtime(model, feeds, device, tolerance=1e-4):
    expect_results(run_onnx_runtime(model, feeds), model, feeds, device, tolerance)
