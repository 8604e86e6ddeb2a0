"""The slope of a function along one element, and how far a finite difference can be trusted with it.

No one step suits every function: too short a step drowns in rounding error, and too long a one leaves the region in
which the function is straight. So a gradient is confirmed by any step that gives the same number, which does not
happen by chance, and refuted only by a step whose own error has been measured.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

USUAL_STEP = 1e-6  # of an element's size; near the cube root of float64's precision, where the two errors balance
MARGIN = 16  # a measured error is a sample, so it is multiplied by this
_WIDE = 1e-3  # of an element's size; a function that is flat for so long is taken to be so, not merely rounded
_NO_CHANCE = 1e-5  # of a slope; an agreement this close is no accident
_NOT_ROUNDING = 1e8  # times the outputs' own rounding error: half of their digits
_NODES = (-1.0, -0.618, -0.271, 0.347, 0.713, 1.0)  # uneven: rounding to a grid can keep even ones on a straight line


class Change(NamedTuple):
    """What a move did to the function. The value is NaN outside the function's domain."""

    offset: float  # the move, as it came out after rounding
    value: float
    rounding: float  # one unit in the last place of the outputs that changed


class Estimate(NamedTuple):
    """The doubt is infinite where the function has no slope."""

    slope: float
    doubt: float = 0.0  # how far off the slope may be, beyond the tolerance
    kink: bool = False


JUMP, KINK = Estimate(math.nan, math.inf), Estimate(math.nan, math.inf, kink=True)


def steps_between(first: float, last: float, factor: float) -> Iterator[float]:
    while first < last / 2:
        yield first
        first *= factor
    yield last


class Line:
    """A function of one element. `size` is the length that steps are measured in, and `magnitude` the element's own.

    `claim_for_changed(step)` is the gradient through only those outputs that this step changes.
    """

    def __init__(
        self,
        move: Callable[[float], Change],
        claim_for_changed: Callable[[float], float],
        size: float,
        magnitude: float,
    ) -> None:
        self._move, self._changes = move, dict[float, Change]()
        self.claim_for_changed, self.size = claim_for_changed, size
        self.shortest = max(1e-13 * magnitude or 1e-20 * size, 1e-300)
        self.usual = USUAL_STEP * size
        self.longest = max(1.0, size) / 4  # a tiny element may well be added to something of size 1
        self.rounding = 0.0  # of the outputs that it is known to move

    def step_of(self, part: float) -> float:
        """That part of `size`, within the steps that make sense for this element."""
        return min(max(part * self.size, 100 * self.shortest), self.longest)

    def change(self, step: float) -> Change:
        if step not in self._changes:
            self._changes[step] = self._move(step)
            self.rounding = max(self.rounding, self._changes[step].rounding)
        return self._changes[step]

    def central(self, step: float) -> float:
        up, down = self.change(step), self.change(-step)
        return (up.value - down.value) / (up.offset - down.offset)

    def reach(self, step: float) -> float:
        """How far the function moves."""
        return abs(self.change(step).value) + abs(self.change(-step).value)

    def bend(self, step: float) -> float:
        """The slope to the right, less that to the left."""
        up, down = self.change(step), self.change(-step)
        return up.value / up.offset - down.value / down.offset

    def has_kink(self, step: float) -> bool:
        """A smooth bend shrinks with the step, and rounding error grows."""
        bend = self.bend(step)
        return abs(bend) * step > 100 * MARGIN * self.rounding and abs(self.bend(step / 10) - bend) < abs(bend) / 20

    def jump(self) -> float:
        """How far the function moves however short the step is, if it does."""
        reach = self.reach(self.shortest)
        return reach if abs(self.reach(self.usual) - reach) < reach / 100 else 0.0

    def fit(self, step: float) -> tuple[float, float]:
        """The slope of the nearest cubic, and how far the function's values are from that cubic."""
        changes = [Change(0.0, 0.0, 0.0), *(self.change(node * step) for node in _NODES)]
        offsets, values, _ = np.array(changes).T
        if not np.isfinite(values).all():
            return math.nan, math.nan
        powers = np.vander(offsets / step, 4, increasing=True)
        cubic = np.linalg.lstsq(powers, values)[0]
        return float(cubic[1]) / step, math.hypot(*(values - powers @ cubic))


