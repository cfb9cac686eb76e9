"""Predicts a structure with Boltz-2 as it is shipped, and again with one line added.

Needs a GPU and `pip install "boltz[cuda]"`. docs/structure-models.md describes what it prints.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import made_up
import torch
from boltz.model.models.boltz2 import Boltz2
from torch import Tensor, nn

import fuseline.torch

# The defaults of `boltz predict`, which take the place of a checkpoint's.
SETTINGS: dict[str, Any] = {
    "predict_args": {
        "recycling_steps": 3,
        "sampling_steps": 200,
        "diffusion_samples": 1,
        "max_parallel_samples": 5,
    },
    "pairformer_args": {"num_blocks": 64, "num_heads": 16, "dropout": 0.0, "v2": True},
    "msa_args": {"msa_s": 64, "msa_blocks": 4, "msa_dropout": 0.0, "z_dropout": 0.0},
    "diffusion_process_args": {"sigma_min": 0.0001, "alignment_reverse_diff": True},
    "steering_args": {
        "fk_steering": False,
        "physical_guidance_update": False,
        "contact_guidance_update": True,
        "num_gd_steps": 20,
    },
    "ema": False,
}
COMPARED = ("s", "z", "plddt", "pae")


class Prediction(NamedTuple):
    results: dict[str, Tensor]
    seconds: dict[str, float]  # Of each stage.
    peak_bytes: int  # In PyTorch's allocator, with the weights and the features.

    def __str__(self) -> str:
        stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.seconds.items())
        total = sum(self.seconds.values())
        return f"{total:6.2f} s ({stages}), {self.peak_bytes / 2**30:.1f} GiB"


def load(checkpoint: Path | None, use_kernels: bool) -> nn.Module:
    if checkpoint:
        model = Boltz2.load_from_checkpoint(
            checkpoint, map_location="cpu", weights_only=False, use_kernels=use_kernels, **SETTINGS
        )
        return model.eval().cuda()
    print("No checkpoint is given, so the weights are random, and the structure means nothing.")
    torch.manual_seed(0)
    slow_start = "boltz.model.layers.initialize.trunc_normal_init_"
    with torch.device("cuda"), mock.patch(slow_start):
        model = Boltz2(use_kernels=use_kernels, **made_up.ARCHITECTURE, **SETTINGS)
    made_up.randomize(model)
    return model.eval()


def predict(model: nn.Module, features: dict[str, Tensor]) -> Prediction:
    """One step of Lightning's `predict` with `precision="bf16-mixed"`, always from one seed."""
    times = []

    def note_time() -> None:
        torch.cuda.synchronize()
        times.append(time.perf_counter())

    def timed_sample(**arguments: Any) -> Any:
        note_time()
        structure = sample(**arguments)
        note_time()
        return structure

    sample = model.structure_module.sample
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    with (
        mock.patch.object(model.structure_module, "sample", timed_sample),
        torch.inference_mode(),
        torch.autocast("cuda", torch.bfloat16),
    ):
        note_time()
        results = model.predict_step(features, 0)
        note_time()
    if results["exception"]:
        raise MemoryError("Boltz ran out of GPU memory")
    stages = ("trunk", "diffusion", "confidence")
    return Prediction(
        {name: results[name].float().cpu() for name in (*COMPARED, "coords")},
        {name: times[i + 1] - times[i] for i, name in enumerate(stages)},
        torch.cuda.max_memory_allocated(),
    )


def describe_difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str:
    """Each is a root mean square: relative for the tensors, and over the atoms for coordinates."""
    errors = [f"{x} {(actual[x] - expected[x]).norm() / expected[x].norm():.1e}" for x in COMPARED]
    atoms = expected["coords"]
    deviation, radius = (
        x.square().sum(-1).mean().sqrt() for x in (actual["coords"] - atoms, atoms - atoms.mean(1))
    )
    return f"{', '.join(errors)}; atoms {deviation:.3f} A, at a radius of {radius:.1f} A"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="such as ~/.boltz/boltz2_conf.ckpt")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 1024])
    parser.add_argument("--msa-rows", type=int, default=1024)
    parser.add_argument("--no-kernels", action="store_true", help="without cuEquivariance")
    arguments = parser.parse_args()
    for name in ("CUEQ_DEFAULT_CONFIG", "CUEQ_DISABLE_AOT_TUNING"):  # As `boltz predict` does.
        os.environ.setdefault(name, "1")

    model = load(arguments.checkpoint, use_kernels=not arguments.no_kernels)
    fast = fuseline.torch.accelerate(model)  # The one line.

    for tokens in arguments.tokens:
        features = made_up.features(tokens, arguments.msa_rows)
        features = {name: value.cuda() for name, value in features.items()}
        print(f"{tokens} tokens on {torch.cuda.get_device_name()}")
        last = []
        for name, each in (("Boltz as shipped", model), ("with Fuseline", fast)):
            for call in ("first call", "again"):
                prediction = predict(each, features)
                print(f"  {name + ', ' + call:29}{prediction}")
            last.append(prediction)
        theirs, ours = last
        print(f"  {sum(theirs.seconds.values()) / sum(ours.seconds.values()):.2f} times as fast")
        print(f"  difference: {describe_difference(ours.results, theirs.results)}")


if __name__ == "__main__":
    main()
