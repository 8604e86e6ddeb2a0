"""Write a new cell, check its gradients, check that the CPU and CUDA agree, and teach it to add up marked numbers."""

import argparse

import numpy as np
from tqdm import trange

import seqkit as sk
from seqkit import nn, ops, optim, testing


class ForgetOnly(nn.Layer):
    """An LSTM with one gate, whose state is layer-normalised where the gate and the candidate read it."""

    def __init__(self, size: int) -> None:
        self.state_size, self.norm, self.terms = size, nn.LayerNorm(epsilon=0.1), nn.Dense(2 * size)

    def forward(self, x: sk.LoDTensor, h: sk.LoDTensor) -> sk.LoDTensor:
        gate, candidate = ops.split(self.terms(x, self.norm(h)), 2)
        keep = ops.sigmoid(gate + 2)
        return keep * h + (1 - keep) * ops.tanh(candidate)


def marked_sums(rng: np.random.Generator, count: int, device: str) -> tuple[sk.LoDTensor, sk.LoDTensor]:
    """Sequences of (number, mark) rows, and the sum of each one's marked numbers."""
    lengths = rng.integers(1, 12, count)
    rows = np.stack([rng.uniform(-1, 1, lengths.sum()), rng.random(lengths.sum()) < 0.3], 1)
    x = sk.LoDTensor(rows.astype("float32"), lengths, device=device)
    return x, ops.sequence_pool(x[:, :1] * x[:, 1:], "sum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "cuda-emulator"], help="to train on")
    parser.add_argument("--against", choices=["cuda", "cuda-emulator"], help="by default a GPU if --device is one")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    if args.steps < 0:
        parser.error("--steps cannot be negative")
    sk.seed(0)
    rng, layer = np.random.default_rng(0), nn.Recurrent(lambda: ForgetOnly(16))

    x, _ = marked_sums(rng, 3, "cpu")
    print(testing.check_gradients(layer, x))
    print(
        testing.check_parity(
            layer, x, devices=["cpu", args.against or ("cuda" if args.device == "cuda" else "cuda-emulator")]
        )
    )
    print(layer.explain())

    model = nn.Sequential(layer, lambda states: ops.sequence_pool(states, "last"), nn.Dense(1)).to(args.device)
    optimizer = optim.Adam(model, optim.one_cycle(2e-2, args.steps))
    for _ in trange(args.steps, unit="batch"):
        x, sums = marked_sums(rng, 32, args.device)
        optimizer.zero_grad()
        ops.mean(ops.mse(model(x), sums)).backward()
        optimizer.step()
    x, sums = marked_sums(rng, 100, args.device)
    print(f"mean squared error: {ops.mean(ops.mse(model(x), sums)):.4f}")


if __name__ == "__main__":
    main()
