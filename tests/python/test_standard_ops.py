"""Forms of standard ops that ONNX's node cases leave out."""

import numpy as np
import onnx
import pytest

import fuseline
from onnx_models import parse
from onnx_runtime_peer import Weight, expect_like_onnx_runtime, expect_results, normal, one_node


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample_far_outside_the_image(device, mode, padding, aligned):
    import torch

    x, grid = normal(2, 3, 5, 7), normal(2, 6, 9, 2, scale=2)
    expected = torch.nn.functional.grid_sample(
        torch.from_numpy(x),
        torch.from_numpy(grid),
        mode if mode == "nearest" else f"bi{mode}",
        padding,
        bool(aligned),
    )
    case = one_node("GridSample", [x, grid], mode=mode, padding_mode=padding, align_corners=aligned)
    expect_results({"y0": expected.numpy()}, *case, device)


def test_warping_takes_any_size(device):
    model = parse(
        """g (float[n, 2, h, w] x, float[n, 2, 3] theta) => (float[n, 2, h, w] y) {
            size = Shape(x)
            grid = AffineGrid(theta, size)
            y = GridSample<padding_mode = "reflection">(x, grid)
        }"""
    )
    for n, h, w in [(1, 4, 9), (3, 33, 2)]:
        expect_like_onnx_runtime(model, {"x": normal(n, 2, h, w), "theta": normal(n, 2, 3)}, device)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("geometry", ["half_pixel", "output_half_pixel"])
def test_roi_align_of_empty_large_and_overhanging_regions(device, mode, ratio, geometry):
    regions = np.array(
        [[2.2, 3.1, 17.3, 9.4], [5, 5, 5, 5], [-9.1, -7.3, 40.7, 33.3], [30.3, 1.2, 35.1, 4.3]], "f"
    )
    case = one_node(
        "RoiAlign",
        [normal(2, 5, 9, 11), regions, np.array([1, 0, 1, 0])],
        mode=mode,
        sampling_ratio=ratio,
        coordinate_transformation_mode=geometry,
        output_height=3,
        output_width=2,
        spatial_scale=0.5,
    )
    expect_like_onnx_runtime(*case, device)


@pytest.mark.parametrize("image", [-1, 2])
def test_roi_align_refuses_an_image_outside_the_batch(device, image):
    inputs = [normal(2, 1, 4, 4), np.ones((1, 4), "f"), np.array([image])]
    model, feeds = one_node("RoiAlign", inputs, sampling_ratio=1)
    with pytest.raises(ValueError, match="out of range"):
        fuseline.Session(model, device=device).run(feeds)


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3], "pads": [1, 2], "dilations": [2]},
        {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [2, 2, 3], "strides": [1, 2, 2], "auto_pad": "SAME_LOWER"},
    ],
)
def test_max_pool_gives_the_first_of_equal_maxima(device, window, storage_order):
    x = normal(2, 3, *[8, 7, 5][: len(window["kernel_shape"])]).round()
    case = one_node("MaxPool", [x], 2, storage_order=storage_order, **window)
    expect_like_onnx_runtime(*case, device)


def test_unpooling_restores_odd_sizes(device):
    model = parse(
        """g (float[n, 2, h, w] x) => (float[n, 2, h, w] y) {
            largest, at = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            size = Shape(x)
            y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(largest, at, size)
        }"""
    )
    expect_like_onnx_runtime(model, {"x": normal(3, 2, 7, 5)}, device)


@pytest.mark.parametrize(("strides", "columns"), [([2, 1], 20), ([4, 2], 6), ([1, 3], 16)])
def test_col2im_with_overlaps_and_gaps(device, strides, columns):
    inputs = [normal(2, 18, columns), Weight([7, 6]), Weight([3, 2])]
    case = one_node("Col2Im", inputs, strides=strides, dilations=[1, 2], pads=[1, 0, 2, 1])
    expect_like_onnx_runtime(*case, device)


