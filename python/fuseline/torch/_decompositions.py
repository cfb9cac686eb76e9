"""ATen ops that are traced as simpler ones, because Fuseline has no lowering of their own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

# Not all of PyTorch's decompositions agree with its kernels, so these are the ones that are tested.
DECOMPOSED = (
    *("addcdiv", "addcmul", "frac", "isinf", "lerp", "logaddexp", "logit", "nan_to_num", "rsub"),
    *("isneginf", "isposinf"),
    *("celu", "glu", "hardsigmoid", "hardswish", "mish", "_prelu_kernel", "threshold"),
    *("eye", "im2col", "pixel_shuffle", "roll", "stack", "tril", "triu", "zero"),
    *("unsafe_split", "reflection_pad1d", "reflection_pad2d", "replication_pad1d"),
    *("replication_pad2d", "upsample_nearest1d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("linalg_cross", "linalg_vector_norm", "logsumexp", "std"),
    *("_adaptive_avg_pool2d", "_safe_softmax", "_fused_rms_norm", "_weight_norm_interface"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm"),
)


@functools.cache
def decompositions() -> dict[torch._ops.OpOverload, Callable[..., Any]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED]))
