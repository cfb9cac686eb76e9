"""The first call of Boltz-2's 48 Pairformer layers through `accelerate`, and the calls after it.

Needs the package `boltz`. The weights are random, and the kernel cache starts empty.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import common
import torch
from boltz.model.layers.pairformer import PairformerModule
from torch import Tensor, nn

import fuseline.torch

SINGLE, PAIR = 384, 128


def pairformer(layers: int) -> nn.Module:
    with torch.device("cuda"):
        module = PairformerModule(SINGLE, PAIR, layers, v2=True)
    for weight in module.parameters():  # Boltz starts its output layers at zero.
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.5 * weight.shape[1] ** -0.5)
    return module.eval()


def arguments(n: int) -> list[Tensor]:
    with torch.device("cuda"):
        mask = (torch.arange(n) < n - 7).float()[None]
        pair_mask = mask[:, None] * mask[..., None]
        return [torch.randn(1, n, SINGLE), torch.randn(1, n, n, PAIR), mask, pair_mask]


def measure(
    call: Callable[..., tuple[Tensor, Tensor]], inputs: list[Tensor]
) -> tuple[Tensor, list[float]]:
    """The pair result, with the seconds by the wall clock and the peak of new memory in MiB."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held, begun = torch.cuda.memory_allocated(), time.perf_counter()
    _, z = call(*inputs)
    torch.cuda.synchronize()
    return z, [time.perf_counter() - begun, (torch.cuda.max_memory_allocated() - held) / 2**20]


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    print(torch.cuda.get_device_name())
    module, rows = pairformer(48), []
    with (
        tempfile.TemporaryDirectory() as cache,
        torch.no_grad(),
        torch.autocast("cuda", torch.bfloat16),
    ):
        os.environ["FUSELINE_CACHE_DIR"] = cache
        fast = fuseline.torch.accelerate(module)
        for name, n in [("the first", 256), ("the same again", 256), ("a new N", 320)]:
            inputs = arguments(n)
            (actual, ours), (expected, theirs) = (measure(each, inputs) for each in (fast, module))
            rows.append(
                [name, n, *ours, *theirs, common.require_close(name, actual, expected, 5e-2)]
            )
    common.print_table(
        ["call", "N", "seconds", "MiB", "PyTorch's seconds", "PyTorch's MiB", "difference"], rows
    )
