"""Copy a matrix to or from its transpose a square at a time, as a state is on its way in and out of a task."""

from ...formula import FLOAT32
from ...program import Access, Load, Nest, Statement, reads, writes
from ..codegen.code import Lanes
from ..codegen.values import Val, transposed
from .frame import Frame


def suits(frame: Frame, nest: Nest, statement: Statement) -> bool:
    """Whether it is such a copy, and may go ahead of the rest of its nest."""
    if not isinstance(statement.value, Load) or statement.reduction or statement.run is not None:
        return False
    source, target, count = statement.value.access, statement.target, frame.code.target.lanes(FLOAT32)
    squares = len(statement.sizes) == 2 and not any(size % count for size in statement.sizes)
    turned = squares and (source.strides[0] == target.strides[1] == 1 or source.strides[1] == target.strides[0] == 1)
    apart = all(a.array != source.array for a in writes(nest)) and all(a.array != target.array for a in reads(nest))
    return turned and apart


def emit(frame: Frame, statement: Statement) -> None:
    assert isinstance(statement.value, Load)
    code, source, target = frame.code, statement.value.access, statement.target
    count, dtype = code.target.lanes(FLOAT32), frame.arrays[source.array].dtype
    along = 0 if source.strides[0] == target.strides[1] == 1 else 1  # the axis on which the source is contiguous
    with code.range(0, statement.sizes[0], count) as i, code.range(0, statement.sizes[1], count) as j:

        def starts(access: Access, axis: int) -> list[Val]:
            corner = i * access.strides[0] + j * access.strides[1]
            return [corner + line * access.strides[axis] for line in range(count)]

        rows = [code.load(frame.address(source), at, dtype, Lanes(count)) for at in starts(source, 1 - along)]
        for column, at in zip(transposed(rows), starts(target, along), strict=True):
            code.store(column, frame.address(target), at)
