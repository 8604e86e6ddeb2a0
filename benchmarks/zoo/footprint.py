"""What the zoo's cells cost besides their running time: seconds to compile, and memory. Each is a new process."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import contestants
import numpy as np
from cells import CELLS


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024


def first_call(name, scale=1):
    """Seconds for a first training call. `scale` multiplies the size of a head."""
    import seqkit  # noqa: F401  importing is not compiling

    cell = CELLS[name]
    if scale > 1:
        inputs = [(kind, (*shape[:-1], shape[-1] * scale) if shape[1:] else shape) for kind, shape in cell.inputs]
        memories = [(heads, k * scale, v * scale) for heads, k, v in cell.memories]
        cell = cell._replace(memories=memories, inputs=inputs, output=memories[0][::2])
    call, _ = contestants.seqkit(contestants.Problem.drawn(name, cell, True, [3, 2]))
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def added_memory(steps, train):
    """MB at the peak of one call of the delta rule, beyond its inputs, outputs and their gradients."""
    contestants.seqkit(contestants.Problem.drawn("delta", CELLS["delta"], train, [20]))[0]()
    problem = contestants.Problem.drawn("delta", CELLS["delta"], train, [steps])
    call, _ = contestants.seqkit(problem)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS:")
    results = call()
    return megabytes("VmHWM:") - before - sum(np.prod(each.shape) * 4 for each in results) / 2**20


def in_a_new_process(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEQKIT_CACHE_DIR"] = folder
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            return worker.submit(function, *arguments).result()


def main():
    for name in CELLS:
        print(f"{name}: first training call, empty cache: {in_a_new_process(first_call, name):.2f} s")
    for scale in (4, 16):
        print(f"delta with {scale**2} times the state: {in_a_new_process(first_call, 'delta', scale):.2f} s")
    for train in (False, True):
        for steps in (1024, 16384):
            added = in_a_new_process(added_memory, steps, train)
            print(f"delta, {'training' if train else 'no_grad'}, {steps} steps: adds {added:.1f} MB")


if __name__ == "__main__":
    main()