class Differences:
    """Estimates slopes for the elements of one tensor, and tries first the steps that served for earlier ones.

    `tolerance(slope)` is how far a gradient may be from a slope that is certain. `unseen` is the change that rounding
    could hide in the outputs as a whole, `largest` the size of the tensor's gradient, and `backward_error()` its
    rounding error.
    """

    def __init__(
        self, tolerance: Callable[[float], float], unseen: float, largest: float, backward_error: Callable[[], float]
    ) -> None:
        self._tolerance, self._unseen, self._largest, self._backward_error = tolerance, unseen, largest, backward_error
        self._good_step = USUAL_STEP
        self._kink_step: float | None = None

    def first_error(self, line: Line, claimed: float) -> float:
        """From two calls that `estimate` needs anyway."""
        return abs(line.central(line.longest if self._is_faint(line, claimed) else line.usual) - claimed)

    def estimate(self, line: Line, claimed: float) -> Estimate:
        """The slope, measured only as carefully as it takes to confirm or refute `claimed`."""
        if not math.isfinite(claimed):
            slope = line.central(line.usual)
            return Estimate(slope, 0.0 if math.isfinite(slope) else math.inf)
        faint = self._faint_slope(line, claimed) if self._is_faint(line, claimed) else None
        return faint or self._confirmed_slope(line, claimed) or self._measured_slope(line, claimed)

    def _is_faint(self, line: Line, claimed: float) -> bool:
        return abs(claimed) * line.longest <= self._unseen

    def _confirms(self, line: Line, step: float, slope: float, claimed: float) -> bool:
        """A step that changes nothing may have been rounded away. And among many steps, some would agree by chance
        with a zero, or to within a loose tolerance."""
        error = abs(slope - claimed)
        no_chance = step == line.usual or error < _NO_CHANCE * abs(slope)
        return math.isfinite(slope) and error <= self._tolerance(slope) and no_chance and line.reach(step) > 0

    def _faint_slope(self, line: Line, claimed: float) -> Estimate | None:
        """For a gradient so small that even the longest step should move the outputs by no more than rounding does."""
        reach = line.reach(line.longest)
        if not reach <= 2 * self._unseen:
            # Flat nearby, although the slope further out would have shown: the function bends somewhere between.
            step = _WIDE * line.size
            flat = claimed == 0 and line.reach(step) == 0
            return Estimate(0.0) if flat and reach / line.longest * step > MARGIN * line.rounding else None
        if reach == 0 and claimed == 0:
            return Estimate(0.0)
        if reach > MARGIN * line.rounding:  # it moves only outputs far smaller than the others, which are exact enough
            slope = line.central(line.usual)
            if self._confirms(line, line.usual, slope, claimed):
                return Estimate(slope)
            doubt = abs(line.central(line.longest) - slope) + line.rounding / line.usual
            refuted = 2 * doubt < min(abs(slope), abs(slope - claimed))
            # The gradient may rightly include what rounding hides in the larger outputs.
            if refuted and 2 * doubt < abs(slope - line.claim_for_changed(line.usual)):
                return Estimate(slope, doubt)
        return Estimate(line.central(line.longest), 2 * self._unseen / line.longest)

    def _confirmed_slope(self, line: Line, claimed: float) -> Estimate | None:
        """Tries a few central differences, at two calls each."""
        within_rounding = None
        for step in (line.step_of(self._good_step), *steps_between(line.usual, line.longest, 100)):
            slope = line.central(step)
            if self._confirms(line, step, slope, claimed):
                self._good_step = step / line.size if step != line.longest else self._good_step
                return KINK if abs(line.bend(step)) > abs(slope) / 100 and line.has_kink(step) else Estimate(slope)
            if self._kink_step and line.has_kink(line.step_of(self._kink_step)):
                return KINK
            doubt = 4 * line.rounding / step
            negligible = doubt <= min(self._tolerance(self._largest), abs(claimed) / 100)
            straight = abs(line.bend(step)) <= abs(slope) + doubt
            if abs(slope - claimed) <= doubt and straight and (negligible or step == line.longest):
                within_rounding = Estimate(slope, doubt)
        return within_rounding

    def _measured_slope(self, line: Line, claimed: float) -> Estimate:
        """Fits a cubic at each tenfold step. What does not fit is rounding error, or curvature that the step spans."""
        if line.jump() > _NOT_ROUNDING * self._unseen:
            return JUMP
        floor = self._unseen / line.longest + self._backward_error()
        fits: dict[Estimate, float] = {}
        noise = 0.0
        for step in steps_between(line.shortest, line.longest, 10):
            if step < line.usual / 1000 and line.reach(step) == 0:
                continue
            slope, misfit = line.fit(step)
            if math.isnan(slope):
                break
            noise = max(noise, misfit, line.rounding)  # noise that a short step shows is there at longer ones too
            if self._confirms(line, step, slope, claimed):
                self._good_step = min(10 * step, line.longest) / line.size
                return Estimate(slope)
            if fits and line.has_kink(step) and min(each.doubt for each in fits) > abs(line.bend(step)) / 10:
                self._kink_step = step / line.size
                return KINK
            fits[Estimate(slope, MARGIN * noise / step + floor)] = noise
        return self._best_fit(line, claimed, fits) if fits else JUMP

    def _best_fit(self, line: Line, claimed: float, fits: dict[Estimate, float]) -> Estimate:
        """The most certain of `fits`, each given with its noise, unless that would refute `claimed` unfairly."""
        sharp = [fit for fit in fits if fit.doubt < abs(fit.slope) / 10]
        best = min(sharp or fits, key=lambda fit: fit.doubt)
        error = abs(best.slope - claimed)
        if error <= best.doubt + self._tolerance(best.slope):
            return best
        # Rounding inside a function makes stairs. Their treads have one slope, and the whole flight has the true one.
        for fit in fits:
            if abs(fit.slope - claimed) <= fit.doubt < min(abs(fit.slope), abs(fit.slope - best.slope)):
                return fit
        if best.slope == 0 and any(abs(fit.slope - claimed) < error / 4 for fit in fits):
            return Estimate(claimed, error)
        if claimed == 0 and line.reach(line.usual) == 0 and fits[best] > 10 * _WIDE * line.size * error:
            return Estimate(0.0)  # a tread so wide is the function's own
        if not sharp and fits[best] > _NOT_ROUNDING * self._unseen:  # many jumps, or chaos
            return JUMP
        return best
