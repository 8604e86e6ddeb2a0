"""Which item of which sequence each step sees."""

from typing import NamedTuple

import numpy as np

from seqkit_kernels.segments import Segments

from ..._core.tensor import LoDTensor


class Schedule(NamedTuple):
    steps: Segments  # while generating, the most that each sequence may take
    reverse: bool
    path: str

    def times(self) -> np.ndarray:
        """The step at which each item is seen."""
        steps = self.steps
        return steps.lengths[steps.seq_ids] - 1 - steps.positions if self.reverse else steps.positions

    def items_by_step(self) -> list[np.ndarray]:
        """For each step, its items in rank order: longest sequence first, ties in input order."""
        times = self.times()
        items = np.lexsort((self.steps.order.argsort()[self.steps.seq_ids], times))
        return np.split(items, np.bincount(times).cumsum())[:-1]


class Results(NamedTuple):
    outputs: list[LoDTensor]
    finals: list[LoDTensor]
    steps: Segments  # those really taken
