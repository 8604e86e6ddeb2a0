"""Viterbi and edit distance, which are scalar loops, in Numba."""

import numpy as np

from .indexing import compiled


@compiled
def viterbi(emissions: np.ndarray, transitions: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """out [rows]: each sequence's best tags. Scores are added in float64, in the same order as on a GPU."""
    tags = emissions.shape[1]
    sources, best, arriving = np.zeros(emissions.shape, np.int32), np.empty(tags), np.empty(tags)
    for sequence in range(len(offsets) - 1):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for row in range(start, stop):
            for tag in range(tags):
                arriving[tag] = transitions[0, tag] if row == start else -np.inf
            for source in range(tags if row > start else 0):
                for tag in range(tags):
                    score = best[source] + transitions[2 + source, tag]
                    if score > arriving[tag]:
                        arriving[tag], sources[row, tag] = score, source
            for tag in range(tags):
                best[tag] = arriving[tag] + emissions[row, tag]
        last, top = 0, -np.inf
        for tag in range(tags):
            score = best[tag] + transitions[1, tag]
            if score > top:
                last, top = tag, score
        for row in range(stop - 1, start - 1, -1):
            out[row], last = last, sources[row, last]


@compiled
def edit_distance(a: np.ndarray, a_offsets: np.ndarray, b: np.ndarray, b_offsets: np.ndarray, out: np.ndarray) -> None:
    """out [sequences]. `costs[j]` is the distance from the tokens of `a` seen so far to the first j of `b`."""
    for sequence in range(len(out)):
        targets = b[b_offsets[sequence] : b_offsets[sequence + 1]]
        costs = np.arange(len(targets) + 1)
        for token in a[a_offsets[sequence] : a_offsets[sequence + 1]]:
            diagonal = costs[0]
            costs[0] = left = diagonal + 1
            for j in range(len(targets)):
                left = min(diagonal + (token != targets[j]), min(costs[j + 1], left) + 1)
                diagonal, costs[j + 1] = costs[j + 1], left
        out[sequence] = costs[-1]
