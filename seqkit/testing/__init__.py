"""Checks for your own cells, layers and ops."""

from ._gradients import check_gradients
from ._parity import check_parity

__all__ = ["check_gradients", "check_parity"]
