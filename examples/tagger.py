"""Tag parts of speech: a BiLSTM reads each word's characters, another the sentence's words, and a CRF picks the tags.

It takes CoNLL-U files in UTF-8, plain or gzipped, such as the treebanks of Universal Dependencies, and learns UPOS.
"""

import argparse
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

import seqkit as sk
from seqkit import nn, ops, optim

BATCH_SIZE, PEAK_RATE, UNKNOWN = 32, 6e-3, 0
NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the ID of a multiword token (1-2) or an empty node (1.1), which has no tag

Sentence = list[tuple[str, str]]  # each word and its tag


class Tagger(nn.Layer):
    def __init__(self, characters: int, words: int, tags: int) -> None:
        self.characters, self.words = nn.Embedding(characters, 32), nn.Embedding(words, 64)
        self.spelling, self.context = nn.LSTM(64, bidirectional=True), nn.LSTM(128, bidirectional=True)
        self.dropout, self.head, self.crf = nn.Dropout(0.3), nn.Dense(tags), nn.CRF()

    def forward(self, characters: sk.LoDTensor, words: sk.LoDTensor) -> sk.LoDTensor:
        """`characters` has two levels, sentences and words. An LSTM runs over the inner one, and its final state has
        the outer one: a row for each word."""
        _, (spelling, _) = self.spelling.run(self.characters(characters))
        if self.training:  # hides some words, so that the model learns to do without them
            words = words * ops.bernoulli_like(words, 0.8)
        features = ops.concat([spelling, self.words(words) * 0.1])
        return self.head(self.dropout(self.context(self.dropout(features))))


def read(path: Path) -> list[Sentence]:
    """Only tabs divide the columns, since a form may hold spaces, and only a blank line ends a sentence."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = list(file)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as CoNLL-U: {error}") from None
    sentences: list[Sentence] = [[]]
    for number, line in enumerate(lines, 1):
        columns = line.rstrip("\n").split("\t")
        if line.isspace():
            sentences.append([])
        elif line.startswith("#") or NOT_A_WORD.fullmatch(columns[0]):
            continue
        elif len(columns) < 4 or columns[0] != str(len(sentences[-1]) + 1):
            raise SystemExit(
                f"{path} cannot be read as CoNLL-U: line {number} should have word {len(sentences[-1]) + 1} of a "
                f"sentence, as ID, FORM, LEMMA and UPOS with tabs between them, but is {line.rstrip()!r:.80}."
            )
        else:
            sentences[-1].append((columns[1], columns[3].strip()))
    if untagged := [word for sentence in sentences for word, tag in sentence if tag in ("", "_")]:
        raise SystemExit(f"{path} has words with no UPOS tag; the first of {len(untagged)} is {untagged[0]!r}.")
    if not any(sentences):
        raise SystemExit(f"{path} holds no words.")
    return [sentence for sentence in sentences if sentence]


def numbered(items: Iterable[str], least: int) -> dict[str, int]:
    """Those seen at least this often, from 1 on."""
    return {item: i for i, item in enumerate((item for item, n in Counter(items).items() if n >= least), UNKNOWN + 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, metavar="FILE")
    parser.add_argument("--eval", type=Path, required=True, metavar="FILE")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "cuda-emulator"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 0 or args.seed < 0:
        parser.error("--epochs and --seed cannot be negative")
    sk.seed(args.seed)

    training, held_out = read(args.train), read(args.eval)
    seen = [word for sentence in training for word, _ in sentence]
    alphabet, vocabulary = numbered("".join(seen), 2), numbered(map(str.lower, seen), 2)
    tagset = {tag: i for i, tag in enumerate(sorted({tag for sentence in training for _, tag in sentence}))}
    print(f"training on {len(seen)} words in {len(training)} sentences, with {len(tagset)} tags", flush=True)

    def encode(sentences: list[Sentence]) -> list[sk.LoDTensor]:
        words, tags = zip(*(pair for sentence in sentences for pair in sentence), strict=True)
        levels = [list(map(len, sentences)), list(map(len, words))]
        return [
            sk.LoDTensor([alphabet.get(character, UNKNOWN) for character in "".join(words)], levels),
            sk.LoDTensor([vocabulary.get(word.lower(), UNKNOWN) for word in words], levels[0]),
            sk.LoDTensor([tagset.get(tag, -1) for tag in tags], levels[0]),
        ]

    data, model = encode(training), Tagger(len(alphabet) + 1, len(vocabulary) + 1, len(tagset)).to(args.device)
    epochs = [sk.data.batches(data[1], BATCH_SIZE) for _ in range(args.epochs)]
    optimizer = optim.Adam(model, optim.one_cycle(PEAK_RATE, sum(map(len, epochs)), warmup=0.1))
    for epoch, batches in enumerate(epochs, 1):
        for step, batch in enumerate(
            bar := tqdm(batches, f"epoch {epoch}/{args.epochs}", unit="batch", mininterval=0.5)
        ):
            characters, words, tags = (x[batch].to(args.device) for x in data)
            loss = ops.mean(model.crf(model(characters, words), tags))
            optimizer.zero_grad()
            loss.backward()
            optim.clip_grad_norm(model, 5.0)
            optimizer.step()
            if step % 20 == 0:  # reading a value makes the host wait for a GPU
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    model.eval()
    data, right = encode(held_out), 0
    with sk.no_grad():
        for batch in sk.data.batches(data[1], max_rows=8192, shuffle=False):
            characters, words, tags = (x[batch].to(args.device) for x in data)
            right += np.sum(model.crf.decode(model(characters, words)).numpy()[:, 0] == tags.numpy())
    print(f"accuracy: {100 * right / data[1].shape[0]:.2f}%")


if __name__ == "__main__":
    main()
