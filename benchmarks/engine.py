"""seqkit against itself: blocks, tracing, threads, paths, the machine's product rate, start-up and memory."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch

import ours
import seqkit as sk
from compare import HERE, WORKLOADS, workload
from peers import THREADS
from seqkit import nn
from timing import ratios, run_parts, show, timed

BATCHED = [name for name in WORKLOADS if name != "single"]
MODES = ("infer", "train")


def run(name, mode="infer", cell="lstm", **options):
    """A call that goes through the workload's batches."""
    work, rng = workload(name), np.random.default_rng(0)
    prepare = ours.seqkit(cell, mode, work["input"], work["hidden"], **options)
    calls = [prepare(rng.standard_normal((sum(b), work["input"]), np.float32), b) for b in work["batches"]]

    def call():
        sk.set_num_threads(options.get("threads", THREADS))
        calls[-1]()  # brings the weights back into cache, and wakes the threads
        start = time.perf_counter()
        for each in calls:
            each()
        return (time.perf_counter() - start) / len(calls)

    return call


def block():
    for mode in MODES:
        show(
            f"LSTM in a block / nn.LSTM, {mode}",
            {n: ratios(run(n, mode), run(n, mode, block=True))[0] for n in BATCHED},
        )
    model, x = ours.BlockLSTM(128), sk.LoDTensor(np.ones((17, 128), "f"), [17])
    show("tracing that block / nn.LSTM", {"single": ratios(run("single"), timed(lambda: model.trace(x), 20))[0]})


def threads():
    for mode in MODES:
        show(f"one thread / two, {mode}", {n: ratios(run(n, mode), run(n, mode, threads=1))[0] for n in WORKLOADS})


def paths():
    for mode in MODES:
        for hidden in (16, 32, 64, 100, 128, 256, 300, 512, 1024):
            results = {}
            for name in [f"{hidden}x{batch}" for batch in (1, 4, 16, 64, 512) if hidden**2 * batch < 2e7]:
                calls = [run(name, mode, path=path) for path in ("auto", "batch", "sequence")]
                results[name] = 1 / ratios(*calls, seconds=0.2).min()
            show(f"auto / the best forced path, {mode}", results)


def rate():
    """Against the fastest of three large products: PyTorch's, NumPy's and our own. Each favours other processors."""
    torch.set_num_threads(THREADS)
    a, b, out = torch.randn(1024, 512), torch.randn(512, 2048), torch.empty(1024, 2048)
    weight = nn.Parameter(b.numpy())
    large = [
        timed(lambda: torch.mm(a, b, out=out), rest=0.05),
        timed(lambda: np.matmul(a.numpy(), b.numpy(), out=out.numpy()), rest=0.2),
        timed(sk.no_grad()(lambda: a.numpy() @ weight), rest=0.02),
    ]
    gigaflops = [2e-9 * a.numel() * b.shape[1] / min(call() for _ in range(5)) for call in large]
    show("GFLOP/s of a large product", dict(zip(("torch", "numpy", "seqkit"), gigaflops, strict=True)))
    for mode, products in zip(MODES, (1, 3), strict=True):
        shares = {}
        for name, work in WORKLOADS.items():
            terms = (
                products
                * np.mean([sum(each) for each in work["batches"]])
                * 4
                * work["hidden"]
                * (work["input"] + work["hidden"])
            )
            shares[name] = terms / (a.numel() * b.shape[1]) * ratios(run(name, mode), *large).min()
        show(f"share of the rate of the fastest one, LSTM {mode}", shares)


def in_a_new_process(code, **environment):
    command = [sys.executable, "-c", code]
    return float(
        subprocess.run(command, env=os.environ | environment, cwd=HERE, capture_output=True, check=True).stdout
    )


def start():
    code = """
import time
start = time.perf_counter()
import numpy as np, ours
ours.seqkit({!r}, "train", 128, 128)(np.ones((99, 128), "f"), [33] * 3)()
print(time.perf_counter() - start)"""
    with tempfile.TemporaryDirectory() as folder:
        cells = {"empty cache": "lstm", "known cell": "lstm", "new cell": "lnlstm"}
        seconds = {name: in_a_new_process(code.format(cell), SEQKIT_CACHE_DIR=folder) for name, cell in cells.items()}
    show("seconds to import and take a first training step", seconds)


def memory():
    code = """
import json, numpy as np, ours, peers
def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1024
lengths = json.load(open("workloads.json"))["documents"]["batches"][-1]
prepare = {}("lstm", {!r}, 128, 128)
prepare(np.ones((64, 128), "f"), [8] * 8)()
call = prepare(np.ones((sum(lengths), 128), "f"), lengths)
open("/proc/self/clear_refs", "w").write("5")
before = megabytes("VmRSS:")
call()
print(megabytes("VmHWM:") - before)"""
    for mode in MODES:
        peaks = {name: in_a_new_process(code.format(name, mode)) for name in ("ours.seqkit", "peers.torch_packed")}
        show(f"MB that a step adds at its peak, largest batch of documents (outputs: 1.7), {mode}", peaks)


if __name__ == "__main__":
    run_parts(__doc__, block, threads, paths, rate, start, memory)
