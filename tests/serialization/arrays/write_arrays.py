"""Writes files/: one array, in each of the forms that NumPy and ONNX can give it."""

import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
from onnx import TensorProto, helper, numpy_helper

folder = Path(__file__).parent / "files"
folder.mkdir(exist_ok=True)
x = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4) / 4

for version in (1, 2, 3):
    with (folder / f"version_{version}.npy").open("wb") as file:
        np.lib.format.write_array(file, x, (version, 0))
np.save(folder / "fortran.npy", np.asfortranarray(x))
np.save(folder / "big_endian.npy", x.astype(">f4"))
np.save(folder / "big_endian_fortran_float64.npy", np.asfortranarray(x).astype(">f8"))
np.savez(folder / "stored.npz", x=x)
np.savez_compressed(folder / "compressed.npz", x=x)
with mock.patch.object(zipfile, "ZIP64_LIMIT", 0):  # As if it were over 4 GiB.
    np.savez(folder / "zip64.npz", x=x)
(folder / "raw.pb").write_bytes(numpy_helper.from_array(x).SerializeToString())
typed = helper.make_tensor("x", TensorProto.FLOAT, x.shape, x.ravel())
(folder / "typed.pb").write_bytes(typed.SerializeToString())
