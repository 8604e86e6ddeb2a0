"""`torch.nn.LSTM`'s time over that of `sk.interop.accelerate` of it, called in the same way from PyTorch."""

import copy

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import seqkit as sk
from compare import WORKLOADS, workload
from peers import THREADS
from timing import ratios, run_parts, show, timed

VOCABULARY, TAGS = 2000, 20


def speed_up(original, replacement, batches, step, training):
    """Over the faster of PyTorch's two ways: `step(model, batch)` on packed batches, and on padded ones."""
    padded = [pad_packed_sequence(batch)[0] for batch in batches]

    def contestant(model, inputs):
        def run():
            with torch.set_grad_enabled(training):
                for batch in inputs:
                    step(model, batch)

        return timed(run, rest=0.03)

    ours, *theirs = contestant(replacement, batches), contestant(original, batches), contestant(original, padded)
    return ratios(ours, *theirs, seconds=6.0).min()


def packed_batches(work, make_rows):
    return [pack_sequence(make_rows(sum(b)).split(b), enforce_sorted=False) for b in work["batches"]]


def rows_of(x):
    return x if isinstance(x, torch.Tensor) else x.data


def with_rows(x, rows):
    return rows if isinstance(x, torch.Tensor) else x._replace(data=rows)


def layer():
    def step(model, batch):
        y = rows_of(model(with_rows(batch, rows_of(batch).detach().requires_grad_(torch.is_grad_enabled())))[0])
        if y.requires_grad:
            model.zero_grad()
            y.sum().backward()

    for training in (False, True):
        results = {}
        for name in WORKLOADS:
            work = workload(name)
            batches = packed_batches(work, lambda rows, width=work["input"]: torch.randn(rows, width))
            original = torch.nn.LSTM(work["input"], work["hidden"])
            replacement = sk.interop.accelerate(copy.deepcopy(original))
            torch.testing.assert_close(replacement(batches[0]), original(batches[0]), rtol=1e-4, atol=1e-4)
            results[name] = speed_up(original, replacement, batches, step, training)
        results["geometric mean"] = np.exp(np.log(list(results.values())).mean())
        show(f"the layer alone, {'training' if training else 'forward'}", results)


class Tagger(torch.nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(VOCABULARY, width), torch.nn.Linear(hidden, TAGS)
        self.lstm = torch.nn.LSTM(width, hidden)

    def forward(self, ids):
        y, _ = self.lstm(with_rows(ids, self.embed(rows_of(ids))))
        return torch.nn.functional.cross_entropy(self.head(rows_of(y)).view(-1, TAGS), rows_of(ids).view(-1) % TAGS)


def model():
    """PyTorch's threads and ours now take turns on the same cores."""
    results = {}
    for name in WORKLOADS:
        work = workload(name)
        original = Tagger(work["input"], work["hidden"])
        changed = sk.interop.accelerate(copy.deepcopy(original))
        optimizers = {each: torch.optim.Adam(each.parameters(), fused=True) for each in (original, changed)}

        def step(tagger, ids, optimizers=optimizers):
            tagger.zero_grad()
            tagger(ids).backward()
            optimizers[tagger].step()

        batches = packed_batches(work, lambda rows: torch.randint(VOCABULARY, (rows,)))
        results[name] = speed_up(original, changed, batches, step, True)
    results["geometric mean"] = np.exp(np.log(list(results.values())).mean())
    show("a training step of a whole tagger", results)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    torch.set_num_threads(THREADS)
    sk.set_num_threads(THREADS)
    run_parts(__doc__, layer, model)
