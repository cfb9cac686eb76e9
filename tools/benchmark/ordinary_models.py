"""Nine ordinary models in float16, against torch.compile. All are replayed as CUDA graphs.

The weights are random, and the configurations are the defaults of transformers and torchvision.
Every second text is padded by a quarter. PyTorch's convolutions are channels-last. An error is the
norm of the difference from float32, over that of the result. The exports need onnxscript.
"""

import argparse
import collections
import copy
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import common
import torch
from torch import Tensor, nn

import fuseline
import fuseline.torch

DEVICE: Final = "cuda"
MOST_ERROR = 2e-2
OUR_RUNNERS = ("Fuseline", "fullgraph", "from ONNX")
RUNNERS = (*OUR_RUNNERS, "PyTorch", "torch.compile")


@dataclass(frozen=True)
class Case:
    module: nn.Module
    inputs: dict[str, Tensor]


class LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def transformer(kind: str, **options: object) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **options)
    return transformers.AutoModel.from_config(config)


def text_model(kind: str, batch: int, length: int, **options: object) -> Case:
    model = transformer(kind, **options)
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[::2, length * 3 // 4 :] = 0
    tokens = torch.randint(4, model.config.vocab_size, (batch, length))
    inputs = {"input_ids": tokens, "attention_mask": mask}
    return Case(LastHiddenState(model, *inputs), inputs)


def vision_transformer(batch: int) -> Case:
    inputs = {"pixel_values": torch.randn(batch, 3, 224, 224).half()}
    return Case(LastHiddenState(transformer("vit"), *inputs), inputs)


def speech_encoder(batch: int) -> Case:
    inputs = {"input_features": torch.randn(batch, 80, 3000).half()}
    return Case(LastHiddenState(transformer("whisper").encoder, *inputs), inputs)


def image_model(name: str, batch: int) -> Case:
    import torchvision

    module = torchvision.models.get_model(name)
    # As made, BatchNorm does nothing, and the values of a deep stack then overflow or vanish.
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    module(torch.randn(8, 3, 224, 224))
    return Case(module, {"images": torch.randn(batch, 3, 224, 224).half()})


ESM_2 = {
    "vocab_size": 33,
    "pad_token_id": 1,
    "hidden_size": 1280,
    "num_attention_heads": 20,
    "intermediate_size": 5120,
    "position_embedding_type": "rotary",
}
CASES: dict[str, Callable[[], Case]] = {
    "bert_1x128": partial(text_model, "bert", 1, 128),
    "bert_32x512": partial(text_model, "bert", 32, 512),
    "esm2_4x1024": partial(text_model, "esm", 4, 1024, **ESM_2),
    "gpt2_8x1024": partial(text_model, "gpt2", 8, 1024),
    "vit_32": partial(vision_transformer, 32),
    "whisper_8": partial(speech_encoder, 8),
    "resnet50_1": partial(image_model, "resnet50", 1),
    "resnet50_64": partial(image_model, "resnet50", 64),
    "mobilenet_64": partial(image_model, "mobilenet_v2", 64),
}


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())


def export(case: Case, path: Path) -> Path:
    """By the default exporter: the older one mixes up the types of a float16 attention.

    Its optimizer folds a BatchNorm into the weights in float16 arithmetic. That makes another
    function, which for ResNet-50 is 2e-2 from the module's even if it is run in float32.
    """
    torch.onnx.export(
        case.module,
        tuple(case.inputs.values()),
        path,
        input_names=list(case.inputs),
        output_names=["y"],
        optimize=not has_batch_norm(case.module),
        verbose=False,
    )
    return path


def call_of(runner: str, case: Case) -> Callable[[], Tensor]:
    if runner == "from ONNX":
        with tempfile.TemporaryDirectory() as folder:
            session = fuseline.Session(export(case, Path(folder) / "model.onnx"), device=DEVICE)
        return lambda: session.run(case.inputs)["y"]
    module, inputs = copy.deepcopy(case.module), list(case.inputs.values())
    if has_batch_norm(module):
        module = module.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    if runner in ("Fuseline", "fullgraph"):
        return partial(fuseline.torch.accelerate(module, fullgraph=runner == "fullgraph"), *inputs)
    return partial(module if runner == "PyTorch" else torch.compile(module, dynamic=False), *inputs)


def captured(call: Callable[[], Tensor]) -> tuple[Callable[[], object], Tensor]:
    """The replay of `call`, and the tensor that it writes."""
    results: list[Tensor] = []
    common.as_cuda_graph(call)  # Under a capture, transformers makes masks that it otherwise skips.
    return common.as_cuda_graph(lambda: results.append(call())), results[-1]


def print_kernels(title: str, replay: Callable[[], object]) -> None:
    """A kernel that starts early is charged only from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    kernels = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    times, done = collections.defaultdict(list), 0.0
    for kernel in sorted(kernels, key=lambda x: x.time_range.end):
        times[kernel.name[:60]].append(kernel.time_range.end - max(kernel.time_range.start, done))
        done = kernel.time_range.end
    print(title)
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(each):8.0f} {len(each):4} x {name}:", *(f"{us:.1f}" for us in each[:12]))


def measure(name: str, arguments: argparse.Namespace) -> tuple[dict[str, float], list[str]]:
    """Each runner's time, and those of ours whose error is over the limit."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        case = CASES[name]()
    case.module.eval().half()
    exact = copy.deepcopy(case.module).float()(
        *(x.float() if x.is_floating_point() else x for x in case.inputs.values())
    )
    times, inexact = {}, []
    for runner in arguments.runners:
        call = call_of(runner, case)  # It holds the weights that the replay reads.
        replay, result = captured(call)
        times[runner] = common.median_us(replay, seconds=0.1)
        error = float((result - exact).norm() / exact.norm())
        print(f"{name}, {runner}: {times[runner]:.0f} us, error {error:.1e}", flush=True)
        if runner in OUR_RUNNERS and not error <= MOST_ERROR:
            inexact.append(f"{name} in {runner}")
        if arguments.kernels:
            print_kernels(f"{name}, {runner}", replay)
    return times, inexact


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time")
    arguments = parser.parse_args(argv)
    rows: list[list[object]] = []
    gains = []
    failures = []
    with torch.no_grad():
        for name in arguments.models:
            times, inexact = measure(name, arguments)
            failures += inexact
            rows.append([name, *map(times.get, RUNNERS), None])
            if times.keys() >= {"Fuseline", "torch.compile"}:
                gains.append(times["torch.compile"] / times["Fuseline"])
                rows[-1][-1] = gains[-1]
    if gains:
        rows.append(["geomean", *[None] * len(RUNNERS), statistics.geometric_mean(gains)])
    print(torch.cuda.get_device_name())
    common.print_table(["us", *RUNNERS, "speed over torch.compile"], rows)
    if failures:
        raise RuntimeError(f"the error is over {MOST_ERROR} for {', '.join(failures)}")
