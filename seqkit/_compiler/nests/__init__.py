"""From a loop's statements to a back end's `Program`. `scheduled` lists the passes, in the order that they run."""

from seqkit_kernels.program import Program, Traits

from .axes import refine
from .draft import Draft
from .fuse import fuse
from .inline import inline
from .lanes import choose_lanes
from .storage import arrange
from .tiles import tile


def scheduled(draft: Draft, traits: Traits, partial_sums: bool) -> Program:
    """Uses up `draft`. Only the lanes can change a forward bit, and what is saved for training does not move them."""
    refine(draft)
    tile(draft, partial_sums)  # before the lanes, which must not take an axis of heads because it looks long
    choose_lanes(draft, traits)
    inline(draft)  # after them, so that a value is computed in the order of each statement that uses it
    arrange(draft, traits)
    return fuse(draft)
