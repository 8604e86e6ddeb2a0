"""Whether time and memory per row stay flat as batches grow, and whether memory stays flat as training goes on."""

import gc
import json
import tracemalloc
from pathlib import Path

import numpy as np

import seqkit as sk
from seqkit import nn, ops, optim
from seqkit_kernels.cpu import memory
from timing import ratios, run_parts, show, timed


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024


def batch(lengths, width):
    rows = np.random.default_rng(0).standard_normal((sum(lengths), width), np.float32)
    return sk.LoDTensor(rows, [np.array(lengths)], requires_grad=True)


def lstm_on(lengths, width, training):
    layer, rows, lengths = nn.LSTM(width), batch(lengths, width).numpy(), np.array(lengths)

    def train():
        layer.zero_grad()
        ops.sum(layer(sk.LoDTensor(rows, [lengths], requires_grad=True))).backward()

    return train if training else sk.no_grad()(lambda: layer(sk.LoDTensor(rows, [lengths])))


def peak(call):
    """The bytes allocated at the peak of a call, touched or not, starting from an empty pool."""
    memory._pool.clear()
    tracemalloc.start()
    call()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def compare(cases):
    """Each case is a width, and the lengths of a small batch and of a large one."""
    for training in (False, True):
        times, peaks = {}, {}
        for name, (width, *batches) in cases.items():
            small, large = (lstm_on(lengths, width, training) for lengths in batches)
            growth = sum(batches[1]) / sum(batches[0])
            times[name] = ratios(timed(small), timed(large), seconds=1)[0] / growth
            peaks[name] = peak(large) / peak(small) / growth
        for what, results in (("time", times), ("memory", peaks)):
            show(f"{what} per row, large batch / small, {'training' if training else 'forward'}", results)


def tenfold():
    workloads = json.loads(Path(__file__).with_name("workloads.json").read_text())
    firsts = {name: (work["hidden"], work["batches"][0]) for name, work in workloads.items()}
    compare({f"{name}, more": (width, lengths, lengths * 10) for name, (width, lengths) in firsts.items()})
    compare({f"{name}, longer": (width, ns, [10 * n for n in ns]) for name, (width, ns) in firsts.items()})


def extremes():
    compare(
        {
            "a million steps": (32, [10**4], [10**6]),
            "a million sequences": (32, [1] * 10**4, [1] * 10**6),
            "one long among short": (32, [1000] + [4] * 500, [100_000] + [4] * 50_000),
            "32 of 10,000 steps": (32, [100] * 32, [10_000] * 32),
        }
    )


class Decoder(nn.Layer):
    def __init__(self, width):
        self.attention, self.cell, self.dropout = nn.Attention(width), nn.GRUCell(width), nn.Dropout(0.1)

    def forward(self, targets, sources):
        with (rnn := sk.DynamicRNN()).block():
            x, h = rnn.step_input(targets), rnn.memory(shape=[self.cell.hidden_size])
            context, _ = self.attention(h, rnn.static_input(sources))
            rnn.update_memory(h, new := self.cell(ops.concat([self.dropout(x), context]), h))
            rnn.output(new)
        return ops.mean(rnn())


def attention():
    Path("/proc/self/clear_refs").write_text("5")
    optimizer = optim.Adam(model := Decoder(256))
    model(batch([200] * 64, 256), batch([1000] * 64, 256)).backward()
    optimizer.step()
    show(
        "attention training, 64 x 200 steps x 1,000 rows x 256", {"MB of the process at its peak": megabytes("VmHWM:")}
    )


def endurance():
    gc.disable()
    layers = embed, encoder, decoder = [nn.Embedding(100, 32), nn.LSTM(32, bidirectional=True), Decoder(32)]
    optimizer, rng, sizes = optim.Adam(layers), np.random.default_rng(0), {}
    for step in range(1, 10_001):
        lengths = rng.integers(0, rng.integers(2, 40), (2, rng.integers(1, 33))) + np.array([[1], [0]])
        targets, sources = (embed(sk.LoDTensor(rng.integers(0, 100, each.sum()), each)) for each in lengths)
        optimizer.zero_grad()
        decoder(targets, encoder(sources)).backward()
        optimizer.step()
        if step in (1000, 2500, 5000, 10_000):
            sizes[f"step {step}"] = megabytes("VmRSS:")
    show("MB of the process, with changing lengths and no cycle collector", sizes)
    gc.enable()


if __name__ == "__main__":
    run_parts(__doc__, endurance, attention, tenfold, extremes)
