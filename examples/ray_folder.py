"""Runs a model on a folder of inputs, on a Ray cluster.

Each NAME.npz in INPUTS holds the arrays of one call, of any size, and gives NAME.npz in OUTPUTS.
Both folders must be at the same paths on all nodes. Results that exist are kept, so a run that was
interrupted can be repeated. RAY_ADDRESS chooses the cluster; without one, Ray starts its own.
"""

import argparse
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import ray
from tqdm import tqdm

import fuseline
import fuseline.ray


def read(row: dict[str, Any], folder: Path, names: list[str]) -> dict[str, Any]:
    with np.load(folder / row["file"]) as arrays:
        if missing := [name for name in names if name not in arrays]:
            raise ValueError(f"{row['file']} lacks the inputs {missing}")
        return row | {name: arrays[name] for name in names}


def write(row: dict[str, Any], folder: Path, names: list[str]) -> dict[str, Any]:
    # Ray repeats the work of a process that dies, so a file appears whole or not at all.
    partial = folder / f".{uuid.uuid4()}.partial"
    with partial.open("wb") as file:
        np.savez(file, **{name: row[name] for name in names})
    partial.replace(folder / row["file"])
    return {"file": row["file"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=lambda path: Path(path).resolve(), metavar=name.upper())
    parser.add_argument(
        "--actors", type=int, help="the most sessions; by default, one for each GPU"
    )
    arguments = parser.parse_args()
    inputs, outputs = arguments.inputs, arguments.outputs

    files = sorted(path.name for path in inputs.glob("*.npz"))
    if not files:
        parser.error(f"there is no .npz file in {inputs}")
    if inputs == outputs:
        parser.error("INPUTS and OUTPUTS must be different folders")
    session = fuseline.Session(arguments.model)
    outputs.mkdir(parents=True, exist_ok=True)
    pending = [{"file": file} for file in files if not (outputs / file).exists()]
    if pending:
        ray.data.DataContext.get_current().enable_progress_bars = False
        # A block for each file spreads large and small ones over the actors.
        rows = ray.data.from_items(pending, override_num_blocks=len(pending))
        rows = rows.map(read, fn_args=(inputs, session.input_names))
        rows = fuseline.ray.predict(rows, session, actors=arguments.actors)
        rows = rows.map(write, fn_args=(outputs, session.output_names))
        with tqdm(total=len(files), initial=len(files) - len(pending), unit="file") as progress:
            for _ in rows.iter_rows():
                progress.update()
    print(f"{len(files)} results are in {outputs}")


if __name__ == "__main__":
    main()
