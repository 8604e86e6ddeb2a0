"""Data-parallel training on MPI. A script that no MPI launcher started is a job of one rank, and needs no mpi4py."""

from ._job import gather, rank, size
from ._training import average_gradients, broadcast_parameters, shard

__all__ = ["average_gradients", "broadcast_parameters", "gather", "rank", "shard", "size"]
