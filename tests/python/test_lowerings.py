"""Each ATen op that Fuseline takes, on the samples with which PyTorch tests its own."""

import copy
import functools
import itertools
import os
import random
import warnings

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from fuseline.torch._assembly import Assembly
from fuseline.torch._conversion import Trace
from fuseline.torch._decompositions import DECOMPOSED, decompositions
from fuseline.torch._lowering import LOWERINGS
from fuseline.torch._whole_ops import whole_ops

# For each OpInfo and element type. A GPU compiles a kernel for each.
SAMPLES = int(os.environ.get("FUSELINE_OP_SAMPLES", "6"))
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-5}

# The OpInfos that reach an op, where they have another name.
OPINFOS = {
    "_log_softmax": ["log_softmax"],
    "_native_batch_norm_legit_no_training": ["batch_norm"],
    "_softmax": ["softmax"],
    "_to_copy": ["float", "long", "bool", "byte", "half"],
    "_adaptive_avg_pool2d": ["adaptive_avg_pool2d"],
    "_fused_rms_norm": ["rms_norm"],
    "_native_batch_norm_legit_functional": ["batch_norm"],
    "_prelu_kernel": ["prelu"],
    "_safe_softmax": ["torch.ops.aten._safe_softmax.default"],
    "im2col": ["unfold"],
    "linalg_cross": ["linalg.cross"],
    "linalg_vector_norm": ["linalg.vector_norm"],
    **{f"{kind}_pad{n}d": ["pad"] for kind in ("reflection", "replication") for n in (1, 2)},
    **{f"upsample_{x}d": ["interpolate"] for x in ("nearest1", "nearest2", "bilinear2")},
    "zero": ["write"],
    "_unsafe_index": ["interpolate"],
    "attention": ["scaled_dot_product_attention"],
    "convolution": ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"],
    "copy": ["write"],
    "index": ["__getitem__"],
    "log_sigmoid_forward": ["logsigmoid"],
    "max_pool2d_with_indices": ["max_pool1d", "max_pool2d"],
    "max_pool3d_with_indices": ["max_pool3d"],
    "native_group_norm": ["group_norm"],
    "native_layer_norm": ["layer_norm", "native_layer_norm"],
    "detach": ["write"],
}
# PyTorch has no OpInfo of these. test_accelerate.py compares them with its modules.
RECURRENT = {"recurrent"}
UNDEFINED_VALUES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}


def op_name(overload):
    return overload.partition("::")[2].partition(".")[0]


def write(x):
    y = x.clone()
    y.detach().copy_(x * 2)
    return y, x.clone().zero_()


def normalized_weight(x):
    v = torch.cat([x.float().flatten()[:6], x.new_ones(2).float()]).nan_to_num(1).clamp(-9, 9)
    return torch._weight_norm(torch.stack([v + 10, v - 11]), v[-2:, None] * 3, 0)


# Ops without an OpInfo, on the samples of `neg`.
FUNCTIONS = {
    "_unsafe_view": lambda x: torch.ops.aten._unsafe_view(-x.contiguous(), [x.numel()]),
    "_weight_norm_interface": normalized_weight,
    "alias": lambda x: -torch.ops.aten.alias(x),
    "convert_element_type": lambda x: torch.ops.prims.convert_element_type(x, torch.float64),
    "iota": lambda x: torch.ops.prims.iota(
        x.numel(), start=3, step=-2, dtype=torch.int32, device=x.device, requires_grad=False
    ),
    "lift_fresh_copy": lambda x: x + torch.tensor([3], device=x.device),
    "write": write,
}
# C++ leaves these undefined for a real that is not finite.
INTEGER_CASTS = {"long", "byte"}


def spread(samples):
    samples = list(itertools.islice(samples, 400))
    return random.Random(0).sample(samples, min(SAMPLES, len(samples)))


def calls_of(info, device, dtype):
    """Elementwise ops also get PyTorch's tiny, huge and non-finite values, and Python's numbers."""
    is_elementwise = isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo)
    is_elementwise &= info.name not in INTEGER_CASTS
    sources = [info.sample_inputs, *([info.reference_inputs] if is_elementwise else [])]
    for source in sources:
        for sample in spread(source(device, dtype)):
            yield (sample.input, *sample.args), sample.kwargs


