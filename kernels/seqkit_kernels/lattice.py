"""Where both back ends keep CTC's forward probabilities."""

from .segments import Segments

GUARDS = 2


def ctc_lattice(frames: Segments, tokens: Segments) -> Segments:
    """The cells of each sequence: rows of 2 * tokens + 1 states, each row after GUARDS cells of minus infinity.

    The first row is 0 at the states that may be reached by skipping a blank, and otherwise minus infinity. The second
    is the start, with all probability on state 0. Then there is a row for each frame.
    """
    return Segments((frames.lengths + 2) * (2 * tokens.lengths + 1 + GUARDS))
