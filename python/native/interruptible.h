#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "graph/interrupt.h"

namespace fuseline::python {

// Releases the GIL for work that may be long. Python's signal handlers still run during it, and
// what they raise, such as KeyboardInterrupt, ends it.
class Interruptible {
  static void run_signal_handlers() {
    // Python runs them on the main thread only. glibc 2.28 has no gettid.
    if (syscall(SYS_gettid) != getpid()) return;
    const nanobind::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) nanobind::raise_python_error();
  }

  nanobind::gil_scoped_release release_;
  InterruptScope scope_{run_signal_handlers};
};

}  // namespace fuseline::python
