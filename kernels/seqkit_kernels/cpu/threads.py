"""A thread pool whose workers never leave native code, so a hand-off costs no GIL and no system call.

The caller posts a job and then claims its tasks like any worker. No result therefore depends on a worker
turning up: a forked child, or a second caller who finds the pool busy, just does all its own tasks.

Inside another library's program, jobs can go to that library's OpenMP threads instead. Both kinds of worker spin
while they wait, so two pools that take turns on the same cores slow each other.
"""

import atexit
import ctypes
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from .. import cores
from ..once import once
from .codegen.code import Code
from .codegen.jit import Library, Native
from .codegen.target import Target
from .codegen.values import Val, intrinsic

# The pool's state is one int64 array. Words that different threads write sit on different cache lines.
_UNCLAIMED, _FINISHED, _BUSY = 0, 16, 32
_TASK, _ARGUMENTS, _COUNT, _CLOSED, _THREADS, _ACQUIRE, _RELEASE, _PARALLEL, _JOINED = range(33, 42)
_WORKERS = 48  # from here, for each thread: whether it sleeps, and the lock that it sleeps on
_SPINS = 1 << 15  # about a millisecond on Zen 3: long enough to bridge the Python between two kernels


def _atomic_load(code: Code, state: Val, word: Val | int) -> Val:
    return state.wrap(code.builder.load_atomic(code.pointer(state, word), "seq_cst", 8, typ=state.ir.type))


def _atomic(code: Code, operation: str, state: Val, word: Val | int, value: Val | int) -> Val:
    return state.wrap(code.builder.atomic_rmw(operation, code.pointer(state, word), state.like(value).ir, "seq_cst"))


def _pause(code: Code, spins: Val) -> None:
    if code.target.is_x86:
        intrinsic(code.builder, "llvm.x86.sse2.pause", ir.VoidType())
    if "windows" not in code.target.triple:
        with code.when((spins % 1024).equals(1023)):  # the thread that we wait for may need this core
            intrinsic(code.builder, "sched_yield", ir.IntType(32))


@contextmanager
def _flushing_subnormals(code: Code) -> Iterator[None]:
    """On x86 an operation on a subnormal float is some hundred times slower, and fading gradients, softmax tails and
    Adam's moments make plenty. So results that small become 0, as on a GPU."""

    def control(instruction: str, word: Val) -> None:
        if code.target.is_x86:
            intrinsic(code.builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), code.pointer(word))

    before, during = code.stack(1), code.stack(1)
    control("stmxcsr", before)
    code.store(code.load(before, 0, np.dtype(np.int32)) | 0x8000, during)
    control("ldmxcsr", during)
    yield
    control("ldmxcsr", before)


def _generate(module: ir.Module, target: Target) -> None:
    with Code(module, target, "work", 2) as work:
        state, thread = work.args
        with work.loop(lambda: _atomic_load(work, state, _UNCLAIMED) > 0):
            left = _atomic(work, "sub", state, _UNCLAIMED, 1)
            with work.when(left > 0):  # the job cannot end, or be replaced, before this task does
                task, arguments, count = work.words(state, 3, _TASK)
                work.call(task, arguments, count - left, thread)
                _atomic(work, "add", state, _FINISHED, 1)

    with Code(module, target, "wake", 2) as wake:
        state, threads = wake.args
        with wake.range(1, threads) as thread, wake.when(_atomic(wake, "xchg", state, _WORKERS + 2 * thread, 0) > 0):
            wake.call(wake.load(state, _RELEASE), wake.load(state, _WORKERS + 2 * thread + 1))

    with Code(module, target, "serve", 2) as code, _flushing_subnormals(code):
        (state, thread), spins = code.args, code.variable(0)
        with code.loop(lambda: _atomic_load(code, state, _CLOSED).equals(0)):
            _pause(code, spins.get())
            spins.set(spins.get() + 1)
            with code.when(_atomic_load(code, state, _UNCLAIMED) > 0):
                code.call(work, state, thread)
                spins.set(0)
            with code.when(spins.get() > _SPINS):
                _atomic(code, "xchg", state, _WORKERS + 2 * thread, 1)
                with code.when(_atomic_load(code, state, _CLOSED).equals(0)):
                    code.call(code.load(state, _ACQUIRE), code.load(state, _WORKERS + 2 * thread + 1), 1)
                spins.set(0)

    with Code(module, target, "join", 1) as join, _flushing_subnormals(join):
        join.call(work, join.args[0], _atomic(join, "add", join.args[0], _JOINED, 1))

    with Code(module, target, "close", 1) as code:
        _atomic(code, "xchg", code.args[0], _CLOSED, 1)
        code.call(wake, code.args[0], code.load(code.args[0], _THREADS))

    with Code(module, target, "run", 4) as code, _flushing_subnormals(code):
        state, task, arguments, count = code.args
        alone = code.variable(1)
        with code.when(count > 1):
            alone.set(_atomic(code, "xchg", state, _BUSY, 1))
        busy = alone.get() > 0
        with code.when(busy), code.range(0, count) as index:
            code.call(task, arguments, index, 0)
        with code.when(~busy):
            for word, value in ((_TASK, task), (_ARGUMENTS, arguments), (_COUNT, count), (_FINISHED, count * 0)):
                code.store(value, state, word)
            _atomic(code, "xchg", state, _UNCLAIMED, count)
            parallel, threads = code.load(state, _PARALLEL), code.load(state, _THREADS)
            with code.when(parallel.equals(0)):
                code.call(wake, state, count.at_most(threads))
                code.call(work, state, 0)
            with code.when(~parallel.equals(0)):  # always the whole team, which OpenMP would otherwise rebuild
                code.store(count * 0, state, _JOINED)
                code.call(parallel, code.address_of(join), state, threads, 0)
            spins = code.variable(0)
            with code.loop(lambda: _atomic_load(code, state, _FINISHED) < count):
                _pause(code, spins.get())
                spins.set(spins.get() + 1)
            _atomic(code, "xchg", state, _BUSY, 0)


