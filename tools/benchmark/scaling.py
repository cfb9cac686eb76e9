"""How the time to load, fuse and plan a pair stack grows with its blocks. It needs no GPU."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import common
import numpy as np
import onnx

BLOCK_COUNTS = [48, 480]
REPEATS = 9
WIDTH = 64

# A triangle update and a SwiGLU transition. A name that starts with w is a matrix, and one that
# starts with g or b is a vector.
BLOCK = """
block (float[batch,n,n,64] x, float[batch,n,n,1] mask) => (float[batch,n,n,64] y) {
  z = LayerNormalization(x, g1, b1)
  p1 = MatMul(z, w1)  p2 = MatMul(z, w2)  s2 = Sigmoid(p2)  m1 = Mul(p1, s2)  left = Mul(m1, mask)
  p3 = MatMul(z, w3)  p4 = MatMul(z, w4)  s4 = Sigmoid(p4)  m3 = Mul(p3, s4)  right = Mul(m3, mask)
  pairs = Einsum<equation = "bikc,bjkc->bijc">(left, right)
  t = LayerNormalization(pairs, g2, b2)
  p5 = MatMul(t, w5)  p6 = MatMul(z, w6)  s6 = Sigmoid(p6)  m5 = Mul(p5, s6)  r = Add(x, m5)
  u = LayerNormalization(r, g3, b3)
  p7 = MatMul(u, w7)  p8 = MatMul(u, w8)  s8 = Sigmoid(p8)  m8 = Mul(p8, s8)  m7 = Mul(p7, m8)
  p9 = MatMul(m7, w9)  y = Add(r, p9)
}
"""


def write_stack(count: int, path: Path) -> None:
    """Writes `count` blocks in a row, each with weights of its own."""
    block = onnx.parser.parse_graph(BLOCK)
    stack = onnx.helper.make_graph([], "stack", block.input, block.output)
    random = np.random.default_rng(0)
    used = sorted({name for node in block.node for name in [*node.input, *node.output]})
    names = {"y": "x"}
    for index in range(count):
        last = {"y": "y"} if index == count - 1 else {}
        names = {n: f"{n}.{index}" for n in used} | {"x": names["y"], "mask": "mask"} | last
        for name in (name for name in used if name[0] in "wgb"):
            shape = (WIDTH, WIDTH) if name[0] == "w" else (WIDTH,)
            weight = random.standard_normal(shape, dtype=np.float32) / 8
            stack.initializer.append(onnx.numpy_helper.from_array(weight, names[name]))
        for node in block.node:
            inputs, outputs = ([names[n] for n in side] for side in (node.input, node.output))
            stack.node.add(
                op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute
            )
    opset = onnx.helper.make_opsetid("", 17)
    onnx.save(onnx.helper.make_model(stack, opset_imports=[opset]), path)


def median_ms(*commands: list[str | Path]) -> list[float]:
    """The commands take turns, so that a busy spell of the machine slows them all alike."""
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(REPEATS):
        for command, own in zip(commands, times, strict=True):
            begun = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            own.append((time.perf_counter() - begun) * 1e3)
    return [statistics.median(own) for own in times]


def main(argv: list[str]) -> None:
    program = common.make_parser(__doc__).parse_args(argv).fuseline.with_name("graph-dump")
    [start_ms] = median_ms([program, "--version"])
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        models = [Path(folder) / f"{count}.onnx" for count in BLOCK_COUNTS]
        for count, model in zip(BLOCK_COUNTS, models, strict=True):
            write_stack(count, model)
        for device in ["cpu", "h100"]:
            for stage in ["fused", "plan"]:
                flags = [f"--device={device}", f"--stage={stage}"]
                times = median_ms(*([program, model, *flags] for model in models))
                few, many = (total - start_ms for total in times)
                rows.append([f"{stage} for {device}", few, many, many / few])
    common.print_table(["ms", *(f"{count} blocks" for count in BLOCK_COUNTS), "ratio"], rows)
