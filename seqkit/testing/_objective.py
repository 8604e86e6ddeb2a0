"""The one number that a gradient check differentiates."""

import math
from collections.abc import Sequence

import numpy as np

from .._core.tensor import LoDTensor
from ._differences import MARGIN, Change
from ._report import size_of
from ._trial import Trial, View


class Objective:
    """`sum(outputs * cotangents)` near the trial's present values, at which `outputs` were recorded.

    Each output is subtracted from its earlier self before the sum, so one that does not move adds no rounding error.
    """

    def __init__(self, trial: Trial, outputs: Sequence[LoDTensor], view: View) -> None:
        self._trial, self.outputs, self.values = trial, outputs, trial.values()
        self._cotangents = trial.cotangents(outputs, view)
        self.gradients = trial.gradients(outputs, self._cotangents)
        self._weights = np.concatenate([dy.ravel() for dy in self._cotangents.values()])
        self._base = self._joined(outputs)
        self.finite = bool(np.isfinite(self._base).all())
        units = np.concatenate([np.spacing(abs(outputs[i].numpy())).ravel() for i in self._cotangents])
        self._units = np.where(np.isfinite(units), units, 0) * self._weights
        self.unseen = MARGIN * _norm(self._units)
        """The change that rounding could hide."""
        self._backward_errors: dict[str, float] = {}

    def _joined(self, outputs: Sequence[LoDTensor]) -> np.ndarray:
        return np.concatenate([outputs[i].numpy().ravel() for i in self._cotangents], dtype=np.float64)

    def _moved(self, name: str, indices: np.ndarray | int, moves: np.ndarray | float) -> np.ndarray:
        """How much each output changes."""
        values = self.values[name].copy()
        values.flat[indices] += moves
        with self._trial.at({name: values}):
            outputs = self._trial.probe(False, self.outputs)
            after = np.full_like(self._base, np.nan) if outputs is None else self._joined(outputs)
        return np.subtract(after, self._base, out=np.zeros_like(after), where=after != self._base)

    def change_along(self, name: str, indices: np.ndarray, moves: np.ndarray) -> float:
        return self._total(self._moved(name, indices, moves))

    def change(self, name: str, index: int, step: float) -> Change:
        start, changes = float(self.values[name].flat[index]), self._moved(name, index, step)
        offset = (start + step) - start if math.isfinite(start) else step
        total = self._total(changes)
        return Change(offset, total, 0.0 if math.isnan(total) else _norm(self._units[changes != 0]))

    def _total(self, changes: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            total = float(self._weights @ changes)
        return total if math.isfinite(total) else math.nan

    def gradient_through_changed(self, name: str, index: int, step: float) -> float:
        """One element's gradient, with no cotangent for the outputs that this step leaves as they are."""
        changed = self._moved(name, index, step) != 0
        return float(self._gradients_for(self._weights * changed)[name].flat[index])

    def backward_error(self, name: str) -> float:
        """A bound on the rounding error of a gradient, from backward passes whose cotangents round differently.

        They differ so little that a rule which is not linear in them cannot pass its fault off as rounding.
        """
        if not self._backward_errors:
            factors = 1 + 1e-10 * np.arange(1, 7) ** 0.5
            samples = [(factor, self._gradients_for(self._weights * factor)) for factor in factors]
            with np.errstate(invalid="ignore"):
                for key, dx in self.gradients.items():
                    self._backward_errors[key] = MARGIN * max(size_of(each[key] / c - dx) for c, each in samples)
        return self._backward_errors[name]

    def _gradients_for(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(weights, np.cumsum([dy.size for dy in self._cotangents.values()])[:-1])
        pairs = zip(self._cotangents.items(), parts, strict=True)
        return self._trial.gradients(self.outputs, {i: part.reshape(dy.shape) for (i, dy), part in pairs})


def _norm(values: np.ndarray) -> float:
    """Without squares that overflow or vanish."""
    largest = float(abs(values).max(initial=0))
    return largest and largest * float(np.linalg.norm(values / largest))
