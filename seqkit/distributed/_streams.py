"""Keeping the ranks' random streams in step, whatever some of them drew alone. See `seeding` for branches."""

from collections.abc import Sequence

from .._core import seeding
from .._core.seeding import States


def _shuffles(everyones: Sequence[States]) -> list[str]:
    """The branches from which any rank has shuffled outside `no_grad`, that of the largest data set first."""
    names = {name for states in everyones for name in states if name.startswith("order/")}
    return sorted(names, key=lambda name: (-int(name.split("/")[1]), name))


def _shared(everyones: Sequence[States]) -> list[str]:
    return [name for name in _shuffles(everyones) if all(name in states for states in everyones)]


def shuffled_apart(everyones: Sequence[States]) -> bool:
    """Whether all ranks have shuffled one data set, but last into different orders."""
    return any(states[name] != everyones[0][name] for name in _shared(everyones) for states in everyones)


def move_on(everyones: Sequence[States]) -> None:
    """Give this rank the streams for the next step: the same on every rank, and past whatever any has drawn."""
    first, shuffles = seeding.streams_from(everyones[0]), _shuffles(everyones)
    if not shuffles:
        order = first["order"]
    elif shuffles[0] in _shared(everyones):
        order = first[shuffles[0]]  # so a job shuffles its training data as one process would
    else:
        order = seeding.derived(first["order"], "step")
    stepped = {name: seeding.derived(first[name], "step") for name in ("keys", "forks")}
    seeding.resume({"weights": first["weights"], "order": order, **stepped})
