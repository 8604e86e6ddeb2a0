"""The cache of plans."""

from functools import cached_property, lru_cache

from ..graph import Block
from .partition import Plan, partition
from .regroup import regroup


class Planned:
    """A block and, once a path other than "reference" asks for it, its plan."""

    def __init__(self, block: Block) -> None:
        self.block = block

    @cached_property
    def plan(self) -> Plan:
        return partition(regroup(self.block))


planned = lru_cache(maxsize=256)(Planned)
