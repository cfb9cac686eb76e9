"""The entry points of the two programs."""

import os
import signal
import sys
from collections.abc import Callable

from fuseline import _native


def _run(main: Callable[[list[bytes]], int]) -> int:
    # Python's own handlers would wait until the program returns.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    return main([os.fsencode(argument) for argument in sys.argv])


def fuseline() -> int:
    return _run(_native.fuseline_main)


def graph_dump() -> int:
    return _run(_native.graph_dump_main)
