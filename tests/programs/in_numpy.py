"""What a program means: plain NumPy in float64, one sequence at a time, with nothing from seqkit.

A value is an array of one row, or of a run of rows. Every choice (a comparison, a kink's side, the winners among ties)
and every detached value goes through `Ops.fixed`. A run that replays them is smooth in its inputs, and its slope is
the gradient that the manual promises, so central differences hold at kinks and ties too.
"""

import math
import re
import zlib
from functools import lru_cache
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from scipy import special

from programs.program import Block, Learnt


@lru_cache(maxsize=1024)
def _compiled(text):
    """An expression for `Ops`, and whether it rounds, as against moving or choosing elements."""
    rounds = bool(
        re.search(
            r" [-+*/@] |tanh|sigmoid|soft|sum|mean|average|sqrt|exp[(m]|log|sin|cos|erf|silu|gelu|gamma|conv", text
        )
    )
    text = re.sub(r"(\w+) > (\S+)", r"ops.sign(\1 - \2) > 0", text.replace("float32", "float64"))
    return compile(re.sub(r"(\w+)\.detach\(\)", r"ops.fixed(\1)", text), "<step>", "eval"), rounds


class Doubtful(Exception):
    """Rounding could decide this program's result, so that no single answer is the right one."""


class Ops:
    exp, log, sqrt, tanh, sum, mean = map(staticmethod, (np.exp, np.log, np.sqrt, np.tanh, np.sum, np.mean))
    where, transpose, stack, zeros_like = map(staticmethod, (np.where, np.transpose, np.stack, np.zeros_like))
    sin, cos, expm1, log1p, cumsum = map(staticmethod, (np.sin, np.cos, np.expm1, np.log1p, np.cumsum))
    einsum, swapaxes, erf, lgamma = map(staticmethod, (np.einsum, np.swapaxes, special.erf, special.gammaln))

    def __init__(self, margin=0.0, replay=None, jitter=0.0):
        self.margin, self.jitter, self.choices, self.replay = margin, jitter, [], replay and iter(replay)

    def fixed(self, value):
        self.choices.append(next(self.replay) if self.replay else value)
        return self.choices[-1]

    def sign(self, x):
        if self.margin and ((x != 0) & (abs(x) < self.margin)).any():
            raise Doubtful("a near tie")
        return self.fixed(np.sign(x))

    def maximum(self, a, b):
        share = (self.sign(a - b) + 1) / 2
        return share * a + (1 - share) * b

    def minimum(self, a, b):
        return -self.maximum(-a, -b)

    def relu(self, x):
        return x * (self.sign(x) > 0)

    def abs(self, x):
        return x * self.sign(x)

    def clip(self, x, low, high):
        return np.where(self.sign(x - low) < 0, low, np.where(self.sign(x - high) > 0, high, x))

    def sigmoid(self, x):
        return 1 / (1 + np.exp(-x))

    def softplus(self, x):
        return np.logaddexp(x, 0)

    def silu(self, x):
        return x * self.sigmoid(x)

    def log_sigmoid(self, x):
        return -self.softplus(-x)

    def gelu(self, x):
        return x * special.ndtr(x)

    def spike(self, v, threshold):
        """This and the next two stand for the custom gradients of `check.py`."""
        above = v - threshold
        return (self.sign(above) > 0) + (above - self.fixed(above)) / (1 + self.fixed(above) ** 2)

    def mirrored_gradient(self, x):
        return self.fixed(x) + (x - self.fixed(x))[:, ::-1]

    def clipped_gradient(self, x):
        """No function has this slope, so only its values are of use."""
        return x

    def _best(self, x, axis):
        return self.sign(x - x.max(axis, keepdims=True)) == 0

    def max(self, x, axis, keepdims=False):
        if isinstance(axis, tuple):
            kept = [size for each, size in enumerate(x.shape) if each not in axis]
            merged = np.moveaxis(x, axis, range(-len(axis), 0)).reshape(*kept, math.prod(x.shape[a] for a in axis))
            return np.expand_dims(self.max(merged, -1), axis if keepdims else ())
        best = self._best(x, axis)
        first = np.take_along_axis(x, best.argmax(axis, keepdims=True), axis)  # a mean of equals could round
        top = first + ((x - first) * best).sum(axis, keepdims=True) / best.sum(axis, keepdims=True)
        return top if keepdims else top.squeeze(axis)

    def min(self, x, axis, keepdims=False):
        return -self.max(-x, axis, keepdims)

    def argmax(self, x, axis, keepdims=False):
        return self._best(x, axis).argmax(axis, keepdims=keepdims)

    def top_k(self, x, k):
        self.sign(np.diff(np.sort(x)[..., -k - 1 :]))
        order = self.fixed(np.argsort(-x, kind="stable")[..., :k])
        return np.take_along_axis(x, order, -1), order

    def logsumexp(self, x, axis, keepdims=False):
        top = x.max(axis, keepdims=True)
        total = top + np.log(np.exp(x - top).sum(axis, keepdims=True))
        return total if keepdims else total.squeeze(axis)

    def log_softmax(self, x, axis):
        return x - self.logsumexp(x, axis, keepdims=True)

    def softmax(self, x, axis):
        return np.exp(self.log_softmax(x, axis))

    def reshape(self, x, shape):
        return x.reshape(len(x), *shape[1:])

    def concat(self, xs, axis):
        rows = next((len(x) for x in xs if len(x) != 1), 1)
        return np.concatenate([np.broadcast_to(x, (rows, *x.shape[1:])) for x in xs], axis)

    def split(self, x, sizes, axis):
        return tuple(np.split(x, np.cumsum(sizes)[:-1], axis))

    def embedding(self, ids, table):
        return table[ids[:, 0] if ids.shape[1:] == (1,) else ids]

    def sequence_pool(self, x, kind, pad_value=0.0):
        if not len(x):
            return np.full((1, *x.shape[1:]), pad_value, x.dtype)
        if kind == "max":
            return np.take_along_axis(x, self.argmax(x, 0, keepdims=True), 0)
        rows = {"first": x[:1], "last": x[-1:]}.get(kind, x)
        return rows.sum(0, keepdims=True) / {"average": len(x), "sqrt": len(x) ** 0.5}.get(kind, 1)

    def sequence_softmax(self, x):
        return self.softmax(x, 0) if len(x) else x

    def sequence_expand_as(self, x, like):
        return np.repeat(x, len(like), 0)

    def sequence_reverse(self, x):
        return x[::-1]

    def sequence_conv(self, x, weight, padding_start):
        y = np.zeros((len(x), weight.shape[1]))
        for shift, taps in enumerate(weight.reshape(-1, x.shape[1], weight.shape[1]), padding_start):
            rows = np.arange(max(-shift, 0), min(len(x) - shift, len(x)))
            y[rows] += x[rows + shift] @ taps
        return y

    def assign(self, line, names):
        """Run one line. With `jitter`, each result that is rounded moves by that much, equal ones by the same."""
        code, rounds = _compiled(line.expression)
        result = eval(code, {"ops": self, "custom": self}, names)
        for name, y in zip(line.targets.split(", "), result if type(result) is tuple else [result], strict=True):
            if self.jitter and rounds and y.dtype.kind == "f":
                y = y * (1 + self.jitter * np.sin(1e6 * y + zlib.crc32(name.encode())))
            names[name] = y


