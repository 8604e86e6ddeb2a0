"""One level of a ragged batch, on the host."""

import numpy as np

from .once import cached_property


class Segments:
    """Consecutive runs of rows. Never changed, so whatever is derived from it is computed once.

    For `lengths = [2, 0, 3]`: `offsets` is [0, 2, 2, 5], `seq_ids` [0, 0, 2, 2, 2],
    `positions` [0, 1, 0, 1, 2] and `order` [2, 0, 1].
    """

    def __init__(self, lengths: np.ndarray) -> None:
        """`lengths` is an int64 vector with nothing negative, which nobody else will write to."""
        self.lengths = lengths
        self.count = len(lengths)
        self.offsets = np.zeros(self.count + 1, np.int64)
        np.add.accumulate(lengths, out=self.offsets[1:])
        self.total = int(self.offsets[-1])
        if self.count > 1 and np.minimum.reduce(self.offsets) < 0:  # a sum that overflows turns negative first
            raise ValueError(f"the lengths add up to {sum(lengths.tolist())}, more than the 2**63 - 1 rows that fit.")

    @cached_property
    def seq_ids(self) -> np.ndarray:
        return np.repeat(np.arange(self.count, dtype=np.int64), self.lengths)

    @cached_property
    def positions(self) -> np.ndarray:
        return np.arange(self.total, dtype=np.int64) - self.offsets[self.seq_ids]

    @cached_property
    def order(self) -> np.ndarray:
        """Sequences by decreasing length, ties in input order."""
        return (-self.lengths).argsort(kind="stable")

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def same_as(self, other: "Segments") -> bool:
        return self is other or self.lengths.tobytes() == other.lengths.tobytes()
