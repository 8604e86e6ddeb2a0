"""Small models that between them use every kind of pass in a loop, and a way to run them on any driver."""

import numpy as np

import seqkit as sk
from seqkit import nn, ops
from seqkit._core.mode import using
from seqkit_kernels.cuda.backend import CudaBackend


class NormLSTM(nn.Layer):
    def __init__(self, size):
        self.state_size, self.dense, self.norm = (size, size), nn.Dense(4 * size), nn.LayerNorm()

    def forward(self, x, state):
        i, f, g, o = ops.split(self.norm(self.dense(x, state[0])), 4)
        c = ops.sigmoid(f) * state[1] + ops.sigmoid(i) * ops.tanh(g)
        return ops.sigmoid(o) * ops.tanh(c), c


class Decoder(nn.Layer):
    """Attends to its input, and either steps through it too or generates from it."""

    def __init__(self, size, generating=False):
        self.embed, self.cell, self.head = nn.Embedding(5, size // 4), nn.GRUCell(size), nn.Dense(5)
        self.key, self.query, self.score = nn.Dense(size // 4), nn.Dense(size // 4), nn.Dense(1)
        self.size, self.generating = size, generating

    def forward(self, x):
        rnn = sk.DynamicRNN(max_steps=40 if self.generating else None)
        with rnn.block():
            source = rnn.static_input(x)
            if self.generating:
                token = rnn.memory(init=np.arange(len(x)) % 5)
            step = self.embed(token) if self.generating else rnn.step_input(x)
            h = rnn.memory(init=np.zeros((len(x), self.size), x.dtype))
            scores = self.score(ops.tanh(self.key(source) + ops.sequence_expand_as(self.query(h), source)))
            new = self.cell(ops.concat([step, ops.sequence_pool(source * ops.sequence_softmax(scores), "sum")]), h)
            rnn.update_memory(h, new)
            rnn.output(logits := self.head(new))
            if self.generating:
                rnn.update_memory(token, best := ops.argmax(logits))
                rnn.stop_when((best == 0) | (rnn.step_idx[:, 0] >= token))
        return rnn()


def run_on(backend: CudaBackend, path, model, x):
    """The output and the input's gradient. Every op goes to `backend`, as in a parity check."""
    x.zero_grad()
    with using(device=backend, path=path):
        y = model(x)
        y.backward(np.random.default_rng(0).standard_normal(y.shape))
    return y.numpy(), x.grad.numpy()