def _joined(parts, like):
    return np.concatenate([np.empty((0, *like.shape), {"f": float, "i": int, "b": bool}[like.kind]), *parts])


def _one_sequence(block, outside, ops):
    """For each output a list with its value at each step, and then for each memory a list of its last value."""
    names = outside | {x.name: outside[source] for x, source in block.statics.items()}
    for x, init in block.memories.items():
        rows = len(names[block.carrier(x).name]) if x.run else 1
        first = outside[init.tensor] if isinstance(init, Learnt) else init
        names[x.name] = outside[init] if isinstance(init, str) else np.full((rows, *x.shape), first)
    length = len(outside[next(iter(block.steps.values()))]) if block.steps else block.max_steps
    taken = []
    for step, at in enumerate(range(length)[:: -1 if block.reverse else 1]):
        names[block.name] = SimpleNamespace(step_idx=np.array([[step]]))
        for x, source in block.steps.items():
            names[x.name] = outside[source][at] if x.run else outside[source][at : at + 1]
        for each in block.body:
            if isinstance(each, Block):
                results = map(_joined, _one_sequence(each, names, ops), [*each.outputs, *each.memories])
                names.update(zip(each.results, results, strict=True))
            else:
                ops.assign(each, names)
        taken.insert(0 if block.reverse else step, [names[y.name] for y in block.outputs])
        stops = block.stop and names[block.stop].item()
        names.update({x.name: names[new] for x, new in zip(block.memories, block.updates, strict=True)})
        if stops:
            break
    return [[ys[i] for ys in taken] for i in range(len(block.outputs))] + [[names[x.name]] for x in block.memories]


def evaluate(program, arrays, ops):
    """Each result's `(rows, lengths)`, by name."""
    block, parts, results = program.block, {}, {}
    for x in program.tensors:
        part = arrays[x.name]
        for lengths in reversed(x.lengths or [[1] * program.sequences] * (not x.shared)):
            part = [part[start:stop] for start, stop in pairwise(np.cumsum([0, *lengths]))]
        parts[x.name] = [part] * program.sequences if x.shared else part
    with np.errstate(all="ignore"):
        batch = [_one_sequence(block, {n: p[i] for n, p in parts.items()}, ops) for i in range(program.sequences)]
    for i, (name, like) in enumerate(zip(block.results, [*block.outputs, *block.memories], strict=True)):
        items = [item for sequence in batch for item in sequence[i]]
        levels = [[len(sequence[i]) for sequence in batch]] + [list(map(len, items))] * bool(like.run)
        results[name] = _joined(items, like), levels if i < len(block.outputs) else levels[1:]
    return results