def run_in_fuseline(name, function, arguments, is_symbolic):
    """The results, and the ops that Fuseline ran, with `name` if it ran them all."""
    leaves, layout = pytree.tree_flatten(arguments)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def of_tensors(*given):
        given = iter(given)
        filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(filled, layout)
        return pytree.tree_leaves(function(*args, **kwargs))

    with whole_ops(), enable_python_dispatcher():
        traced = make_fx(
            dispatch_functionalize(of_tensors, FunctionalTensorMode()),
            decompositions(),
            tracing_mode="symbolic" if is_symbolic else "fake",
            _allow_non_fake_inputs=True,
        )(*(x.view_as(x) for x in tensors))
    traced.graph.eliminate_dead_code()
    assembly = Assembly(Trace(traced, []), "strict", {})
    ops = {node.target for node in traced.graph.nodes if hasattr(node.target, "overloadpacket")}
    taken = {op_name(op.name()) for op in ops} - {x.what for x in assembly.fallbacks}
    return assembly.module(*tensors), taken | (set() if assembly.fallbacks else {f"all of {name}"})


def assert_same(actual, expected, compares_values):
    for ours, theirs in zip(actual, pytree.tree_leaves(expected), strict=True):
        if not compares_values:
            ours, theirs = torch.zeros_like(ours), torch.zeros_like(theirs)
        share = TOLERANCES.get(theirs.dtype, 0)
        finite = theirs[theirs.isfinite()].double().abs()
        scale = float(finite.median()) if finite.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=share, atol=share * scale, equal_nan=True)


def check(name, function, args, kwargs, is_symbolic):
    """A bfloat16 result may be PyTorch's, or the one that it gives with less rounding."""
    try:
        expected = function(*copy.deepcopy(args), **kwargs)
    except RuntimeError:  # Such as an integer division by zero.
        return set()
    actual, ops = run_in_fuseline(name, function, (copy.deepcopy(args), kwargs), is_symbolic)
    try:
        assert_same(actual, expected, name not in UNDEFINED_VALUES)
    except AssertionError:
        if not any(x.dtype == torch.bfloat16 for x in actual):
            raise
        args, kwargs = pytree.tree_map_only(torch.Tensor, in_float64, (args, kwargs))
        results = zip(pytree.tree_leaves(function(*args, **kwargs)), actual, strict=True)
        assert_same(actual, [exact.to(ours.dtype) for exact, ours in results], True)
    return ops


def in_float64(x):
    return x.double() if x.dtype == torch.bfloat16 else x


@functools.cache
def ops_checked_by(name, device):
    taken = set()
    infos = [x for x in op_db if x.name.removeprefix("nn.functional.") == name]
    for info in infos or [x for x in op_db if x.name == "neg" and name in FUNCTIONS]:
        function = FUNCTIONS.get(name, info.op)
        for dtype in filter(info.supported_dtypes(device).__contains__, DTYPES):
            for i, (args, kwargs) in enumerate(calls_of(info, device, dtype)):
                # A random result, or a size that the data decides.
                if kwargs.get("dropout_p") or kwargs.get("num_classes") == -1:
                    continue
                try:
                    taken |= check(name, function, args, kwargs, is_symbolic=i % 3 == 1)
                except Exception as error:
                    error.add_note(f"{info.full_name} of {args} {kwargs}")
                    raise
    return taken


@pytest.fixture(autouse=True)
def _quiet(inference):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.mark.parametrize("op", sorted({*map(op_name, LOWERINGS)} - RECURRENT))
def test_a_lowering_agrees_with_pytorch(op, device):
    assert op in set().union(*(ops_checked_by(x, device) for x in OPINFOS.get(op, [op])))


@pytest.mark.parametrize("op", [*DECOMPOSED, "one_hot"])
def test_a_decomposition_agrees_with_pytorch(op, device):
    for name in OPINFOS.get(op, [op]):
        assert f"all of {name}" in ops_checked_by(name, device)
