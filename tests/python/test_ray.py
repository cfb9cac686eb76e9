import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fuseline
from onnx_models import affine, affine_inputs, affine_result, parse, powers

EXAMPLE = Path(__file__).parents[2] / "examples/ray_folder.py"
FILES = 100
PATIENCE_SECONDS = 120


def ragged_batch(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def test_a_row_is_a_call_and_other_columns_pass_through():
    rows = [affine_inputs(n) | {"id": n} for n in (3, 1, 3)]
    batch = fuseline.ray.Predictor(fuseline.Session(affine()))(ragged_batch(rows))
    assert list(batch) == ["id", "y", "total"]
    assert batch["id"] == [3, 1, 3]
    for y, row in zip(batch["y"], rows, strict=True):
        assert_array_equal(y, affine_result(row))


def test_rows_of_equal_shape_are_stacked():
    model = parse("g (float[n, m] x) => (float[n, m] y) { y = CumSum(x, axis) }", axis=np.array(0))
    rows = [{"x": np.ones(m, np.float32)} for m in (2, 3, 2)]
    batch = fuseline.ray.Predictor(fuseline.Session(model), stack=True)(ragged_batch(rows))
    assert [y.tolist() for y in batch["y"]] == [[1, 1], [1, 1, 1], [2, 2]]


def test_stacking_needs_a_slice_for_each_row():
    session = fuseline.Session(parse("g (float[n, 3] x) => (float[3, n] y) { y = Transpose(x) }"))
    with pytest.raises(ValueError, match=r"'y' has shape \(3, 2\)"):
        fuseline.ray.Predictor(session, stack=True)({"x": np.ones((2, 3), np.float32)})


def test_a_missing_column_is_named():
    with pytest.raises(ValueError, match=r"columns \['b'\]"):
        fuseline.ray.Predictor(fuseline.Session(affine()))({"x": []})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes on 127.0.0.1. Each claims a GPU, which to Ray is only a number."""
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        pytest.skip("Ray probes outside addresses, so run pytest through tests/python/isolated")
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks cloud metadata servers where it runs, even if it reports nothing.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Despite its name, this makes Ray take the loopback address and not look for another.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        node = {"num_cpus": 1, "num_gpus": 1, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
        finally:
            cluster.shutdown()


def predictor_processes():
    """The process of each actor, and the node that it is on."""
    import psutil  # Ray brings it.

    return {
        process: process.parent().pid
        for process in psutil.process_iter(["cmdline"])
        if "MapBatches(Predictor)" in " ".join(process.info["cmdline"] or [])
    }


def kill_both_actors_midway(run, outputs):
    """Returns the nodes that they were on, and how many results there were by then."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while run.poll() is None and time.monotonic() < deadline:
        if any(outputs.glob("*.npz")) and len(actors := predictor_processes()) == 2:
            for actor in actors:
                actor.kill()
            return set(actors.values()), len(list(outputs.glob("*.npz")))
        time.sleep(0.05)
    return set(), None


def test_the_example_loses_nothing_when_actors_are_killed(cluster, tmp_path):
    model, inputs, outputs, log = (tmp_path / name for name in ("model.onnx", "in", "out", "log"))
    model.write_bytes(powers(8))
    inputs.mkdir()
    random = np.random.default_rng(0)
    for i in range(FILES):
        n = int(random.integers(1, 200))
        np.savez(inputs / f"{i}.npz", x=random.standard_normal((n, n), np.float32) / n**0.5)

    command = [sys.executable, EXAMPLE, model, inputs, outputs]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as run:
        try:
            nodes, done_at_the_kill = kill_both_actors_midway(run, outputs)
            assert len(nodes) == 2, f"there was not one actor on each node: {log.read_text()}"
            assert run.wait(PATIENCE_SECONDS) == 0, log.read_text()
        finally:
            run.kill()
    print(f"{done_at_the_kill} of {FILES} results were written before the kill")
    assert done_at_the_kill < FILES * 0.8
    assert f"{FILES}/{FILES}" in log.read_text()

    # Ray gives its actors OMP_NUM_THREADS=1, and the last bits depend on the number of threads.
    session = fuseline.Session(model, device="cpu", threads=1)
    assert len(list(outputs.glob("*.npz"))) == FILES
    for file in inputs.iterdir():
        expected = session.run(dict(np.load(file)))["y"]
        assert_array_equal(np.load(outputs / file.name)["y"], expected, strict=True)


def test_actors_on_cpus_leave_room_for_the_other_stages(cluster):
    import ray

    inputs = affine_inputs(24)
    with ray.init(address=cluster.address, _node_ip_address="127.0.0.1"):
        rows = ray.data.range(24).map(
            lambda row: row | {n: x[row["id"]] for n, x in inputs.items()}
        )
        session = fuseline.Session(affine(), device="cpu")
        rows = fuseline.ray.predict(rows, session, actors=2, batch_size=5, stack=True).take_all()
    rows.sort(key=lambda row: row["id"])
    assert_array_equal([row["y"] for row in rows], affine_result(inputs))
