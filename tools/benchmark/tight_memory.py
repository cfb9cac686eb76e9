"""A Pairformer block in bfloat16 on a card that has little memory left, and on the whole card.

--modules is as for `trunk_parts`. The limit is PyTorch's, on all that it allocates, so it holds the
block's input and output too.
"""

import argparse
import statistics
from pathlib import Path

import common
import torch
import trunk_parts

import fuseline.torch

GIB = 2**30
ROUNDS = 3


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=Path, required=True)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--gibibytes", type=float, default=23, help="the limit")
    arguments = parser.parse_args(argv)
    part = trunk_parts.parts_in(arguments.modules)["block"]
    card_bytes = torch.cuda.mem_get_info()[1]
    shares = [arguments.gibibytes * GIB / card_bytes, 1.0]
    times: dict[float, list[float]] = {share: [] for share in shares}
    peaks: dict[float, float] = {}
    samples: dict[float, torch.Tensor] = {}
    with torch.no_grad():
        fast = fuseline.torch.accelerate(trunk_parts.with_random_weights(part.make(), 1))
        small = [trunk_parts.make_input(name, 72) for name in part.inputs]
        inputs = [trunk_parts.make_input(name, arguments.size) for name in part.inputs]
        # The two take turns, since a card slows as it warms.
        for share in shares * ROUNDS:
            fast(*small)  # A call of other sizes ends the slicing.
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(share)
            samples[share] = fast(*inputs)[1][0, ::97].cpu()
            torch.cuda.reset_peak_memory_stats()
            times[share].append(common.time_one_call(lambda: fast(*inputs), "cuda") / 1e3)
            peaks[share] = torch.cuda.max_memory_reserved() / GIB
    common.require_close("the result in slices", samples[shares[0]], samples[1.0], 2e-2)
    print(torch.cuda.get_device_name())
    common.print_table(
        ["limit, GiB", "peak, GiB", "ms"],
        ([x * card_bytes / GIB, peaks[x], statistics.median(times[x])] for x in shares),
    )
