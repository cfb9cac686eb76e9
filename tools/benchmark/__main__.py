"""Runs one benchmark: `python3 tools/benchmark NAME [--help]`.

A benchmark is a module in this folder that defines `main(argv: list[str]) -> None`.
"""

import argparse
import importlib
from pathlib import Path


def benchmark_names() -> list[str]:
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    return [file.stem for file in files if "\ndef main(" in file.read_text()]


parser = argparse.ArgumentParser(prog="tools/benchmark")
parser.add_argument("name", choices=benchmark_names())
parser.add_argument("argv", nargs=argparse.REMAINDER, help="the benchmark's own flags")
arguments = parser.parse_args()
importlib.import_module(arguments.name).main(arguments.argv)
