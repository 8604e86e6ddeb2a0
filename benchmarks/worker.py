"""One contestant's process: reads jobs and writes answers as JSON lines. Stays valid Python 3.7."""

import importlib
import json
import os
import sys
import time

import numpy as np

SECONDS = 0.15


def wait_for_the_gpu():
    if "cupy" in sys.modules:
        sys.modules["cupy"].cuda.runtime.deviceSynchronize()
    elif "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()


def seconds_per_call(calls):
    """The median over passes through all the calls."""
    times, end = [], time.perf_counter() + SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        for call in calls:
            call()
        wait_for_the_gpu()
        times.append((time.perf_counter() - start) / len(calls))
    return float(np.median(times))


def main():
    name, options = sys.argv[1], json.loads(sys.argv[2])
    contestant = getattr(importlib.import_module("ours" if name == "seqkit" else "peers"), name)
    answers, calls = os.fdopen(os.dup(1), "w", buffering=1), []
    os.dup2(2, 1)  # a library's own prints must not land among the answers
    for job in map(json.loads, sys.stdin):
        if job == "time":
            print(seconds_per_call(calls), file=answers)
            continue
        cell, mode, work = job
        prepare, rng = contestant(cell, mode, work["input"], work["hidden"], **options), np.random.default_rng(0)
        batches = work["batches"] if prepare else []
        calls = [prepare(rng.standard_normal((sum(b), work["input"]), np.float32), b) for b in batches]
        for call in calls * 2:
            call()
        wait_for_the_gpu()
        print(len(calls), file=answers)


if __name__ == "__main__":
    main()
