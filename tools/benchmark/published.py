"""Published models, checked against ONNX Runtime at two shapes each, with launches and times.

The models come from Hugging Face, through the packages huggingface_hub, timm and transformers.
An error is a share of the largest value that ONNX Runtime gives. "Export" is the error of the graph
as fused for an H100, written by `graph-dump --format onnx` and run by ONNX Runtime itself.
"""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import common
import onnxruntime
import torch
from torch import Tensor, nn

TOKEN_AXES = {0: "batch", 1: "length"}

Tensors = dict[str, Tensor]


class FirstOutput(nn.Module):
    """Calls a model of the transformers library with these keywords."""

    def __init__(self, model: nn.Module, keywords: Sequence[str]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.keywords, inputs, strict=True)))[0]


def export_text_model(model: nn.Module, inputs: Tensors, path: Path) -> Path:
    axes = dict.fromkeys([*inputs, "y"], TOKEN_AXES)
    return common.export(FirstOutput(model, list(inputs)), inputs, ["y"], path, axes)


def padded_tokens(batch: int, length: int) -> Tensors:
    mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    return {"input_ids": torch.randint(30000, (batch, length)), "attention_mask": mask.long()}


def sentences(batch: int, length: int) -> Tensors:
    return padded_tokens(batch, length) | {"token_type_ids": torch.randint(2, (batch, length))}


def images(*shape: int) -> Tensors:
    return {"x": torch.randn(shape)}


def make_minilm(path: Path, trained: bool) -> Path:
    import huggingface_hub
    import transformers

    if trained:
        return Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return export_text_model(transformers.BertModel(config), sentences(2, 8), path)


def make_resnet(path: Path, trained: bool) -> Path:
    if trained:
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    else:
        import torchvision

        model = torchvision.models.resnet18()
        model(torch.randn(8, 3, 64, 64))  # Gives the BatchNorms statistics of their own.
    axes = {"x": {0: "batch", 2: "height", 3: "width"}, "y": {0: "batch"}}
    return common.export(model, images(1, 3, 64, 64), ["y"], path, axes)


def make_gpt(path: Path, trained: bool) -> Path:
    from transformers import GPT2Config, GPT2LMHeadModel

    if trained:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
    else:
        model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    return export_text_model(model, padded_tokens(2, 8), path)


@dataclass(frozen=True)
class Subject:
    make_model: Callable[[Path, bool], Path]
    make_inputs: Callable[..., Tensors]
    sizes: Sequence[tuple[int, ...]]  # The arguments of `make_inputs`.


SUBJECTS = {
    "all-MiniLM-L6-v2": Subject(make_minilm, sentences, [(1, 16), (8, 128)]),
    "resnet18": Subject(make_resnet, images, [(1, 3, 224, 224), (8, 3, 160, 193)]),
    "distilgpt2": Subject(make_gpt, padded_tokens, [(1, 16), (2, 77)]),
}


def run_onnx_runtime(model: Path, inputs: Tensors) -> Tensors:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    results = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


def largest_error(what: str, actual: Tensors, expected: Tensors, precision: str) -> float:
    return max(
        common.require_close(
            f"{name} of {what}", actual[name], tensor, common.TOLERANCES[precision]
        )
        for name, tensor in expected.items()
    )


def measure(
    subject: Subject, folder: Path, trained: bool, program: Path, device: str
) -> Iterator[list[object]]:
    """A row of the table for each shape."""
    model = subject.make_model(folder / "model.onnx", trained)
    fused = folder / "fused.onnx"
    graph_dump = program.resolve().with_name("graph-dump")
    subprocess.run([graph_dump, model, "--device=h100", f"--output={fused}"], check=True)
    for sizes in subject.sizes:
        inputs = subject.make_inputs(*sizes)
        expected = run_onnx_runtime(model, inputs)
        row: list[object] = [
            "x".join(map(str, next(iter(inputs.values())).shape)),
            common.plan_of(program, model, inputs, "--device=h100")["launches"],
            largest_error("the export", run_onnx_runtime(fused, inputs), expected, "fast"),
        ]
        for precision in precisions_of(device):
            flags = [f"--device={device}", f"--precision={precision}", "--seconds=0.05"]
            ours = common.bench_fuseline(program, model, inputs, *flags)
            row += [largest_error(str(model), ours.outputs, expected, precision), ours.median_us]
        yield row


def precisions_of(device: str) -> list[str]:
    return ["strict", "fast"] if device == "cuda" else ["strict"]


def main(argv: list[str]) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, help="the models to check")
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help="download nothing: export the same architectures from transformers and torchvision",
    )
    flags = parser.parse_args(argv)
    torch.manual_seed(0)

    rows = []
    for name in flags.only or SUBJECTS:
        with tempfile.TemporaryDirectory() as folder:
            trained = not flags.random_weights
            measured = measure(SUBJECTS[name], Path(folder), trained, flags.fuseline, flags.device)
            rows += [[name, *row] for row in measured]
    print(f"On {flags.device}, against ONNX Runtime {onnxruntime.__version__}")
    runs = [f"{name}, {what}" for name in precisions_of(flags.device) for what in ["error", "us"]]
    common.print_table(["model", "input", "launches on an H100", "export", *runs], rows)
