"""The three steps by which many ranks train as one process would on the joined batch."""

import heapq
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import seeding, tape
from .._core.arguments import whole_number
from .._core.parameter import Parameter
from .._core.tensor import LoDTensor
from .._files import checkpoint
from ..data._batching import rows_of
from ..nn._layer import members_of
from ._agreement import note_batch, report, require_agreement
from ._job import meet, rank, size, world
from ._streams import move_on

_BUCKET_BYTES = 1 << 24  # large enough that a message's latency does not count


def broadcast_parameters(model: Any, optimizer: Any = None) -> None:
    """Give every rank rank 0's parameters, running statistics, random state and, if it is passed, optimiser.

    So all ranks shuffle alike, and layers that are built later start alike. Dropout still differs between ranks.
    """
    who, model = "broadcast_parameters", members_of("broadcast_parameters", model)
    if world():
        meet(who)
        contents = world().bcast(None if rank() else checkpoint.capture(who, model, optimizer))
        if rank():
            checkpoint.restore(f"{who}, rank 0's model", contents, model, optimizer, strict=True)
        seeding.resume(seeding.streams_from(world().bcast(seeding.states())))


def shard(lengths: Any) -> np.ndarray:
    """The int64 indices, ascending, of this rank's sequences in a batch that every rank passes whole.

    `lengths` has each sequence's number of rows, or is a tensor with a LoD, whose outermost sequences then count.
    Shares have nearly equal numbers of rows, not of sequences, and one may be empty.
    """
    rows = rows_of("shard", lengths)
    if world():
        note_batch(rows, lengths._host() if isinstance(lengths, LoDTensor) and lengths._lod else None)
    owners, loads = np.empty(len(rows), np.int64), [(0, each) for each in range(size())]
    for seq in (-rows).argsort(kind="stable"):  # the longest first, each to the rank with the least so far
        load, owners[seq] = loads[0]
        heapq.heapreplace(loads, (load + int(rows[seq]), loads[0][1]))
    return np.flatnonzero(owners == rank())


def average_gradients(model: Any, rows: int) -> int:
    """Replace each gradient by the mean of all ranks', weighted by their `rows`; return the total of those.

    `rows` is what this rank's loss is a mean over: usually its number of rows, or of sequences for a loss on whole
    sequences. The result is then the gradient of that mean over the joined batch. A rank with 0 adds nothing.

    Ranks whose parameters differ, or that passed different batches to `shard`, are an error.
    """
    who = "average_gradients"
    parameters = members_of(who, model)._named_parameters()
    rows = whole_number(who, "rows", rows, least=0)
    if not world():
        return rows
    meet(who)
    reports = world().allgather(report(parameters, rows))
    require_agreement(reports)
    move_on([each.random for each in reports])
    trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
    users = np.array([parameter.grad is not None for parameter in trained], np.int32)
    _add_up(users)
    total = sum(each.rows for each in reports)
    for bucket in _buckets([parameter for parameter, used in zip(trained, users, strict=True) if used]):
        _average(bucket, rows / total if rows else 0)
    return total


def _add_up(array: np.ndarray) -> None:
    from mpi4py import MPI

    world().Allreduce(MPI.IN_PLACE, array)


def _buckets(parameters: list[Parameter]) -> Iterator[list[Parameter]]:
    """Each of one dtype, and closed by the parameter that fills it."""
    for dtype in sorted({parameter.dtype for parameter in parameters}):
        bucket, filled = [], 0
        for parameter in (each for each in parameters if each.dtype == dtype):
            bucket.append(parameter)
            if (filled := filled + math.prod(parameter.shape) * dtype.itemsize) >= _BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
        if bucket:
            yield bucket


def _average(bucket: list[Parameter], weight: float) -> None:
    """Through the host, from any device."""
    ends = np.cumsum([math.prod(parameter.shape) for parameter in bucket])
    flat = np.zeros(ends[-1], bucket[0].dtype)
    parts = [part.reshape(p.shape) for p, part in zip(bucket, np.split(flat, ends[:-1]), strict=True)]
    for parameter, part in zip(bucket, parts, strict=True):
        if weight and (gradient := parameter.grad) is not None:  # the mean of no rows may have made it NaN
            np.multiply(gradient._host(), weight, out=part)
    _add_up(flat)
    for parameter, part in zip(bucket, parts, strict=True):
        leaf: Any = parameter._leaf()
        leaf.grad = tape.as_gradient(parameter._wrap(parameter._backend, parameter._backend.from_host(part)), None)
