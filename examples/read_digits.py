"""Read numbers from images of any width, with convolutions, a BiLSTM and CTC. The images are drawn here, with noise.

An image becomes a sequence of narrow, overlapping frames, so no image is padded to another's width.
"""

import argparse

import numpy as np
from tqdm import trange

import seqkit as sk
from seqkit import nn, ops, optim

HEIGHT, FRAME_WIDTH, HOP, BLANK = 16, 8, 3, 10
SEGMENTS = {  # of a seven-segment display: (left, top, right, bottom), and the digits that light each
    (0, 0, 1, 0): "02356789",
    (0, 0.5, 1, 0.5): "2345689",
    (0, 1, 1, 1): "0235689",
    (0, 0, 0, 0.5): "045689",
    (1, 0, 1, 0.5): "01234789",
    (0, 0.5, 0, 1): "0268",
    (1, 0.5, 1, 1): "013456789",
}


def draw(digits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`[HEIGHT, width]`, with each digit at a size and place of its own."""
    glyphs = []
    for digit in digits:
        width, height, top, gap = rng.integers([4, 8, 0, 2], [9, 13, 4, 6])
        glyphs.append(glyph := np.zeros((HEIGHT, width + 1 + gap)))
        for box, lit in SEGMENTS.items():
            left, upper, right, lower = (np.array(box) * [width, height, width, height]).astype(int)
            if str(digit) in lit:
                glyph[top + upper : top + lower + 1, left : right + 1] = 1
    image = np.pad(np.hstack(glyphs), [(0, 0), (3, 3)])
    return image + rng.normal(0, 0.25, image.shape)


def batch(count: int, rng: np.random.Generator, device: str) -> tuple[sk.LoDTensor, sk.LoDTensor]:
    """Frames `[T, 1, HEIGHT, FRAME_WIDTH]`, a sequence for each image, and the digits in each."""
    numbers = [rng.integers(0, 10, rng.integers(1, 9)) for _ in range(count)]
    windows = [np.lib.stride_tricks.sliding_window_view(draw(digits, rng), FRAME_WIDTH, axis=1) for digits in numbers]
    frames = [each[:, ::HOP].transpose(1, 0, 2)[:, None].astype("float32") for each in windows]
    return sk.LoDTensor.from_sequences(frames, device=device), sk.LoDTensor.from_sequences(numbers, device=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--test-images", type=int, default=500)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "cuda-emulator"])
    args = parser.parse_args()
    if args.steps < 0 or args.batch_size < 1 or args.test_images < 1:
        parser.error("--steps cannot be negative, and --batch-size and --test-images must be positive")
    sk.seed(0)
    rng = np.random.default_rng(0)

    model = nn.Sequential(
        nn.Conv2D(12, 3, padding=1, bias=False),
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.Pool2D("max", 2),
        nn.Conv2D(24, 3, padding=1, activation="relu"),
        nn.Flatten(),
        nn.LSTM(48, bidirectional=True),
        nn.Dense(BLANK + 1),
    )
    model.to(args.device).setup([1, HEIGHT, FRAME_WIDTH]).summary()
    optimizer = optim.Adam(model, optim.one_cycle(5e-3, args.steps))
    for step in (bar := trange(args.steps, unit="batch", mininterval=0.5)):
        frames, digits = batch(args.batch_size, rng, args.device)
        loss = ops.mean(ops.ctc_loss(model(frames), digits, blank=BLANK))
        optimizer.zero_grad()
        loss.backward()
        optim.clip_grad_norm(model, 5.0)
        optimizer.step()
        if step % 20 == 0:  # reading a value makes the host wait for a GPU
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    frames, digits = batch(args.test_images, rng, args.device)
    with sk.no_grad():
        guesses = ops.ctc_greedy_decoder(model.eval()(frames), blank=BLANK)
    for drawn, guess in zip(digits[:5].to_sequences(), guesses[:5].to_sequences(), strict=True):
        print(f"{''.join(map(str, drawn)):10}read as {''.join(map(str, guess[:, 0]))}")
    errors = ops.sum(ops.edit_distance(guesses, digits, normalized=False)).item()
    print(f"digit error rate: {100 * errors / digits.shape[0]:.2f}%")


if __name__ == "__main__":
    main()
