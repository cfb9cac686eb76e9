"""Checks what the installed wheel of tools/wheel carries, and what it takes from the system."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

from fuseline import _native

# Each bundled library, and the package whose notice covers it.
BUNDLED = {
    "libdnnl": "onednn-cpu-gomp",
    "libgomp": "libgomp",
    "libhwy": "libhwy",
    "libprotobuf-lite": "libprotobuf",
    "libxxhash": "xxhash",
}
FROM_THE_SYSTEM = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++", "libz"}

package = Path(_native.__file__).resolve().parent
libraries = package.with_name("fuseline.libs")


def stem(library: Path) -> str:
    return re.sub(r"(-[0-9a-f]{8})?\.so.*", "", library.name)


tags = importlib.metadata.distribution("fuseline").read_text("WHEEL") or ""
assert re.findall("Tag: (.*)", tags) == ["cp311-abi3-manylinux_2_28_x86_64"], tags
assert {stem(library) for library in libraries.iterdir()} == set(BUNDLED)
assert (libraries / "libgomp.so.1").exists(), "PyTorch would load a second OpenMP"
for owner in BUNDLED.values():
    assert any(package.glob(f"notices/{owner}-[0-9]*/*")), owner

for binary in (_native.__file__, package / "fuseline-programs"):
    listing = subprocess.check_output(["ldd", binary], text=True)
    found = [Path(path) for path in re.findall(r"=> (\S+)", listing)]
    outside = {stem(path) for path in found if path.resolve().parent != libraries}
    assert outside <= FROM_THE_SYSTEM, listing

info = subprocess.check_output([Path(sys.prefix, "bin/fuseline"), "info"], text=True)
assert "NVRTC" in info, "the wheel has no CUDA back end"
