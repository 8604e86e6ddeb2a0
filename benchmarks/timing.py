"""Comparing calls within one process: they take turns many times, and the median of their ratios counts."""

import argparse
import time

import numpy as np


def ratios(first, *others, seconds=2.0):
    """The time of each of `others` over that of `first`. Each returns its own time."""
    times, end = [[call() for call in (first, *others)]], time.perf_counter() + seconds
    while len(times) < 6 or time.perf_counter() < end:
        times.append([call() for call in (first, *others)])
    return np.median(np.array(times)[1:, 1:] / np.array(times)[1:, :1], axis=0)


def timed(function, repeats=1, rest=0.0):
    """`rest` lets a library's spinning threads go to sleep before the next contestant's turn."""

    def call():
        function()
        start = time.perf_counter()
        for _ in range(repeats):
            function()
        seconds = (time.perf_counter() - start) / repeats
        time.sleep(rest)
        return seconds

    return call


def show(title, results):
    print(f"{title}: " + "  ".join(f"{name} {value:.2f}" for name, value in results.items()), flush=True)


def run_parts(description, *functions):
    """Those that `--parts` names, or else all."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", default=list(parts), type=lambda text: text.split(","), help=", ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