def test_det_of_singular_matrices_and_zero_pivots(device):
    x = normal(3, 6, 6)
    x[0, 0, 0] = x[1, :, 2] = 0
    expect_results({"y0": np.linalg.det(x)}, *one_node("Det", [x]), device)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_linear_resize_of_integers(device, dtype):
    x = normal(1, 2, 5, 6, scale=60).astype(np.int32).astype(dtype)
    doubled = one_node("Resize", [x, None, Weight(np.array([1, 1, 2, 4], "f"))], mode="linear")
    expect_like_onnx_runtime(*doubled, device)
    flat = np.full_like(x, 100)
    case = one_node("Resize", [flat, None, None, Weight([1, 2, 13, 17])], mode="linear")
    expect_results({"y0": np.full((1, 2, 13, 17), 100, dtype)}, *case, device)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Affine", {"alpha": 1.5, "beta": -2.0}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 4]}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    ],
)
def test_retired_ops(device, op, attributes):
    expect_like_onnx_runtime(*one_node(op, [normal(2, 3, 5, 7)], opset=8, **attributes), device)


def test_sequences_are_resolved(device):
    model = parse(
        """g (float[n, 7] x) => (float[n, k] joined, float[n] column, int64 count) {
            parts = SplitToSequence<axis = 1>(x, three)
            fewer = SequenceErase(parts, one)
            more = SequenceInsert(fewer, x, last)
            scaled = SequenceMap<body = scale (float[n, w] part) => (float[n, w] out) {
                out = Mul(part, part)
            }>(more)
            joined = ConcatFromSequence<axis = -1>(scaled)
            columns = SplitToSequence<axis = 1, keepdims = 0>(x)
            column = SequenceAt(columns, last)
            count = SequenceLength(columns)
        }""",
        one=np.array(1),
        three=np.array(3),
        last=np.array(-1),
    )
    expect_like_onnx_runtime(model, {"x": normal(4, 7)}, device)


def test_a_branch_chooses_a_sequence(device):
    model = parse(
        """g (float[300] x) => (float[m] y) {
            total = ReduceSum<keepdims = 0>(x)
            is_negative = Less(total, zero)
            parts = If<
                then_branch = once () => (seq(float) one) { one = SequenceConstruct(x) },
                else_branch = twice () => (seq(float) two) { two = SequenceConstruct(x, x) }
            >(is_negative)
            y = ConcatFromSequence<axis = 0>(parts)
        }""",
        zero=np.array(0, "f"),
    )
    for x in (normal(300) - 1, normal(300) + 1):
        expect_like_onnx_runtime(model, {"x": x}, device)


def test_a_sequence_is_no_output():
    model, feeds = one_node("SequenceConstruct", [normal(3)])
    with pytest.raises(NotImplementedError, match="sequence"):
        fuseline.Session(model, device="cpu").run(feeds)


def appending_loop(condition):
    return parse(
        f"""g (float[n, 3] x) => (float[m, 3] y) {{
            none = SequenceEmpty()
            shape = Shape<end = 1>(x)
            trips = Squeeze(shape)
            rows = Loop<body = append (int64 i, bool go, seq(float) before)
                                   => (bool again, seq(float) after) {{
                row = Gather(x, i)
                least = ReduceMin<keepdims = 0>(row)
                again = {condition}
                after = SequenceInsert(before, row, front)
            }}>(trips, yes, none)
            y = ConcatFromSequence<axis = 0, new_axis = 1>(rows)
        }}""",
        yes=np.array(True),
        front=np.array(0),
        zero=np.array(0, "f"),
    )


@pytest.mark.parametrize("rows", [2, 40])
def test_a_loop_appends_to_a_sequence(device, rows):
    model, x = appending_loop("Identity(go)"), normal(rows, 3)
    saved = fuseline._native.Model.from_bytes(model).to_bytes()
    onnx.checker.check_model(saved)
    expect_results({"y": x[::-1]}, saved, {"x": x}, device)


def test_a_sequence_that_the_data_decides_is_refused():
    with pytest.raises(NotImplementedError, match="Loop"):
        fuseline.Session(appending_loop("Less(least, zero)")).run({"x": normal(400, 3)})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.uint64, np.bool_])