@once
def _library() -> Library:
    return Library(("serve", "close", "run"), _generate)


@once
def _runner() -> Native:
    word = ctypes.c_int64
    return _library().function("run", word, word, ctypes.c_char_p, word)


class Pool:
    """`size` threads, the caller included. The others start with the first job that has work for them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._state = np.zeros(_WORKERS + 2 * size, np.int64)
        self._address = self._state.ctypes.data
        self._workers: list[threading.Thread] = []
        self._starting = threading.Lock()

    def run(self, task: Native, arguments: list[int], count: int) -> None:
        """Call `task(arguments, index, thread)` for each index below `count`; `thread` is below `size`."""
        if count > 1 and len(self._workers) < self.size - 1:
            self._start()
        _runner().call(self._address, task.address, struct.pack(f"{len(arguments)}q", *arguments), count)

    def team(self) -> tuple[int, int]:
        """`(run, state)`, by which a lone task hands out jobs of its own: `run(state, task, arguments, count)`."""
        if len(self._workers) < self.size - 1:
            self._start()
        return _runner().address, self._address

    def _start(self) -> None:
        with self._starting:
            # CPython's own locks exist on every platform, and need no GIL.
            python, word = ctypes.pythonapi, ctypes.c_int64
            allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", python))
            self._state[_THREADS] = self.size
            self._state[_ACQUIRE] = ctypes.cast(python.PyThread_acquire_lock, ctypes.c_void_p).value or 0
            self._state[_RELEASE] = ctypes.cast(python.PyThread_release_lock, ctypes.c_void_p).value or 0
            serve = _library().function("serve", word, word)
            for thread in range(len(self._workers) + 1, self.size):
                self._state[_WORKERS + 2 * thread + 1] = lock = allocate()
                python.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
                worker = threading.Thread(target=self._serve, args=(serve, thread), name="seqkit", daemon=True)
                worker.start()
                self._workers.append(worker)

    def _serve(self, serve: Native, thread: int) -> None:
        serve.call(self._address, thread)

    def close(self) -> None:
        if self._workers:
            _library().function("close", ctypes.c_int64).call(self._address)
        for worker in self._workers:
            worker.join()


_pool = Pool(len(cores()))


class HostedPool(Pool):
    """Within `with`, this thread's jobs go to an OpenMP team of `size`. `parallel` is the address of GOMP_parallel."""

    def __init__(self, size: int, parallel: int) -> None:
        super().__init__(size)
        self._state[_THREADS], self._state[_PARALLEL] = size, parallel if size > 1 else 0

    def _start(self) -> None:
        pass

    def __enter__(self) -> None:
        _hosts.pools = (self, *_hosts.pools)

    def __exit__(self, *_: object) -> None:
        _hosts.pools = _hosts.pools[1:]


class _Hosts(threading.local):
    pools: tuple[Pool, ...] = ()


_hosts = _Hosts()


def pool() -> Pool:
    return _hosts.pools[0] if _hosts.pools else _pool


def set_num_threads(count: int) -> None:
    global _pool
    if count != _pool.size:
        old, _pool = _pool, Pool(count)
        old.close()


def share(work: int, least: int) -> int:
    """How many threads are worth using when each should get at least `least` of `work`."""
    return max(1, min(pool().size, work // least))


def small_tasks(work: int, least: int) -> int:
    """A few tasks for each thread of `share`, so that uneven ones even out; but one for a lone thread."""
    return 4 * share(work, least) - 3


def _forget_workers() -> None:
    global _pool
    _pool = Pool(_pool.size)


atexit.register(lambda: _pool.close())  # before the code that the workers run is unloaded
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
