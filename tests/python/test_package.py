"""The package as it is installed: its programs, its stubs, and its neighbours."""

import ast
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fuseline
import onnx_models
from fuseline import _native

PACKAGE = Path(fuseline.__file__).parent


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, text=True, capture_output=True, timeout=300)


def program(name, *arguments):
    scripts = importlib.metadata.distribution("fuseline").entry_points.select(
        group="console_scripts"
    )
    module, function = scripts[name].value.split(":")
    return python(f"import sys, {module}; sys.exit({module}.{function}())", *arguments)


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(onnx_models.affine())
    return path


def test_the_version_is_that_of_the_distribution():
    assert fuseline.__version__ == importlib.metadata.version("fuseline")


def test_fuseline_runs_a_model(model, tmp_path):
    inputs = onnx_models.affine_inputs(3)
    np.savez(tmp_path / "in.npz", **inputs)
    files = ["--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    assert program("fuseline", "run", model, *files).returncode == 0
    assert np.array_equal(np.load(tmp_path / "out.npz")["y"], onnx_models.affine_result(inputs))


def test_graph_dump_prints_a_plan(model):
    finished = program("graph-dump", model, "--stage=plan", "--format=json")
    assert json.loads(finished.stdout)["launches"] > 0


def test_the_programs_keep_their_exit_codes():
    assert program("fuseline", "run", "absent.onnx").returncode == 1
    assert program("fuseline", "--no-such-flag").returncode == 2


def test_the_stubs_name_what_the_module_has():
    def declared(scope):
        return {
            getattr(node, "name", None) or node.target.id: node
            for node in scope.body
            if not isinstance(node, ast.Expr | ast.Import | ast.ImportFrom)
        }

    def public(names):
        return {name for name in names if not name.startswith("_")}

    stubs = declared(ast.parse((PACKAGE / "_native.pyi").read_text()))
    assert public(stubs) == public(vars(_native))
    for name, node in stubs.items():
        if isinstance(node, ast.ClassDef):
            assert public(declared(node)) == public(vars(getattr(_native, name)))
    assert (PACKAGE / "py.typed").exists()


def test_importing_it_imports_no_framework():
    code = "import sys, fuseline; print({'torch', 'ray', 'onnx', 'cupy'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


USE_ALL = """
import sys, numpy as np
path = sys.argv[1]
inputs = {"x": np.ones((2, 4), np.float32), "b": np.ones((2, 3), np.float32)}
ours = fuseline.Session(path).run(inputs)["y"]
theirs = onnxruntime.InferenceSession(path).run(["y"], inputs)[0]
weight = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
onnx.checker.check_model(path)
assert np.array_equal(ours, theirs)
assert np.array_equal(ours, torch.ones(2, 4) @ torch.tensor(weight) + 1)
"""


# Each of the three comes once before Fuseline and once after it, and so does each pair of them.
@pytest.mark.parametrize(
    "order", ["fuseline, onnx, onnxruntime, torch", "torch, onnxruntime, onnx, fuseline"]
)
def test_it_works_beside_other_users_of_protobuf(order, model):
    finished = python(f"import {order}\n{USE_ALL}", model)
    assert finished.returncode == 0, finished.stderr
    assert "protobuf" not in finished.stderr.lower()