@pytest.mark.parametrize("length", [0, 1, 9000])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_elements(device, dtype, length, is_sorted):
    x = np.round(normal(length, scale=20)).astype(np.int8).astype(dtype)
    if x.dtype.kind == "f":
        x[5::700], x[6::900], x[7::800] = np.nan, -0.0, np.inf
    _, firsts, runs, counts = np.unique(x, True, True, True)
    order = np.arange(len(firsts)) if is_sorted else firsts.argsort()
    model, feeds = one_node("Unique", [x], 4, sorted=is_sorted)
    results = fuseline.Session(model, device=device).run(feeds)
    expected = x[firsts[order]], firsts[order], order.argsort()[runs], counts[order]
    for result, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("shape", [(700, 3, 2), (3, 700, 1), (1, 1, 40), (5, 1, 1)])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_slices(device, shape, axis, is_sorted):
    x = np.round(normal(*shape)).astype(np.int32)
    _, firsts, runs, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if is_sorted else firsts.argsort()
    model, feeds = one_node("Unique", [x], 4, axis=axis, sorted=is_sorted)
    results = fuseline.Session(model, device=device).run(feeds)
    expected = x.take(firsts[order], axis), firsts[order], order.argsort()[runs], counts[order]
    for result, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("points", [1, 2, 7, 30, 34, 400, 512, 1001, 2048])
@pytest.mark.parametrize("transform", ["fft", "ifft", "rfft", "irfft", "real fft"])
def test_fourier_transforms(device, points, transform):
    """Some of the signals are two samples short, which count as zero."""
    is_real, name = transform.startswith("r"), transform.removeprefix("real ")
    samples = max((points // 2 + 1 if name == "irfft" else points) - 2 * (points % 4 == 2), 1)
    x = normal(3, 7, samples, 1 if is_real else 2)
    y = getattr(np.fft, name)(x[..., 0] if is_real else x[..., 0] + 1j * x[..., 1], points)
    parts = np.stack([y] if name == "irfft" else [y.real, y.imag], -1).astype(np.float32)
    options = {"inverse": int(name[0] == "i"), "onesided": int("r" in name)}
    expect_results({"y0": parts}, *one_node("DFT", [x, Weight(points)], **options), device, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("count", "side"), [(700, 1), (700, 3), (70, 10), (5, 33), (3, 128)])
def test_det_of_each_size(device, dtype, count, side):
    noise = normal(count, side, side).astype(dtype)
    x = np.linalg.qr(noise)[0] + noise / 50
    expect_results({"y0": np.linalg.det(x)}, *one_node("Det", [x]), device)


@pytest.mark.parametrize("length", [1, 1000, 1025, 4_200_001])
def test_non_zero_of_a_long_row(device, length):
    x = normal(length) > -0.5
    x[length // 3 : length // 2] = False
    expect_results({"y0": np.array(x.nonzero())}, *one_node("NonZero", [x]), device)


@pytest.mark.parametrize(
    ("classes", "count", "most"), [(3, 600, 500), (1, 40_000, 2**62), (80, 5000, 200)]
)
def test_non_max_suppression_of_many_boxes(device, classes, count, most):
    boxes = np.abs(normal(2, count, 2, 2)).cumsum(2).reshape(2, count, 4)
    inputs = [boxes, normal(2, classes, count), Weight([most]), Weight(np.float32([0.5]))]
    expect_like_onnx_runtime(*one_node("NonMaxSuppression", inputs), device)


@pytest.mark.parametrize("depth", [16384, 20000, 16411])
@pytest.mark.parametrize("transposes", [0, 1])
def test_a_matmul_of_few_long_sums(device, depth, transposes):
    a, b, bias = normal(9, depth), normal(depth, 12), normal(12)
    inputs = [a, b.T.copy() if transposes else b, bias]
    case = one_node("Gemm", inputs, transB=transposes, alpha=0.5)
    expect_results({"y0": a @ b / 2 + bias}, *case, device)
