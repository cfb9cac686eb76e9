"""Draws the README's chart from the tables in docs/performance.md. Needs matplotlib."""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[2] / "docs"
OURS, THEIRS = "#1f6feb", "#9aa4af"

Row = dict[str, str]


def read_rows(page: str) -> list[Row]:
    """The rows of every Markdown table, each by the headings of its columns."""
    rows: list[Row] = []
    for is_table, lines in itertools.groupby(page.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
            rows += [dict(zip(header, cells, strict=True)) for cells in body]
    return rows


def headlines(rows: list[Row]) -> dict[str, dict[str, float]]:
    """For each panel, the microseconds of each contender."""

    def across(key: Row, *columns: str) -> dict[str, float]:
        [row] = (row for row in rows if key.items() <= row.items())
        return {column: float(row[column]) for column in columns}

    triangle = {row["N, B, D"]: float(row["geomean"]) for row in rows if "geomean" in row}
    del triangle["floor"]
    batch_norm = {"op": "BatchNorm, training", "x": "64 x 64 x 512 x 512"}
    records = across({"example": "find_pattern"}, "GPU", "CPU, one thread", "plain loop")
    return {
        "Triangle block, geomean of seven shapes": triangle,
        "Six LSTM layers and a Linear": across(
            {"model": "LSTM"}, "Fuseline", "cuDNN persistent, fp16", "cuDNN, fp32", "PyTorch"
        ),
        "BatchNorm in training, 4 GiB": across(batch_norm, "Fuseline", "torch.compile", "PyTorch"),
        "find_pattern, 100,000 host records": {
            name if name == "plain loop" else f"Fuseline, {name}": time
            for name, time in records.items()
        },
    }


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    panels = headlines(read_rows((DOCS / "performance.md").read_text()))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fuseline", "font.size": 9})
    figure, grid = plt.subplots(2, 2, figsize=(9.5, 3.6), layout="constrained")
    for axes, (title, times) in zip(grid.flat, panels.items(), strict=True):
        colours = [OURS if name.startswith("Fuseline") else THEIRS for name in times]
        axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times.values())))
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.supxlabel("Microseconds a call on one H100; shorter is better", fontsize=9)
    figure.savefig(DOCS / "images/headlines.svg", metadata={"Date": None, "Creator": None})
