"""Vectors of any length, at any stride; and sums across lanes."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from ..codegen.code import Code, Lanes
from ..codegen.values import I32, Val, llvm_type


def lanes_for(count: int) -> int | None:
    """One element is a scalar."""
    return count if count > 1 else None


def elements(vector: Val) -> list[Val]:
    if vector.lanes is None:
        return [vector]
    return [vector.wrap(vector.builder.extract_element(vector.ir, I32(lane))) for lane in range(vector.lanes)]


def joined(scalars: Sequence[Val]) -> Val:
    first = scalars[0]
    if len(scalars) == 1:
        return first
    vector = ir.Constant(llvm_type(first.dtype, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        vector = first.builder.insert_element(vector, scalar.ir, I32(lane))
    return first.wrap(vector)


def load(code: Code, address: Val, index: Val, dtype: np.dtype, count: int, stride: int) -> Val:
    if stride == 1:
        return code.load(address, index, dtype, Lanes(lanes_for(count)))
    return joined([code.load(address, index + lane * stride, dtype) for lane in range(count)])


def store(code: Code, vector: Val, address: Val, index: Val, stride: int) -> None:
    if stride == 1:
        return code.store(vector, address, index, Lanes(vector.lanes))
    for lane, scalar in enumerate(elements(vector)):
        code.store(scalar, address, index + lane * stride)
    return None


def shuffled(a: Val, b: Val, lanes: Sequence[int]) -> Val:
    """The lanes of `b` count on from those of `a`."""
    return a.wrap(a.builder.shuffle_vector(a.ir, b.ir, ir.VectorType(I32, len(lanes))(list(lanes))))


def part(vector: Val, first: int, count: int, filler: float) -> Val:
    """`count` lanes from `first` on, with `filler` past the end."""
    if vector.lanes is None:
        return joined([vector, *[vector.like(filler)] * (count - 1)])
    if (first, count) == (0, vector.lanes):
        return vector
    return shuffled(vector, vector.like(filler), [min(lane, vector.lanes) for lane in range(first, first + count)])


def folded(vectors: Sequence[Val], combine: Callable[[Val, Val], Val]) -> Val:
    """Lane i is `vectors[i].fold(combine)`, to the bit; but L such results take L - 1 operations, not L log L."""
    count = group = len(vectors)
    while group > 1:
        half = group // 2
        low = [lane - lane % group + lane % half + lane % group // half * count for lane in range(count)]
        high = [lane + half for lane in low]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors, group = [combine(shuffled(a, b, low), shuffled(a, b, high)) for a, b in pairs], half
    return vectors[0]
