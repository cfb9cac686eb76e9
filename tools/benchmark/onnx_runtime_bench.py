"""Times ONNX Runtime on the CPU as `fuseline bench` times Fuseline, and prints JSON.

It is a process of its own, without PyTorch, so that its peak memory can be told apart.
Arguments: MODEL INPUTS.npz OUTPUTS.npz THREADS SECONDS
"""

import json
import resource
import statistics
import sys
import time

import numpy as np
import onnxruntime

WARM_UP_CALLS = 3
MOST_CALLS = 200
FEWEST_CALLS = 5


def bench(model: str, inputs_file: str, outputs_file: str, threads: str, seconds: str) -> None:
    interpreter_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    inputs = dict(np.load(inputs_file))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    outputs = {
        name: np.empty_like(result)
        for name, result in zip(names, session.run(names, inputs), strict=True)
    }

    # Bound buffers keep Python's conversions, and the allocation of outputs, out of the time.
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def time_one_call() -> float:
        begun = time.perf_counter()
        session.run_with_iobinding(binding)
        return (time.perf_counter() - begun) * 1e6

    for _ in range(WARM_UP_CALLS):
        time_one_call()
    deadline = time.perf_counter() + float(seconds)
    times: list[float] = []
    while len(times) < FEWEST_CALLS or (len(times) < MOST_CALLS and time.perf_counter() < deadline):
        times.append(time_one_call())
    np.savez(outputs_file, **outputs)
    report = {"median_us": statistics.median(times), "interpreter_kb": interpreter_kb}
    print(json.dumps(report))


if __name__ == "__main__":
    bench(*sys.argv[1:])
