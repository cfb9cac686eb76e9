"""Each ATen op that Fuseline takes, in terms of its IR."""

from fuseline.torch._lowering import (  # noqa: F401 - importing them fills the table.
    creation,
    indexing,
    matmuls,
    movement,
    normalization,
    pointwise,
    recurrent,
    reduction,
    windows,
)
from fuseline.torch._lowering.site import LOWERINGS, Lowered, lower

__all__ = ["LOWERINGS", "Lowered", "lower"]
