"""The three steps by which many ranks train as one process would on the joined batch."""

import heapq
import math
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import tape
from .._core.arguments import whole_number
from .._core.errors import bad_value
from .._core.parameter import Parameter
from .._files import checkpoint
from ..data._batching import rows_of
from ..nn._layer import members_of
from ._job import meet, rank, size, world

_BUCKET_BYTES = 1 << 24  # large enough that a message's latency does not count
_latest = {"averaged": 0, "batch": 0}  # whether gradients have been; a digest of what `shard` has had since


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


def shard(lengths: Any) -> np.ndarray:
    """The int64 indices, ascending, of this rank's sequences in a batch that every rank passes whole.

    `lengths` has each sequence's number of rows, or is a tensor with a LoD, whose outermost sequences then count.
    Shares have nearly equal numbers of rows, not of sequences, and one may be empty.
    """
    rows = rows_of("shard", lengths)
    _latest["batch"] = zlib.crc32(rows.tobytes())
    owners, loads = np.empty(len(rows), np.int64), [(0, each) for each in range(size())]
    for seq in (-rows).argsort(kind="stable"):  # the longest first, each to the rank with the least so far
        load, owners[seq] = loads[0]
        heapq.heapreplace(loads, (load + int(rows[seq]), loads[0][1]))
    return np.flatnonzero(owners == rank())


def average_gradients(model: Any, rows: int) -> int:
    """Replace each gradient by the mean of all ranks', weighted by their `rows`; return the total of those.

    `rows` is what this rank's loss is a mean over: usually its number of rows, or of sequences for a loss on whole
    sequences. The result is then the gradient of that mean over the joined batch. A rank with 0 adds nothing.
    """
    who = "average_gradients"
    named = {name: p for name, p in members_of(who, model)._named_parameters().items() if p.requires_grad}
    rows = whole_number(who, "rows", rows, least=0)
    if not world():
        return rows
    layout = [f"{name} {parameter.dtype}{list(parameter.shape)}" for name, parameter in named.items()]
    values = 0 if _latest["averaged"] else sum(zlib.crc32(p.numpy().tobytes()) for p in named.values())
    numbers = meet(who, (rows, zlib.crc32(repr(layout).encode()), _latest["batch"], values))
    counts, (_, other_layouts, other_batches, other_values) = numbers[:, 0], (numbers != numbers[0]).any(0)
    _latest.update(averaged=True, batch=0)
    if other_layouts:
        _refuse_layouts(world().allgather(layout))
    if other_batches:
        raise bad_value(
            f"{who}: the ranks passed different batches to shard(). Call broadcast_parameters first, and give "
            "sk.data.batches a seed, or shuffle=False, in work that only some ranks do."
        )
    if other_values:
        warnings.warn(f"{who}: the ranks start from different parameters; call broadcast_parameters.", stacklevel=2)
    users = np.array([parameter.grad is not None for parameter in named.values()], np.int32)
    _add_up(users)
    total = int(counts.sum())
    for bucket in _buckets([parameter for parameter, used in zip(named.values(), users, strict=True) if used]):
        _average(bucket, rows / total if rows else 0)
    return total


def _refuse_layouts(layouts: list[list[str]]) -> None:
    other = next(i for i, layout in enumerate(layouts) if layout != layouts[0])
    differing = sorted(set(layouts[0]) ^ set(layouts[other])) or "their order"
    raise bad_value(
        f"average_gradients: the trainable parameters of ranks 0 and {other} differ in {differing}. A layer makes "
        "them at its first call, so call the model on an empty share too, or call its setup() beforehand."
    )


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
            np.multiply(gradient.numpy(), weight, out=part)
    _add_up(flat)
    for parameter, part in zip(bucket, parts, strict=True):
        leaf: Any = parameter._leaf()
        leaf.grad = tape.as_gradient(parameter._wrap(parameter._backend, parameter._backend.from_host(part)), None)
