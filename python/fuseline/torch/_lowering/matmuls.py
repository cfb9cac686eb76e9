"""Matrix products and attention."""

import math
import string

import torch

from fuseline.torch._lowering.normalization import softmax
from fuseline.torch._lowering.site import Scalar, Site, lowers
from fuseline.torch._lowering.term import Term, element_of, widened


def _contract(
    a: Term, left: str, b: Term, right: str, result: str, dtype: torch.dtype | None = None
) -> Term:
    """An einsum. An axis of size 1 broadcasts, and no letter repeats within an operand."""
    sizes = dict(zip(left, a.shape, strict=True))
    for letter, size in zip(right, b.shape, strict=True):
        if sizes.get(letter, 1) == 1:
            sizes[letter] = size

    def without_broadcasts(x: Term, letters: str) -> tuple[Term, str]:
        kept = [c for c, size in zip(letters, x.shape, strict=True) if size != 1 or sizes[c] == 1]
        return x.reshape([sizes[c] for c in kept]), "".join(kept)

    def without_lone_sums(x: Term, letters: str, needed: str) -> tuple[Term, str]:
        summed = x.reduce("sum", [i for i, c in enumerate(letters) if c not in needed])
        kept = "".join(c for c in letters if c in needed)
        return summed.reshape([sizes[c] for c in kept]), kept

    (a, left), (b, right) = without_broadcasts(a, left), without_broadcasts(b, right)
    a, left = without_lone_sums(a, left, right + result)
    b, right = without_lone_sums(b, right, left + result)
    element = element_of(dtype or a.dtype)
    return a.sibling(a.graph.contract(a.value, b.value, (left, right, result), element))


def _matmul(a: Term, b: Term, dtype: torch.dtype | None = None) -> Term:
    batch = string.ascii_lowercase[: max(a.rank, b.rank, 2) - 2]
    rows, columns = "x" * (a.rank > 1), "z" * (b.rank > 1)
    left = batch[len(batch) - max(a.rank - 2, 0) :] + rows + "y"
    right = batch[len(batch) - max(b.rank - 2, 0) :] + "y" + columns
    return _contract(a, left, b, right, batch + rows + columns, dtype)


@lowers("fuseline::matmul", "mm", "bmm", "mv", "dot")
def _plain_matmul(site: Site, a: Term, b: Term) -> Term:
    return _matmul(a, b)


@lowers("fuseline::linear")
def _linear(site: Site, x: Term, weight: Term, bias: Term | None) -> Term:
    y = _matmul(x, weight.swap(0, 1))
    return y if bias is None else y + bias


@lowers("addmm", "baddbmm", "addmv")
def _add_matmul(site: Site, term: Term, a: Term, b: Term, beta: Scalar, alpha: Scalar) -> Term:
    beta, alpha = site.fixed([beta, alpha])
    dtype = site.dtype if alpha == beta == 1 else widened(site.dtype)
    y = _matmul(a, b, dtype)
    y = y if alpha == 1 else y * site.term(alpha, dtype)
    if beta == 0:  # Not even a NaN of the term counts.
        return y
    return y + (term.to(dtype) if beta == 1 else term.to(dtype) * site.term(beta, dtype))


@lowers("fuseline::einsum")
def _einsum(site: Site, a: Term, left: str, b: Term, right: str, result: str) -> Term:
    return _contract(a, left, b, right, result)


def _grouped_matmul(x: Term, shared: Term, dtype: torch.dtype) -> Term:
    """Each head of `shared` serves a run of the heads of `x`."""
    if min(x.rank, shared.rank) < 3 or shared.shape[-3] in (1, x.shape[-3]) or x.shape[-3] == 1:
        return _matmul(x, shared, dtype)
    groups = shared.shape[-3]
    y = _matmul(
        x.reshape([*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:]]),
        shared.reshape([*shared.shape[:-2], 1, *shared.shape[-2:]]),
        dtype,
    )
    return y.reshape([*y.shape[:-4], x.shape[-3], *y.shape[-2:]])


@lowers("fuseline::attention")
def _attention(
    site: Site, q: Term, k: Term, v: Term, mask: Term | None, is_causal: bool, scale: Scalar | None
) -> Term:
    # Scores are float32, as in PyTorch's kernels: float16 overflows, and bfloat16 is too coarse.
    scores = _grouped_matmul(q, k.swap(-1, -2), widened(q.dtype))
    if scale is None:
        scale = 1 / q.size(q.shape[-1]).to(scores.dtype).apply("Sqrt")
    scores *= site.term(scale, scores.dtype)
    if is_causal:
        queries, keys = scores.shape[-2:]
        scores = (q.iota(keys) <= q.iota(queries).along(0, 2)).choose(scores, -math.inf)
    if mask is None:
        return _grouped_matmul(softmax(scores).to(v.dtype), v, v.dtype)

    if mask.dtype == torch.bool:
        mask = mask.choose(q.like(0), -math.inf)
    scores += mask.to(scores.dtype)
    sees_nothing = scores.reduce("max", [scores.rank - 1]).is_minus_infinity()
    return _grouped_matmul(sees_nothing.choose(0, softmax(scores)).to(v.dtype), v, v.dtype)
