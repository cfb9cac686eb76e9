"""How a traced tensor lies in memory. The IR's tensors are dense, so a layout is a Transpose."""

from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def _hint(size: int | SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or 0


def broadcast_axes(fake: Tensor) -> list[int]:
    """A call is traced anew unless they have stride 0 in it too."""
    return [axis for axis in range(fake.ndim) if statically_known_true(fake.stride(axis) == 0)]


def axis_order(fake: Tensor) -> list[int]:
    """The axes from the outermost to the innermost. One that takes no room keeps its place."""
    sizes, strides = ([*map(_hint, values)] for values in (fake.shape, fake.stride()))
    spread = [axis for axis in range(fake.ndim) if sizes[axis] > 1 and strides[axis] > 0]
    moved = dict(zip(spread, sorted(spread, key=lambda axis: -strides[axis]), strict=True))
    return [moved.get(axis, axis) for axis in range(fake.ndim)]


def is_dense(fake: Tensor) -> bool:
    """Whether a new tensor in `axis_order` would have the same strides and offset."""
    expected = 1
    for axis in reversed(axis_order(fake)):
        if _hint(fake.shape[axis]) > 1 and _hint(fake.stride(axis)) != expected:
            return False
        expected *= max(_hint(fake.shape[axis]), 1)
    return _hint(fake.storage_offset()) == 0


def has_gaps_between_rows_only(fake: Tensor) -> bool:
    """Whether it is contiguous in every call, but for a gap after each run of its last axis."""
    if fake.ndim < 2 or not statically_known_true(fake.stride(-1) == 1):
        return False
    if _hint(fake.shape[-2]) < 2 or _hint(fake.stride(-2)) <= _hint(fake.shape[-1]):
        return False
    expected = fake.stride(-2)
    for size, stride in zip(fake.shape[-2::-1], fake.stride()[-2::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected *= size
    return True


def inverse(order: list[int]) -> list[int]:
    return [*map(order.index, range(len(order)))]
