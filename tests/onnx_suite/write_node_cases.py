"""Writes the node cases of the installed onnx package as folders, in the suite's usual layout."""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_node_model_tests


def write_tensors(folder: Path, prefix: str, values: Sequence[object]) -> None:
    """Leaves out sequences and optionals: a model that takes one is refused at load."""
    for index, value in enumerate(values):
        if isinstance(value, np.ndarray | np.generic):
            value = onnx.numpy_helper.from_array(np.asarray(value))
        if isinstance(value, onnx.TensorProto):
            onnx.save_tensor(value, folder / f"{prefix}_{index}.pb")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root: Path = parser.parse_args().folder
    warnings.simplefilter("ignore")  # Many cases overflow or divide by zero on purpose.
    for case in load_node_model_tests():
        assert case.model is not None and case.data_sets is not None
        for index, (inputs, outputs) in enumerate(case.data_sets):
            folder = root / case.name / f"test_data_set_{index}"
            folder.mkdir(parents=True, exist_ok=True)
            write_tensors(folder, "input", inputs)
            write_tensors(folder, "output", outputs)
        onnx.save(case.model, root / case.name / "model.onnx")


if __name__ == "__main__":
    main()
