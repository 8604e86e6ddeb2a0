"""Write an LLVM function with loops, branches and variables that read like Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ...formula import BOOL, INT64
from .target import Target
from .values import I32, Operand, Val, intrinsic, llvm_type, type_suffix

I64, POINTER, BYTE = ir.IntType(64), ir.PointerType(), np.dtype(np.uint8)


class Lanes(NamedTuple):
    """How many elements an access covers: `size` (None for a scalar), less those that `mask` turns off."""

    size: int | None = None
    mask: Val | None = None


SCALAR = Lanes()


class Variable:
    def __init__(self, code: Code, initial: Val) -> None:
        self._initial, self._slot = initial, code.allocate(initial.ir.type)
        self.set(initial)

    def get(self) -> Val:
        return self._initial.wrap(self._initial.builder.load(self._slot, typ=self._initial.ir.type))

    def set(self, value: Operand) -> None:
        self._initial.builder.store(self._initial.like(value).ir, self._slot)


class Code:
    """A function of int64 arguments that returns nothing. Addresses are int64 too, and count bytes."""

    def __init__(self, module: ir.Module, target: Target, name: str, arity: int) -> None:
        self.target = target
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arity), name)
        self.function.attributes.add("nounwind")
        self.function.attributes.add("noinline")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.args = [Val(self.builder, arg, INT64) for arg in self.function.args]

    def __enter__(self) -> Code:
        return self

    def __exit__(self, *_: object) -> None:
        self._entry.branch(self.function.blocks[1])
        self.builder.ret_void()

    def constant(self, number: Operand, dtype: np.dtype = INT64, lanes: int | None = None) -> Val:
        return number if isinstance(number, Val) else Val.constant(self.builder, number, dtype, lanes)

    def allocate(self, kind: ir.Type) -> ir.Value:
        slot = self._entry.alloca(kind)
        slot.align = 64
        return slot

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, self.constant(initial))

    def stack(self, words: int) -> Val:
        """The address of an int64 array that lasts as long as the call."""
        return Val(self.builder, self.builder.ptrtoint(self.allocate(ir.ArrayType(I64, words)), I64), INT64)

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    @contextmanager
    def loop(self, condition: Callable[[], Val]) -> Iterator[None]:
        test, body, end = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextmanager
    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Val]:
        index = self.variable(start)
        with self.loop(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    def columns(self, width: Val | int, count: int, body: Callable[[Val, Lanes], None]) -> None:
        """Emit `body(column, lanes)` over `width` columns: whole vectors, then one masked vector for the rest."""
        if isinstance(width, int) and width == 1:
            return body(self.constant(0), SCALAR)
        rest = width % count
        with self.range(0, width - rest, count) as column:
            body(column, Lanes(count))
        if isinstance(rest, Val) or rest:
            with self.when(self.constant(rest) > 0):
                body(self.constant(width - rest), self.first_lanes(self.constant(rest), count))
        return None

    def first_lanes(self, active: Val, count: int) -> Lanes:
        int32 = np.dtype(np.int32)
        indices = Val(self.builder, ir.VectorType(I32, count)(list(range(count))), int32)
        return Lanes(count, indices < active.at_most(count).cast(int32).splat(count))

    def lanes_of(self, bits: Val, count: int) -> Lanes:
        """Lane i is on if bit i is."""
        int32 = np.dtype(np.int32)
        powers = Val(self.builder, ir.VectorType(I32, count)([1 << lane for lane in range(count)]), int32)
        return Lanes(count, (bits.cast(int32).splat(count) & powers).differs(0))

    def pointer(self, address: Val, index: Operand = 0, dtype: np.dtype = INT64) -> ir.Value:
        base = self.builder.inttoptr(address.ir, POINTER)
        return self.builder.gep(base, [self.constant(index).ir], source_etype=llvm_type(dtype))

    def load(self, address: Val, index: Operand = 0, dtype: np.dtype = INT64, lanes: Lanes = SCALAR) -> Val:
        """Elements from `index` on of the array at `address`. Masked lanes are not touched, and read as 0."""
        if dtype == BOOL:
            return self.load(address, index, BYTE, lanes).cast(BOOL)
        pointer, kind = self.pointer(address, index, dtype), llvm_type(dtype, lanes.size)
        if lanes.mask is None:
            return Val(self.builder, self.builder.load(pointer, typ=kind, align=dtype.itemsize), dtype)
        name = f"llvm.masked.load.{type_suffix(dtype, lanes.size)}.p0"
        loaded = intrinsic(self.builder, name, kind, pointer, I32(dtype.itemsize), lanes.mask.ir, kind(None))
        return Val(self.builder, loaded, dtype)

    def store(self, value: Val, address: Val, index: Operand = 0, lanes: Lanes = SCALAR) -> None:
        value = value.cast(BYTE) if value.dtype == BOOL else value
        pointer, align = self.pointer(address, index, value.dtype), value.dtype.itemsize
        if lanes.mask is None:
            self.builder.store(value.ir, pointer, align=align)
        else:
            name = f"llvm.masked.store.{type_suffix(value.dtype, lanes.size)}.p0"
            intrinsic(self.builder, name, ir.VoidType(), value.ir, pointer, I32(align), lanes.mask.ir)

    def words(self, address: Val, count: int, first: int = 0) -> list[Val]:
        return [self.load(address, first + i) for i in range(count)]

    def arrays(self, address: Val, count: int, first: int = 0) -> list[Val]:
        """Where the data of NumPy arrays start, from words that hold their `id()`s.

        Python would take a microsecond to find each, and a recurrent call has dozens. NumPy's ABI puts the
        pointer right after the object header.
        """
        return [self.load(array + object.__basicsize__) for array in self.words(address, count, first)]

    def arrays_on_demand(self, address: Val, first: int) -> Callable[[int], Val]:
        """Like `arrays`, by index. Each is loaded here, but only if later code asks for it."""
        here, after = self.builder.block, self.function.append_basic_block()
        self.builder.branch(after)
        self.builder.position_at_end(after)

        @cache
        def array(index: int) -> Val:
            with self.builder.goto_block(here):
                return self.arrays(address, 1, first + index)[0]

        return array

    def record(self, *words: Operand) -> Val:
        """The address of these int64s, on the stack."""
        address = self.stack(len(words))
        for index, word in enumerate(words):
            self.store(self.constant(word), address, index)
        return address

    def address_of(self, function: Code) -> Val:
        return Val(self.builder, self.builder.ptrtoint(function.function, I64), INT64)

    def prefetch(self, address: Val, offset: Operand = 0) -> None:
        """Into L2."""
        pointer = self.pointer(address, offset, BYTE)
        intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def call(self, callee: Code | Val, *args: Operand) -> None:
        """Call a function of this module, or the one at an address."""
        if isinstance(callee, Code):
            function = callee.function
        else:
            function = self.builder.inttoptr(callee.ir, ir.FunctionType(ir.VoidType(), [I64] * len(args)).as_pointer())
        self.builder.call(function, [self.constant(arg).ir for arg in args])

    def fma(self, a: Val, b: Operand, c: Operand) -> Val:
        return a.call("fma", b, c) if self.target.has_fma else a * b + c
