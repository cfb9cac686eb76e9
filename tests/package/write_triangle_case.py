"""Writes a triangle block into the working folder, with inputs and the result in float64."""

import numpy as np
import onnx
import onnx.parser
import onnx.reference

N, WIDTH = 24, 64
BLOCK = """
<ir_version: 10, opset_import: ["": 21]>
triangle (REAL[batch, n, n, 64] x, REAL[batch, n, n, 1] mask) => (REAL[batch, n, n, 64] y) {
    z = LayerNormalization(x, ones)
    a0 = MatMul(z, w0)  a1 = MatMul(z, w1)  a2 = Sigmoid(a1)  a3 = Mul(a0, a2)  a = Mul(a3, mask)
    b0 = MatMul(z, w2)  b1 = MatMul(z, w3)  b2 = Sigmoid(b1)  b3 = Mul(b0, b2)  b = Mul(b3, mask)
    t0 = Einsum<equation = "bikh,bjkh->bijh">(a, b)
    t1 = LayerNormalization(t0, ones)  t = MatMul(t1, w4)
    g0 = MatMul(z, w5)  g = Sigmoid(g0)
    y = Mul(t, g)
}
"""

random = np.random.default_rng(0)
weights = {f"w{i}": random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for i in range(6)}
inputs = {"x": random.normal(size=(2, N, N, WIDTH)), "mask": random.random((2, N, N, 1)).round()}


def block(real: str, dtype: str) -> onnx.ModelProto:
    model = onnx.parser.parse_model(BLOCK.replace("REAL", real))
    for name, value in (weights | {"ones": np.ones(WIDTH)}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype(dtype), name))
    return model


onnx.save(block("float", "float32"), "triangle.onnx")
np.savez("inputs.npz", **{name: value.astype("float32") for name, value in inputs.items()})
np.save("y.npy", onnx.reference.ReferenceEvaluator(block("double", "float64")).run(None, inputs)[0])
