"""The entry points of the two programs, which are one executable beside the extension module."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from fuseline import _native

EXECUTABLE = Path(_native.__file__).with_name("fuseline-programs")


def _become(name: str) -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(EXECUTABLE, [name, *sys.argv[1:]])


def fuseline() -> NoReturn:
    _become("fuseline")


def graph_dump() -> NoReturn:
    _become("graph-dump")
