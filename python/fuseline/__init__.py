"""Runs ONNX models fused into a few kernels, on an NVIDIA GPU or on the CPU.

`fuseline.torch` and `fuseline.ray` are imported on first use, because each needs its library.
"""

import importlib
from types import ModuleType

from fuseline import _native
from fuseline._session import Session

__all__ = ["Session"]
__version__: str = _native.VERSION

# Pickles name the class by this, so it must not depend on the package's layout.
Session.__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    if name in ("ray", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
