"""collect_notices.py FOLDER: gathers the licence texts of what the wheel bundles or compiles in.

tools/wheel runs it in the environment that it builds with.
"""

import importlib.metadata
import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

PREFIX = Path(sys.prefix)
CONDA_PACKAGES = ["cli11", "libabseil-static", "libhwy", "libprotobuf", "nlohmann_json", "xxhash"]
PYTHON_PACKAGES = ["nanobind", "nvidia-nvtx", "onednn-cpu-gomp", "onnx"]
# The packages of GCC have its exception to the GPL, but not the GPL, which those of binutils have.
GCC_PACKAGES = ["libgcc-devel_linux-64", "libgomp", "libstdcxx-devel_linux-64"]
GCC_EXCEPTION = PREFIX / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION"


def conda_package(name: str) -> tuple[str, Path]:
    """Gives its version and its folder of licences."""
    records = (json.loads(path.read_text()) for path in PREFIX.glob("conda-meta/*.json"))
    [record] = (record for record in records if record["name"] == name)
    return record["version"], Path(record["extracted_package_dir"], "info/licenses")


def python_package(name: str) -> tuple[str, list[Path]]:
    """Gives its version and its notices."""
    distribution = importlib.metadata.distribution(name)
    notices = [
        Path(file.locate())
        for file in distribution.files or []
        if file.name.upper() in ("LICENSE", "LICENSE.TXT", "NOTICE", "THIRD-PARTY-PROGRAMS")
    ]
    return distribution.version, notices


def collect(folder: Path) -> None:
    def add(name: str, version: str, notices: Iterable[Path]) -> None:
        target = folder / f"{name}-{version}"
        target.mkdir(parents=True)
        if not [shutil.copy(notice, target) for notice in notices]:
            sys.exit(f"{name} has no licence text")

    for name in CONDA_PACKAGES:
        version, licences = conda_package(name)
        add(name, version, licences.iterdir())
    for name in PYTHON_PACKAGES:
        add(name, *python_package(name))
    gpl = conda_package("binutils_impl_linux-64")[1] / "COPYING3"
    for name in GCC_PACKAGES:
        add(name, conda_package(name)[0], [gpl, GCC_EXCEPTION])


if __name__ == "__main__":
    collect(Path(sys.argv[1]))
