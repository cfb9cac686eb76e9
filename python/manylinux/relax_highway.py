"""relax_highway.py LIBRARY: lets Highway load with a libgcc_s from before GCC 12.

It needs one newer function, and only to print float16 vectors, which Fuseline never does. That
function becomes optional.
"""

import sys
from pathlib import Path

import lief

path = Path(sys.argv[1]).resolve()
library = lief.ELF.parse(path)
function = library.get_dynamic_symbol("__extendhfdf2")
function.binding = lief.ELF.Symbol.BINDING.WEAK
function.symbol_version.as_global()
library.find_version_requirement("libgcc_s.so.1").remove_aux_requirement("GCC_12.0.0")
path.unlink()  # It is a hard link into the cache of packages.
library.write(path)
