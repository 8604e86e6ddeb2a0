"""Consecutive recurrent nodes of one kind as one layer, and what the graph does with their states."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._core.errors import bad_value
from .cells import Operator
from .layers import Pick
from .operators import CellWeights
from .probe import in_order, places


@dataclass
class Stack:
    """Each list over the parts of the state has h, and for an LSTM c."""

    operator: Operator
    options: dict[str, Any]
    takes: list[bool]  # for each part, whether it starts from inputs of the graph
    stored: list[list[float]]  # for each part, what else it starts from, with the cells side by side
    picks: list[Pick] = field(default_factory=list)  # the final states that go on in place of the rows
    cells: list[CellWeights] = field(default_factory=list, compare=False)
    given: list[list[np.ndarray]] = field(default_factory=list, compare=False)  # marks: by cell and part, [batch, H]
    finals: list[np.ndarray] = field(default_factory=list, compare=False)  # marks: by cell, [parts, batch, H]

    def marks_of(self, pick: Pick) -> np.ndarray:
        """As rows, `[1, batch, cells * H]`."""
        return np.hstack([self.finals[cell][part] for part, cell in pick])[None]

    def pick_in(self, x: np.ndarray) -> Pick | None:
        """The final states, if `x` holds nothing else, in the order in which the first sequence's appear."""
        finals = np.stack(self.finals)
        if (found := places(x.ravel(), finals)) is None:
            return None
        cells, parts, seqs, columns = np.unravel_index(found, finals.shape)
        starts = (seqs == 0) & (columns == 0)
        return list(zip(parts[starts].tolist(), cells[starts].tolist(), strict=True)) or None

    def whole_pick_in(self, x: np.ndarray) -> Pick | None:
        """The same, if they are whole and lie either cell by cell or sequence by sequence."""
        pick = self.pick_in(x)
        return pick if pick and in_order(x, self.marks_of(pick), len(pick)) else None

    def run_gives(self, x: np.ndarray) -> bool:
        """Whether `x` is h or c as `run` returns it, or a run of its cells."""
        if (pick := self.whole_pick_in(x)) is None:
            return False
        part, first = pick[0]
        return pick == [(part, first + i) for i in range(len(pick))]

    def check_start(self, name: str, marks: np.ndarray) -> None:
        """A graph's input must reach the cells whole and in order, since that is how `run` takes a state."""
        for part in zip(*self.given, strict=True):
            blocks = [block for block in part if np.isin(block, marks).any()]
            if blocks and not in_order(marks, np.hstack(blocks)[None], len(blocks)):
                raise bad_value(f"the input {name!r} is cut or reordered on its way to being an initial state")
