"""A session as a guest in its process: forks, signals and the limits on threads.

Each program runs in an interpreter of its own, which is ended if it hangs.
"""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import multiprocessing, os, signal, threading
import numpy as np
from onnx_models import parse

def new_session(graph, threads=3, **weights):
    import fuseline
    return fuseline.Session(parse(graph, **weights), device="cpu", threads=threads)

def holds_in_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    return child.exitcode == 0
"""

# It takes threads in a convolution, in a product of oneDNN's, and in a loop.
MIXED_MODEL = """
def mixed_session(threads=3):
    graph = '''g (float[1, 32, n] x) => (float[1, m, m] y) {
        c = Conv(x, w)
        t = Transpose<perm = [0, 2, 1]>(c)
        p = MatMul(t, c)
        y = Sqrt(p)
    }'''
    return new_session(graph, threads, w=np.ones((64, 32, 2), np.float32))

def check(session, n=1000):
    y = session.run({"x": np.ones((1, 32, n), np.float32)})["y"]
    assert y.shape == (1, n - 1, n - 1) and (y == 512).all()
"""


def run_program(*parts, **environment):
    program = "\n".join(textwrap.dedent(part) for part in (PRELUDE, *parts))
    with subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        start_new_session=True,
    ) as process:
        try:
            process.wait(timeout=60)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0


def test_a_child_runs_inherited_and_new_sessions():
    run_program(
        MIXED_MODEL,
        """
        session = mixed_session()
        check(session)
        def in_child():
            check(session)
            check(mixed_session())
            assert holds_in_child(lambda: check(session, 900))
        assert holds_in_child(in_child)
        check(session)
        """,
    )


def test_a_child_imports_fuseline_after_its_parent_used_only_pytorch():
    run_program(
        MIXED_MODEL,
        """
        import torch
        torch.set_num_threads(3)
        torch.ones(1 << 22).exp()
        assert holds_in_child(lambda: check(mixed_session()))
        """,
    )


def test_a_child_is_forked_while_other_threads_hold_the_session():
    run_program(
        """
        # Each new length compiles the model again, under the session's lock.
        steps = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(200))
        body = f"{steps} y = Expand(v200, length)"
        session = new_session(f"g (float[n] v0, int64[1] length) => (float[m] y) {{ {body} }}")
        def check_length(n):
            inputs = {"v0": np.ones(1, np.float32), "length": np.array([n])}
            assert session.run(inputs)["y"].tolist() == [1] * n
        is_done = threading.Event()
        def keep_busy():
            while not is_done.is_set():
                for n in range(2, 50):
                    check_length(n)
        other = threading.Thread(target=keep_busy)
        other.start()
        results = [holds_in_child(lambda: check_length(99)) for _ in range(10)]
        is_done.set()
        other.join()
        assert all(results)
        """,
    )


# A graph, its weights, and its inputs for a size: one at which a single step takes minutes.
LONG_STEPS = {
    "loop": (
        """g (int64 trips, float[1] x) => (float[1] y) {
            y = Loop(trips, , x) <body = f (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
                on = Identity(go)
                b = Cos(a)
            }>
        }""",
        "{}",
        "{'trips': np.array(n), 'x': np.ones(1, np.float32)}",
        10**15,
    ),
    "recurrent": (
        """g (float[t, 1, 1] x) => (float[1, 1, 1024] y) {
            all, y = RNN<hidden_size = 1024>(x, w, r)
        }""",
        "{'w': np.ones((1, 1024, 1), 'f'), 'r': np.eye(1024, dtype='f')[None] / 2}",
        "{'x': np.zeros((n, 1, 1), 'f')}",
        10**6,
    ),
    "product": (
        "g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }",
        "{}",
        "{'x': np.zeros((n, n), 'f')}",
        25_000,
    ),
    "convolution": (
        "g (float[1, 1, n] x) => (float[1, 256, m] y) { y = Conv(x, w) }",
        "{'w': np.ones((256, 1, 8000), 'f')}",
        "{'x': np.zeros((1, 1, 8000 + n), 'f')}",
        3 * 10**6,
    ),
    "reference": (
        "g (int64[n, n] x) => (int64[n, n] y) { y = MatMul(x, x) }",
        "{}",
        "{'x': np.zeros((n, n), np.int64)}",
        4000,
    ),
}


@pytest.mark.parametrize("step", LONG_STEPS)
def test_ctrl_c_ends_a_long_step_and_leaves_the_session_usable(step):
    graph, weights, inputs, size = LONG_STEPS[step]
    run_program(
        f"session = new_session({graph!r}, **{weights})",
        f"""
        import time
        inputs = lambda n: {inputs}
        before = session.run(inputs(3))["y"]
        # By processor time, which a busy machine does not stretch.
        signal.signal(signal.SIGPROF, signal.default_int_handler)
        long_inputs = inputs({size})
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, 0.5)
        try:
            session.run(long_inputs)
        except KeyboardInterrupt:
            assert time.process_time() - start < 15, "the step ran on"
        else:
            raise AssertionError("the call was not interrupted")
        assert np.array_equal(session.run(inputs(3))["y"], before)
        """,
    )


def test_a_handler_that_raises_nothing_runs_during_a_call_and_lets_it_go_on():
    run_program(
        f"session = new_session({LONG_STEPS['loop'][0]!r})",
        """
        inputs = lambda n: {"trips": np.array(n), "x": np.zeros(1, np.float32)}
        inner_results = []
        def handle(*_):
            inner_results.append(session.run(inputs(1))["y"].item())
            if len(inner_results) == 3:
                raise TimeoutError
            signal.setitimer(signal.ITIMER_PROF, 0.05)
        session.run(inputs(1))
        signal.signal(signal.SIGPROF, handle)
        signal.setitimer(signal.ITIMER_PROF, 0.05)
        try:
            session.run(inputs(10**15))
        except TimeoutError:
            assert inner_results == [1, 1, 1]
        """,
    )


def test_omp_num_threads_limits_the_default():
    run_program(
        MIXED_MODEL,
        """
        before = len(os.listdir("/proc/self/task"))
        check(mixed_session(threads=0))
        assert len(os.listdir("/proc/self/task")) == before
        """,
        OMP_NUM_THREADS="1",
    )
