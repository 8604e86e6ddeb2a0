"""Group statements into as few nests as their dependencies allow. Within a nest, values stay in registers."""

import math
from collections import defaultdict

from seqkit_kernels.program import Access, Home, Load, Lookup, Nest, Product, Program, Stage, Statement, reads, walk

from .draft import Draft, Work, accesses, with_loops

_Space = tuple[int | None, tuple[int, ...]]  # a run and sizes


def fuse(draft: Draft) -> Program:
    phases = {name: tuple(_stages(draft, listed)) for name, listed in draft.phases.items()}
    stored = {access.array for stages in phases.values() for stage in stages for access in _loads(stage)}
    stored |= {product.target.array for product in draft.products()}
    stored |= {s.target.array for _, s in draft.statements() if s.reduction}
    arrays = tuple(
        array._replace(home=Home.REGISTER) if array.home is Home.SCRATCH and number not in stored else array
        for number, array in enumerate(draft.arrays)
    )
    return Program(arrays, tuple(draft.projections), tuple(draft.tiles), **phases, stop=draft.stop)  # type: ignore[arg-type]  # only a step has products


def _loads(stage: Stage) -> list[Access]:
    """The reads that go to memory."""
    if isinstance(stage, Product):
        return reads(stage)
    made, loads = set[Access](), list[Access]()
    for statement in stage.statements:
        loads += [access for access in reads(statement) if access not in made]
        made.add(statement.target)
    return loads


def _space(statement: Statement) -> _Space:
    return statement.run, statement.sizes


def _dependencies(draft: Draft, listed: list[Work]) -> list[dict[int, bool]]:
    """For each piece of work, the earlier ones that it must follow, and whether it may share a nest with each."""
    writers, readers = (defaultdict[tuple[int, int], list[tuple[int, Access | None]]](list) for _ in range(2))
    found: list[dict[int, bool]] = []
    for index, work in enumerate(listed):
        # An access that is not at the statement's own point counts as None, which equals nothing.
        target = work.target if isinstance(work, Statement) and work.reduction is None else None
        loads: list[tuple[Access, Access | None]] = [(access, None) for access in reads(work)]
        if isinstance(work, Statement):
            parts = (part for part in walk(work.value) if isinstance(part, Load | Lookup))
            loads = [(part.access, part.access if isinstance(part, Load) else None) for part in parts]
        key = work.target.array, work.target.ahead
        pairs = [(ours, *theirs) for access, ours in loads for theirs in writers[access.array, access.ahead]]
        pairs += [(target, *theirs) for theirs in readers[key]]
        pairs += [(None, other, None) for other, _ in writers[key] if _fills(draft, listed[other])]
        before: dict[int, bool] = {}
        for ours, other, theirs in pairs:
            before[other] = before.get(other, True) and ours is not None and ours == theirs
        found.append(before)
        writers[key].append((index, target))
        for access, ours in loads:
            readers[access.array, access.ahead].append((index, ours))
    return found


def _fills(draft: Draft, work: Work) -> bool:
    """Other writers of an array have pieces that do not overlap."""
    return isinstance(work, Product) or math.prod(work.sizes) == draft.arrays[work.target.array].size


def _stages(draft: Draft, listed: list[Work]) -> list[Stage]:
    """Products go as early as they can. Then small work goes first, so that more is ready for each pass over a large
    value; and work that nothing waits for goes last, where it may join a nest that is needed anyway."""
    before = _dependencies(draft, listed)
    awaited = {other for each in before for other in each}
    waiting, stages = dict(enumerate(listed)), list[Stage]()
    while waiting:
        nests = defaultdict[_Space, dict[int, Statement]](dict)
        for index, work in waiting.items():
            open_ones = [other for other in before[index] if other in waiting]
            if isinstance(work, Product):
                if not open_ones:
                    stages.append(work)
                    del waiting[index]
                    break
            elif all(before[index][other] and other in nests.get(_space(work), ()) for other in open_ones):
                nests[_space(work)][index] = work
        else:
            run, sizes = min(nests, key=lambda s: (awaited.isdisjoint(nests[s]), s[0] is not None, math.prod(s[1])))
            stages.append(_merged(list(nests[run, sizes].values())))
            waiting = {index: work for index, work in waiting.items() if index not in nests[run, sizes]}
    return stages


def _merged(statements: list[Statement]) -> Nest:
    """Two neighbouring loops become one where every access walks through them evenly."""
    sizes = statements[0].sizes
    summed = {each.reduction.axis for each in statements if each.reduction}
    for outer in range(len(sizes) - 1):
        strides = [access.strides for each in statements for access in accesses(each)]
        if summed.isdisjoint((outer, outer + 1)) and all(s[outer] == s[outer + 1] * sizes[outer + 1] for s in strides):
            loops = [(size, loop, 1) for loop, size in enumerate(sizes)]
            loops[outer : outer + 2] = [(sizes[outer] * sizes[outer + 1], outer + 1, 1)]
            return _merged([with_loops(each, loops) for each in statements])
    return Nest(tuple(statements))
