"""Run by `.ci/install`, with nothing installed but seqkit and what it requires."""

import sys
from pathlib import Path

import numpy as np

import seqkit as sk
from seqkit import nn, ops, optim, testing

assert Path(sk.__file__).is_relative_to(sys.prefix), sk.__file__


def make() -> nn.Layer:
    return nn.Sequential(nn.Embedding(5, 8), nn.GRU(16), nn.Dense(5))


sk.seed(0)
ids = sk.LoDTensor([0, 1, 2, 3, 2, 1, 4, 1, 1], [3, 0, 6])
following = sk.LoDTensor([1, 2, 0, 2, 1, 4, 1, 1, 0], [3, 0, 6])
optimizer = optim.Adam(model := make(), 0.05)
for _ in range(60):
    optimizer.zero_grad()
    ops.mean(ops.cross_entropy(model(ids), following)).backward()
    sk.distributed.average_gradients(model, ids.shape[0])
    optimizer.step()

sk.save("model.safetensors", model)
sk.load("model.safetensors", loaded := make())
np.testing.assert_array_equal(ops.argmax(loaded(ids)), following)
testing.check_parity(nn.RNN(2), ids.astype("float32")[:, None], devices=["cpu", "cuda-emulator"], paths=["auto"])
print(f"trained with Python {sys.version.split()[0]} and NumPy {np.__version__}")
