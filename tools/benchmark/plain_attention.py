"""Attention with no bias in bfloat16: `accelerate` against each of PyTorch's fused back ends.

Every shape has 16384 tokens and 2048 channels, unless the flags say otherwise. All calls are
replayed as CUDA graphs, in turns, so that the card's clock is the same for each. With --queries,
so few queries attend to the keys, as when a cache is read.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial

import common
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuseline.torch

PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
}
TURNS = 5


class Attention(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)


def replays(module: nn.Module, fast: nn.Module, inputs: list[Tensor]) -> list[Callable[[], object]]:
    """Fuseline's, and then each peer's."""
    result = fast(*inputs)
    common.require_close("Fuseline", result, module(*inputs), 2e-2)
    if not torch.equal(result, fast(*inputs)):
        raise RuntimeError("two calls of Fuseline differ")
    calls = [common.as_cuda_graph(partial(fast, *inputs))]
    for backend in PEERS.values():
        with sdpa_kernel(backend):
            calls.append(common.as_cuda_graph(partial(module, *inputs)))
    return calls


def times_in_turns(calls: list[Callable[[], object]]) -> list[float]:
    turns = [[common.time_one_call(call, "cuda") for call in calls] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 512, 2048, 16384])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--channels", type=int, default=2048)
    parser.add_argument("--queries", type=int, help="by default, one for each key")
    arguments = parser.parse_args(argv)
    masks = [False] if arguments.queries else [False, True]
    rows: list[list[object]] = []
    for width, is_causal in itertools.product(arguments.widths, masks):
        module = Attention(is_causal).eval()
        fast = fuseline.torch.accelerate(module)
        for length in arguments.lengths:
            heads = (max(arguments.tokens // length, 1), arguments.channels // width)
            inputs = [
                torch.randn(*heads, positions, width, device="cuda", dtype=torch.bfloat16)
                for positions in (arguments.queries or length, length, length)
            ]
            with torch.no_grad():
                ours, *peers = times_in_turns(replays(module, fast, inputs))
            rows.append([width, "yes" if is_causal else "no", length, ours, *peers])
            rows[-1].append(ours / min(peers))
    print(torch.cuda.get_device_name())
    common.print_table(["width", "causal", "length", "Fuseline, us", *PEERS, "ratio"], rows)
