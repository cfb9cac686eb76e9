"""An input that is some columns of a wider tensor, such as one layer's part of all layers' biases.

A program takes the wider tensor and slices it, so the columns are read where they lie. Their place
and the width are symbols, in units of 16 bytes, so that kernels know the rows to be aligned.
"""

import dataclasses

from torch import Tensor

from fuseline.torch import _layouts as layouts

_UNIT_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Columns:
    """Each method takes a call's input. One that lies otherwise is the whole, and is copied."""

    count: int
    unit: int  # In elements.

    @staticmethod
    def of(fake: Tensor, count: int | None) -> "Columns | None":
        """`count` is the size of its last axis, if that is fixed."""
        unit = _UNIT_BYTES // fake.itemsize
        if count and count % unit == 0 and layouts.has_gaps_between_rows_only(fake):
            return Columns(count, unit)
        return None

    def whole(self, x: Tensor) -> Tensor:
        if (place := self._place(x)) is None:
            return x
        start, width = place
        return x.as_strided((*x.shape[:-1], width), x.stride(), x.storage_offset() - start)

    def start(self, x: Tensor) -> int:
        return (self._place(x) or (0, 0))[0] // self.unit

    def others(self, x: Tensor) -> int:
        """How many the wider tensor has beside these."""
        return ((self._place(x) or (0, self.count))[1] - self.count) // self.unit

    def _place(self, x: Tensor) -> tuple[int, int] | None:
        width, offset = max(x.stride(-2), 1), x.storage_offset()
        start = offset % width
        end = (offset - start + x.numel() // self.count * width) * x.itemsize
        fits = start + self.count <= width and end <= x.untyped_storage().nbytes()
        return (start, width) if fits and start % self.unit == width % self.unit == 0 else None
