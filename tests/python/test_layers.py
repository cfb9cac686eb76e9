"""tools/check_layers, which CI runs on the tree."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "tools/check_layers"


@pytest.mark.parametrize(
    ("file", "included", "is_allowed"),
    [
        ("backends/cuda/plan/a.cc", "passes/pass.h", True),
        ("runtime/a.cc", "backends/device.h", True),
        ("passes/loops/a.h", "backends/target.h", False),
        ("backends/cpu/a.cc", "backends/cuda/backend.h", False),
        ("runtime/a.cc", "backends/cuda/backend.h", False),
        ("python/native/a.cc", "tools/cli/command_line.h", False),
        ("include/fuseline/a.h", "graph/graph.h", False),
    ],
)
def test_an_include_must_point_down(tmp_path, file, included, is_allowed):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f'#include "{included}"\n')
    finished = subprocess.run([sys.executable, CHECK, tmp_path], text=True, capture_output=True)
    assert (finished.returncode == 0) == is_allowed
    assert (f"{file} includes {included}" in finished.stdout) != is_allowed
