"""The triangle multiplicative update, triangle attention and the transition, as PyTorch modules."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import common
import torch
from torch import Tensor, nn

HIDDEN = 128
PAIR_AXES = {0: "batch", 1: "n", 2: "n"}


class LeaderboardBlock(nn.Module):
    """The form of GPU MODE's `trimul` problem, with its names for the weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.left_proj = nn.Linear(width, HIDDEN, bias=False)
        self.right_proj = nn.Linear(width, HIDDEN, bias=False)
        self.left_gate = nn.Linear(width, HIDDEN, bias=False)
        self.right_gate = nn.Linear(width, HIDDEN, bias=False)
        self.out_gate = nn.Linear(width, HIDDEN, bias=False)
        self.to_out_norm = nn.LayerNorm(HIDDEN)
        self.to_out = nn.Linear(HIDDEN, width, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=1 / math.sqrt(len(weight)) if weight.dim() == 2 else 1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        z = self.norm(x)
        mask = mask.unsqueeze(-1).to(z.dtype)
        a = self.left_proj(z) * mask * self.left_gate(z).sigmoid()
        b = self.right_proj(z) * mask * self.right_gate(z).sigmoid()
        t = torch.einsum("bikh,bjkh->bijh", a, b)
        y: Tensor = self.to_out(self.to_out_norm(t) * self.out_gate(z).sigmoid())
        return y


class PackedBlock(nn.Module):
    """The form of real models: packed projections, the gate last, and a residual."""

    def __init__(self, width: int, incoming: bool) -> None:
        super().__init__()
        self.equation = "bkih,bkjh->bijh" if incoming else "bikh,bjkh->bijh"
        self.norm_in = nn.LayerNorm(width)
        self.values = nn.Linear(width, 2 * HIDDEN, bias=False)
        self.gates = nn.Linear(width, 2 * HIDDEN, bias=False)
        self.norm_out = nn.LayerNorm(HIDDEN)
        self.project_out = nn.Linear(HIDDEN, width, bias=False)
        self.gate_out = nn.Linear(width, width, bias=False)
        randomize(self)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        z = self.norm_in(x)
        a, b = (self.values(z) * self.gates(z).sigmoid() * mask.unsqueeze(-1)).chunk(2, dim=-1)
        t = self.norm_out(torch.einsum(self.equation, a, b))
        y: Tensor = x + self.project_out(t) * self.gate_out(z).sigmoid()
        return y


class TriangleAttention(nn.Module):
    """Round the starting node, with four heads, a gate and a residual."""

    HEADS = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.projections = nn.ModuleList(nn.Linear(width, HIDDEN, bias=False) for _ in "qkv")
        self.pair_bias = nn.Linear(width, self.HEADS, bias=False)
        self.gates = nn.Linear(width, HIDDEN, bias=False)
        self.project_out = nn.Linear(HIDDEN, width, bias=False)
        randomize(self)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        z = self.norm(x)
        head_width = HIDDEN // self.HEADS
        heads = (*z.shape[:-1], self.HEADS, head_width)
        q, k, v = (project(z).view(heads).transpose(2, 3) for project in self.projections)
        scores = (q / math.sqrt(head_width)) @ k.transpose(3, 4)
        scores = scores + ((mask - 1) * 1e9)[:, :, None, None]
        scores = scores + self.pair_bias(z).permute(0, 3, 1, 2).unsqueeze(1)
        mixed = (scores.softmax(dim=-1) @ v).transpose(2, 3).flatten(3)
        y: Tensor = x + self.project_out(mixed * self.gates(z).sigmoid())
        return y


class Transition(nn.Module):
    """SwiGLU, four times as wide inside, with a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gates = nn.Linear(width, 4 * width, bias=False)
        self.values = nn.Linear(width, 4 * width, bias=False)
        self.project_out = nn.Linear(4 * width, width, bias=False)
        randomize(self)

    def forward(self, x: Tensor) -> Tensor:
        z = self.norm(x)
        y: Tensor = x + self.project_out(nn.functional.silu(self.gates(z)) * self.values(z))
        return y


def randomize(module: nn.Module) -> None:
    """Weights large enough that the residual does not hide the block's own result."""
    for weight in module.parameters():
        nn.init.normal_(weight, std=1 / math.sqrt(weight.shape[1]) if weight.dim() == 2 else 1)


def export_for_any_size(module: nn.Module, inputs: dict[str, Tensor], path: Path) -> Path:
    corners = {name: tensor[:, :3, :3].contiguous() for name, tensor in inputs.items()}
    return common.export(module, corners, ["y"], path, dict.fromkeys([*inputs, "y"], PAIR_AXES))


def bench_on_gpu(
    program: Path, model: Path, inputs: dict[str, Tensor], *flags: str
) -> dict[str, Any]:
    """Times the model from C++. It makes up a normal x, as gigabytes are slow to pass in files."""
    shape = "x".join(map(str, inputs["x"].shape))
    others = {name: tensor for name, tensor in inputs.items() if name != "x"}
    return common.bench_report(
        program, model, others, f"--shape=x={shape}", "--device=cuda", *flags
    )


@dataclass(frozen=True)
class Problem:
    """One of the leaderboard's cases."""

    n: int
    batch: int
    width: int
    masked: bool = False
    cauchy: bool = False

    def __str__(self) -> str:
        return f"{self.n},{self.batch},{self.width}" + " masked" * self.masked

    def make(self) -> tuple[LeaderboardBlock, dict[str, Tensor]]:
        torch.manual_seed(self.n + self.width)
        pairs = (self.batch, self.n, self.n)
        x = torch.empty(*pairs, self.width, device="cuda")
        inputs = {
            "x": x.cauchy_(0, 2) if self.cauchy else x.normal_(),
            "mask": torch.randint(2, pairs, device="cuda")
            if self.masked
            else torch.ones(pairs, device="cuda"),
        }
        return LeaderboardBlock(self.width).cuda(), inputs


def exact_result(module: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    """What `module` gives in float32, without TF32."""
    torch.set_float32_matmul_precision("highest")
    with torch.no_grad():
        y: Tensor = module(*inputs.values())
    return y


def tolerance_used(what: str, actual: Tensor, expected: Tensor) -> float:
    """The largest share of the leaderboard's tolerance that any element uses. Raises past 1."""
    error = actual.to(expected).sub(expected).abs_()
    used = float(error.div_(expected.abs().mul_(2e-2).add_(2e-2)).max())
    if not used <= 1:
        raise RuntimeError(f"{what} is wrong: its error is {used:.2f} times the tolerance")
    return used
