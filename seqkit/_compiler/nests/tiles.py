"""Cut the axes that never mix into tiles, so that a task's state stays in cache and one sequence can use many threads.

Tiles follow from shapes alone. A forward loop is cut only along axes that nothing sums over, so no bit changes.
A backward loop may sum over one, as Mamba's does for B and C: each tile then exports its part, for the caller to add.
"""

from typing import NamedTuple

from seqkit_kernels.formula import Formula
from seqkit_kernels.instructions import Argument, Call, Cast, Constant, Op
from seqkit_kernels.program import Access, Apply, Expression, Home, Load, Statement, Zero, reads, walk

from ..._core.lowering import row_major
from .axes import Axis, Classes
from .draft import Draft, accesses, placement, restrided, squeezed, with_accesses

_TILE = 1024  # elements of state that make a step long enough to hide its overhead
_LARGEST = 4096  # beyond this a replayed span outgrows an L2 cache of 512 KB, so a further axis is cut too
_LEAST = 256  # if there would be only one tile otherwise
_LANES = 32  # of an axis that has to carry the lanes, because little else is left


class _Cut(NamedTuple):
    axis: Axis
    size: int
    partial: set[int]  # arrays of which each tile has a part of the sum


def tile(draft: Draft, partial_sums: bool) -> None:
    if draft.products() or draft.stop is not None or not draft.memories:
        return
    while True:
        largest = max(draft.memories, key=lambda number: draft.arrays[number].size)
        state, classes = draft.arrays[largest], Classes(draft)
        if state.size <= (_LARGEST if draft.tiles else _LEAST):
            return
        options = []
        for number, size in enumerate(state.shape):
            each = _tile_size(size, state.size // size, _LARGEST if draft.tiles else _TILE)
            partial = (
                _partial_arrays(draft, classes, axis := classes.of_array(largest, number)) if each < size else None
            )
            if partial is not None and (partial_sums or not partial):
                exported = sum(draft.arrays[n].size for n in partial if draft.arrays[n].home.is_buffer)
                options.append((exported * size // each, number, each, axis, partial))
        if not options:
            return
        _, number, each, axis, partial = min(options, key=lambda option: option[:2])
        _apply(draft, classes, _Cut(axis, each, partial), state.shape[number] // each)


def _tile_size(size: int, rest: int, wanted: int) -> int:
    """How much of an axis a tile takes, when each index has `rest` elements."""
    divisors = [
        n for n in range(1, min(size // 2, 4 * wanted) + 1) if size % n == 0 and (rest >= _LEAST or n >= _LANES)
    ]
    divisors = [n for n in divisors if rest >= _LEAST or n % 16 == 0] or divisors
    enough = [n for n in divisors if n * rest >= wanted]
    return enough[0] if enough else max([n for n in divisors if n * rest >= _LEAST], default=size)


def _loop_along(classes: Classes, axis: Axis, index: int, statement: Statement) -> list[int]:
    return [loop for loop in range(len(statement.sizes)) if classes.of_loop(index, loop) == axis]


def _axes_along(draft: Draft, classes: Classes, axis: Axis, array: int) -> list[int]:
    return [number for number in range(len(draft.arrays[array].shape)) if classes.of_array(array, number) == axis]


def _partial_arrays(draft: Draft, classes: Classes, axis: Axis) -> set[int] | None:
    """None if the axis mixes: if it is shifted, met twice, missing from a memory, or summed into something else."""
    histories = [number for number, array in enumerate(draft.arrays) if array.home is Home.HISTORY]
    if not all(_axes_along(draft, classes, axis, number) for number in draft.memories + histories):
        return None
    inside, outside, partial = list[Statement](), list[Statement](), set[int]()
    for index, (_, statement) in enumerate(draft.statements()):
        loops = _loop_along(classes, axis, index, statement)
        if len(loops) > 1 or not all(_follows(draft, classes, axis, statement, loops, a) for a in accesses(statement)):
            return None
        (inside if loops else outside).append(statement)
        if loops and (reduction := statement.reduction) and reduction.axis == loops[0]:
            if reduction.kind != "sum":
                return None
            partial.add(statement.target.array)

    known = 0
    while known != len(partial):
        known = len(partial)
        partial |= {each.target.array for each in outside if any(access.array in partial for access in reads(each))}
    if any(access.array in partial for statement in inside for access in reads(statement)):
        return None
    for statement in outside:
        adds = statement.reduction is None or statement.reduction.kind == "sum"
        if statement.target.array in partial and not (adds and _is_linear(statement.value, partial)):
            return None
    return partial


def _follows(
    draft: Draft, classes: Classes, axis: Axis, statement: Statement, loops: list[int], access: Access
) -> bool:
    """Whether a tile of the statement touches only that tile of the array."""
    array = draft.arrays[access.array]
    if array.home.is_buffer:
        return True
    along = _axes_along(draft, classes, axis, access.array)
    if not along:
        return not any(access.strides[loop] for loop in loops)
    place = placement(access, statement.sizes, array.shape)
    return place is not None and [place.lined_up.get(loop) for loop in loops] == along


def _is_linear(value: Expression, partial: set[int]) -> bool:
    """Whether the value of a sum of parts is the sum of their values."""
    if not isinstance(value, Apply):
        return isinstance(value, Zero) or (isinstance(value, Load) and value.access.array in partial)
    varying = {
        position: each
        for position, each in enumerate(value.operands)
        if any(isinstance(part, Load) and part.access.array in partial for part in walk(each))
    }
    return all(_is_linear(each, partial) for each in varying.values()) and _is_linear_in(value.formula, set(varying))


def _is_linear_in(formula: Formula, arguments: set[int]) -> bool:
    linear: list[bool] = []
    for instruction in formula.instructions:
        match instruction:
            case Call(op, operands):
                depends = [linear[each] for each in operands]
                additive = [linear[each] or formula.instructions[each] == Constant(0) for each in operands]
                keeps = {
                    Op.ADD: all(additive),
                    Op.SUB: all(additive),
                    Op.NEG: True,
                    Op.MUL: sum(depends) == 1,
                    Op.DIV: not depends[-1],
                    Op.SELECT: not depends[0] and all(additive[1:]),
                }
                if any(depends) and not keeps.get(op):
                    return False
                linear.append(any(depends))
            case Cast(operand, dtype):
                if linear[operand] and dtype.kind != "f":
                    return False
                linear.append(linear[operand])
            case _:
                linear.append(isinstance(instruction, Argument) and instruction.position in arguments)
    return linear[formula.results[0]]


def _apply(draft: Draft, classes: Classes, cut: _Cut, count: int) -> None:
    old, level = list(draft.arrays), len(draft.tiles)
    kept: dict[int, list[int]] = {}  # for each array that is cut, the strides of its old axes
    for number, array in enumerate(old):
        if array.home.is_buffer and number in cut.partial:
            draft.arrays[number] = array._replace(shape=(count, *array.shape))
        elif along := _axes_along(draft, classes, cut.axis, number):
            shape = tuple(cut.size if axis in along else size for axis, size in enumerate(array.shape))
            kept[number] = list(row_major(shape))
            draft.arrays[number] = array._replace(shape=tuple(size for size in shape if size > 1))

    def tiled(index: int, statement: Statement) -> Statement:
        loops = _loop_along(classes, cut.axis, index, statement)

        def moved(access: Access) -> Access:
            array = old[access.array]
            if access.array in kept:
                place = placement(access, statement.sizes, array.shape)
                assert place is not None
                return restrided(access, place, kept[access.array])
            if not array.home.is_buffer:
                return access
            stride = array.size if access.array in cut.partial else sum(access.strides[j] * cut.size for j in loops)
            earlier = access.tile_strides + (0,) * (level - len(access.tile_strides))
            return access._replace(tile_strides=(*earlier, stride))

        sizes = tuple(cut.size if loop in loops else size for loop, size in enumerate(statement.sizes))
        one_term = statement.reduction is not None and statement.reduction.axis in loops and cut.size == 1
        statement = with_accesses(statement, moved)._replace(sizes=sizes)
        return squeezed(statement._replace(reduction=None) if one_term else statement)

    draft.rewrite(tiled)
    draft.tiles.append(count)
