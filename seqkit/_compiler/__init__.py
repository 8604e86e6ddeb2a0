"""Pure passes over a step graph: regroup its sums, move work out of the loop, differentiate and lower the rest."""

from .explain import explain
from .partition import Plan
from .planned import Planned, planned

__all__ = ["Plan", "Planned", "explain", "planned"]
