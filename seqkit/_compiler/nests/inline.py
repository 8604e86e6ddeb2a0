"""Compute a large, cheap value again wherever it is used, rather than store it; and drop what nothing reads."""

import math
from collections import Counter

from seqkit_kernels.program import (
    Access,
    Apply,
    Expression,
    Home,
    Load,
    Lookup,
    Statement,
    Zero,
    reads,
    substituted,
    walk,
)

from .draft import Draft, Work, placement, restrided, with_reads

_LEAST_ELEMENTS = 128
_MOST_OPERATIONS = 4  # about the cost of a store and a load that miss L1


def inline(draft: Draft) -> None:
    for listed in draft.phases.values():
        writers = Counter(each.target.array for each in listed)
        cheap: dict[int, Statement] = {}
        for index, statement in enumerate(listed):
            if isinstance(statement, Statement):
                listed[index] = statement = _inlined(draft, statement, cheap)
                if writers[statement.target.array] == 1 and _is_cheap(draft, statement):
                    cheap[statement.target.array] = statement
        listed[:] = _needed(draft, listed)


def _is_cheap(draft: Draft, statement: Statement) -> bool:
    """It reads at most one value as large as itself, or computing it again would move more bytes than it saves."""
    parts = list(walk(statement.value))
    large = statement.run is not None or (len(statement.sizes) > 1 and math.prod(statement.sizes) >= _LEAST_ELEMENTS)
    whole = {
        access
        for access in reads(statement)
        if all(access.strides) and (statement.run is None or draft.arrays[access.array].run is not None)
    }
    return (
        large
        and draft.arrays[statement.target.array].home is Home.SCRATCH
        and statement.reduction is None
        and all(isinstance(part, Apply | Load | Zero) for part in parts)
        and sum(part.formula.cost for part in parts if isinstance(part, Apply)) <= _MOST_OPERATIONS
        and len(whole) <= 1
    )


def _inlined(draft: Draft, statement: Statement, cheap: dict[int, Statement]) -> Statement:
    def replacement(load: Load | Lookup) -> Expression:
        maker = cheap.get(load.access.array)
        if maker is None or isinstance(load, Lookup) or maker.run != statement.run:
            return load
        shape = draft.arrays[load.access.array].shape
        made, used = placement(maker.target, maker.sizes, shape), placement(load.access, statement.sizes, shape)
        if not (made and used and len(made.lined_up) == len(shape)) or math.prod(statement.sizes) > math.prod(shape):
            return load
        loops = sorted(made.lined_up, key=made.lined_up.__getitem__)

        def moved(access: Access) -> Access:
            seen = restrided(load.access, used, [access.strides[loop] for loop in loops], access.offset)
            return access._replace(offset=seen.offset, strides=seen.strides)

        return with_reads(maker.value, moved)

    changed = statement._replace(value=substituted(statement.value, replacement))
    is_update = statement.target.array in draft.memories
    if is_update and any(access.array in draft.memories and access != statement.target for access in reads(changed)):
        return statement  # memories may swap, so an update reads no element of one but that which it replaces
    return changed


def _needed(draft: Draft, listed: list[Work]) -> list[Work]:
    read, kept = set[int](), list[Work]()
    for work in reversed(listed):
        if work.target.array in read or draft.arrays[work.target.array].home is not Home.SCRATCH:
            read.update(access.array for access in reads(work))
            kept.append(work)
    return kept[::-1]
