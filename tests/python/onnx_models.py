"""Small serialized models."""

import numpy as np
import onnx
import onnx.parser

WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) / 4 - 1


def parse(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in weights.items()
    )
    return model.SerializeToString()


def affine():
    """y = x WEIGHT + b, and its sum over the last axis."""
    return parse(
        """affine (float[n, 4] x, float[n, 3] b) => (float[n, 3] y, float[n] total) {
            product = MatMul(x, weight)
            y = Add(product, b)
            total = ReduceSum<keepdims = 0>(y, last)
        }""",
        weight=WEIGHT,
        last=np.array([-1]),
    )


def affine_inputs(n, seed=0):
    """Small integers, so that the results are exact on any device."""
    random = np.random.default_rng(seed)
    return {
        "x": random.integers(-8, 8, (n, 4)).astype(np.float32),
        "b": random.integers(-8, 8, (n, 3)).astype(np.float32),
    }


def affine_result(inputs):
    return inputs["x"] @ WEIGHT + inputs["b"]


def transpose(element):
    return parse(f"g ({element}[m, n] x) => ({element}[n, m] y) {{ y = Transpose(x) }}")


def powers(count):
    """y = x to the power of `count` + 1, as a chain of products: a call that takes a while."""
    products = " ".join(f"p{i + 1} = MatMul(p{i}, x)" for i in range(count))
    body = f"p0 = Identity(x) {products} y = Identity(p{count})"
    return parse(f"g (float[n, n] x) => (float[n, n] y) {{ {body} }}")
