"""Time an epoch of examples/g2p.py against the same model in PyTorch, which gets batches sorted by length.

The two take turns on equal shares of the epoch, so that a change in the machine's load falls on both.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import seqkit as sk
from peers import THREADS

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import g2p

IGNORED = -100


class TorchSpeller(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.phones = nn.Embedding(len(g2p.LETTERS), 64), nn.Embedding(len(g2p.PHONES), 64)
        self.encoder, self.cell = nn.LSTM(64, 128, bidirectional=True), nn.GRUCell(64 + 256, 256)
        self.key, self.query, self.score = nn.Linear(256, 64), nn.Linear(256, 64), nn.Linear(64, 1)
        self.head = nn.Linear(512, len(g2p.PHONES))

    def forward(self, letters, lengths, previous):
        embedded = self.letters(letters)
        if lengths.min() == lengths.max():  # nearly always, once sorted; the padded kernel is the faster one
            source, (boot, _) = self.encoder(embedded)
        else:
            packed, (boot, _) = self.encoder(pack_padded_sequence(embedded, lengths, enforce_sorted=False))
            source = pad_packed_sequence(packed)[0]
        source, h, states = source.transpose(0, 1).contiguous(), torch.cat(list(boot), 1), []
        keys, padding = self.key(source), torch.arange(len(letters)) >= lengths[:, None]
        for phone in self.phones(previous):
            scores = self.score(torch.tanh(keys + self.query(h)[:, None]))[:, :, 0].masked_fill(padding, -torch.inf)
            context = (scores.softmax(1)[:, None] @ source)[:, 0]
            h = self.cell(torch.cat([phone, context], 1), h)
            states.append(torch.cat([h, context], 1))
        return self.head(torch.stack(states))


def train_torch(model, optimizer, batches):
    for batch in batches:
        letters = [torch.tensor([g2p.LETTERS.index(letter) for letter in word]) for word, _ in batch]
        previous = pad_sequence([torch.tensor([g2p.EDGE, *phones]) for _, phones in batch])
        targets = pad_sequence([torch.tensor([*phones, g2p.EDGE]) for _, phones in batch], padding_value=IGNORED)
        logits = model(pad_sequence(letters), torch.tensor([len(word) for word in letters]), previous)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="of the epoch to run")
    share = parser.parse_args().share
    torch.set_num_threads(THREADS)
    torch.set_flush_denormal(True)  # as seqkit does
    sk.set_num_threads(THREADS)
    rng, pairs = np.random.default_rng(0), g2p.split(g2p.load_lexicon(), None, np.random.default_rng(0))[0]
    by_length = sorted(pairs, key=lambda pair: (len(pair[0]), len(pair[1])))
    starts = rng.permutation(range(0, len(pairs), g2p.BATCH_SIZE))
    ours, theirs = g2p.Speller("cpu"), TorchSpeller()
    optimizer, seconds = torch.optim.Adam(theirs.parameters()), []
    for turn in [starts[:2], *np.array_split(starts[: round(share * len(starts))], 10)]:  # the first warms up
        batches = [by_length[start : start + g2p.BATCH_SIZE] for start in turn]
        shuffled = [pair for start in turn for pair in pairs[start : start + g2p.BATCH_SIZE]]
        seconds.append([])
        for run, arguments in ((g2p.train, (ours, shuffled, 1)), (train_torch, (theirs, optimizer, batches))):
            time.sleep(0.25)
            start = time.perf_counter()
            run(*arguments)
            seconds[-1].append(time.perf_counter() - start)
    first, second = np.sum(seconds[1:], 0) / share
    print(f"seconds per epoch: seqkit {first:.1f}  torch {second:.1f}  -> {second / first:.2f}x")


if __name__ == "__main__":
    main()
