"""Comparing tensors, and saying where they differ most."""

from typing import NamedTuple

import numpy as np

from .._core.tensor import LoDTensor


class _Line(NamedTuple):
    excess: float  # the worst error as a multiple of the tolerance
    text: str


def locate(x: LoDTensor, flat_index: int) -> str:
    """An element of `x` by its sequence, step and column."""
    if not x.shape:
        return "its only element"
    row, *rest = map(int, np.unravel_index(flat_index, x.shape))
    column = f", column {rest[0] if len(rest) == 1 else tuple(rest)}" if rest else ""
    path = []
    for level in reversed(x._levels()):
        path.append(int(level.positions[row]))
        row = int(level.seq_ids[row])
    if not path:
        return f"row {row}{column}"
    return f"sequence {row}" + "".join(f", sub-sequence {i}" for i in path[:0:-1]) + f", step {path[0]}{column}"


class Report:
    """What a check compared, and the worst error in each tensor. Print it."""

    def __init__(self, title: str) -> None:
        self._title, self._lines = title, list[_Line]()

    def _compare(
        self,
        name: str,
        like: LoDTensor,
        indices: np.ndarray,
        got: np.ndarray,
        expected: np.ndarray,
        allowed: np.ndarray,
    ) -> None:
        """`got` and `expected` are the elements of a tensor shaped `like` at these flat `indices`."""
        if len(indices):
            with np.errstate(all="ignore"):
                error = np.where(got == expected, 0, abs(got.astype(np.float64) - expected))
                excess = np.nan_to_num(np.where(error == 0, 0, error / allowed), nan=np.inf, posinf=np.inf)
            at = int(excess.argmax()) if excess.any() else 0
            detail = (
                f"worst error {error[at]:.2g} at {locate(like, indices[at])} ({got[at]:.9g} against {expected[at]:.9g})"
            )
            self._lines.append(
                _Line(excess[at], f"{name}: {len(indices)} elements, {detail if excess[at] else 'equal'}")
            )

    def _conclude(self, who: str) -> "Report":
        if not self._lines:
            raise NothingToCheck(
                f"{who}: nothing was compared; every tensor is empty, or none has a gradient to check."
            )
        worst = max(self._lines)
        if worst.excess > 1:
            raise AssertionError(f"{who} failed for {worst.text}\n{self}")
        return self

    def __repr__(self) -> str:
        lines = [f"  {'FAIL' if line.excess > 1 else 'ok  '} {line.text}" for line in self._lines]
        return "\n".join([self._title, *lines])


class NothingToCheck(ValueError, AssertionError):
    """The check could not be made. That is a mistake in its arguments, and must fail a test as a mismatch would."""
