"""Learning-rate schedules. Each is a function of the number of steps taken, which an optimiser takes as its `lr`."""

import math
from collections.abc import Callable
from functools import partial

from .._core.arguments import number, whole_number
from .._core.errors import bad_value

Schedule = Callable[[int], float]


def _between(start: float, stop: float, steps: float, step: float, cosine: bool) -> float:
    progress = min(step / steps, 1.0) if steps > 0 else 1.0
    return start + (stop - start) * (math.sin(progress * math.pi / 2) ** 2 if cosine else progress)


def _decay(peak: float, final: float, warmup_steps: int, steps: int, cosine: bool, step: int) -> float:
    if step < warmup_steps:
        return peak * (step + 1) / (warmup_steps + 1)
    return _between(peak, final, steps - warmup_steps, step - warmup_steps, cosine)


def _checked_decay(who: str, peak: float, steps: int, warmup_steps: int, final: float, cosine: bool) -> Schedule:
    if whole_number(who, "warmup_steps", warmup_steps, least=0) > whole_number(who, "steps", steps, least=0):
        raise bad_value(f"{who}: warmup_steps is {warmup_steps}, but is part of steps, which is only {steps}.")
    return partial(_decay, number(who, "peak", peak), number(who, "final", final), warmup_steps, steps, cosine)


def linear_decay(peak: float, steps: int, *, warmup_steps: int = 0, final: float = 0.0) -> Schedule:
    """Up along a line to `peak` at `warmup_steps`, then down along another to `final` at `steps`, where it stays."""
    return _checked_decay("linear_decay", peak, steps, warmup_steps, final, cosine=False)


def cosine_decay(peak: float, steps: int, *, warmup_steps: int = 0, final: float = 0.0) -> Schedule:
    """As `linear_decay`, but down along half a cosine."""
    return _checked_decay("cosine_decay", peak, steps, warmup_steps, final, cosine=True)


def _one_cycle(peak: float, top: float, last: int, step: int) -> float:
    if step <= top:
        return _between(peak / 25, peak, top, step, cosine=True)
    return _between(peak, peak / 250_000, last - top, step - top, cosine=True)


def one_cycle(peak: float, steps: int, *, warmup: float = 0.3) -> Schedule:
    """From `peak / 25` up to `peak` in the share `warmup` of `steps`, then down to almost 0, along cosines."""
    steps = whole_number("one_cycle", "steps", steps, least=0)
    top = number("one_cycle", "warmup", warmup, high=1) * steps - 1
    return partial(_one_cycle, number("one_cycle", "peak", peak), top, steps - 1)


def _step_decay(initial: float, every: int, factor: float, step: int) -> float:
    return initial * factor ** (step // every)


def step_decay(initial: float, every: int, factor: float = 0.1) -> Schedule:
    """`initial`, multiplied by `factor` after each `every` steps."""
    who = "step_decay"
    settings = number(who, "initial", initial), whole_number(who, "every", every), number(who, "factor", factor, high=1)
    return partial(_step_decay, *settings)


def is_built_in(schedule: Schedule) -> bool:
    return isinstance(schedule, partial) and schedule.func in (_decay, _one_cycle, _step_decay)
