"""Train a word-level language model with its tables and matrices sharded over all ranks.

    mstorch run -n 2 examples/language_model.py [--text FILE] [--checkpoint DIR]

It predicts each word from the three before it. By default the text is the Python documentation
that comes with the standard library. With --checkpoint it goes on from its last save, so under
`mstorch run --max-restarts 3` it outlives a failed rank.
"""

from __future__ import annotations

import argparse
import codecs
import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import mstorch as ms
from mstorch import Parameter, Tensor, checkpoint, nn, ops
from mstorch.common.initializer import Normal, initializer
from mstorch.communication import get_group_size, get_rank, init

CONTEXT, WIDTH, HIDDEN, BATCH = 3, 64, 256, 256
MOST_WORDS, LEAST_TOKENS, CHECKED_STEPS = 5000, 1000, 5


class LanguageModel(nn.Cell):
    """Written as for one device. Only the `shard` calls and `slice_mode` know of `ranks`."""

    def __init__(self, log_frequencies: np.ndarray, ranks: int) -> None:
        super().__init__()
        words = len(log_frequencies)
        self.embed = nn.EmbeddingLookup(words, WIDTH, Normal(0.3), slice_mode="table_row_slice")
        self.up = Parameter(initializer(Normal(0.07), (CONTEXT * WIDTH, HIDDEN)))
        self.slopes = Parameter(initializer(0.25, HIDDEN))
        self.down = Parameter(initializer(Normal(0.06), (HIDDEN, WIDTH)))
        self.out = Parameter(initializer(Normal(0.02), (WIDTH, words)))
        self.bias = Parameter(Tensor(log_frequencies, ms.float32))
        self.by_columns = ops.MatMul().shard(((1, 1), (1, ranks)))
        self.prelu = ops.PReLU().shard(((1, ranks), (ranks,)))
        self.by_rows = ops.MatMul().shard(((1, ranks), (ranks, 1)))
        self.dropout = nn.Dropout(p=0.3)

    def construct(self, context: Tensor, word: Tensor) -> Tensor:
        x = self.embed(context).reshape(-1, CONTEXT * WIDTH)
        x = self.dropout(self.prelu(self.by_columns(x, self.up), self.slopes))
        logits = self.by_columns(self.by_rows(x, self.down), self.out) + self.bias
        return ops.cross_entropy(logits, word)


@dataclass
class Corpus:
    """Rows of CONTEXT word ids and the id that follows them. Id 0 stands for all rare words."""

    train: np.ndarray
    held_out: np.ndarray
    log_frequencies: np.ndarray


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics.values())
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data:
        raise ValueError(f"{path} is not text. Save it as UTF-8.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def make_corpus(text: str) -> Corpus:
    # A paragraph that occurs twice could be both trained on and held out.
    paragraphs = re.split(r"\n\s*\n", "\n".join(text.lower().splitlines()))
    distinct = dict.fromkeys(tuple(re.findall(r"\w+|[.,;:!?]", p)) for p in paragraphs)
    tokens = [token for paragraph in distinct for token in paragraph]
    if len(tokens) < LEAST_TOKENS:
        raise ValueError(f"The text has {len(tokens)} words; at least {LEAST_TOKENS} are needed.")
    held = np.arange(len(tokens)) // 100 % 10 == 9
    counts = Counter(token for token, out in zip(tokens, held) if not out)
    known = [word for word, count in counts.most_common(MOST_WORDS) if count > 1]
    ids = {word: i for i, word in enumerate(known, 1)}
    rows = np.lib.stride_tricks.sliding_window_view([ids.get(t, 0) for t in tokens], CONTEXT + 1)
    train, held_out = rows[~held[CONTEXT:]], rows[held[CONTEXT:]]
    frequencies = np.bincount(train[:, -1], minlength=len(ids) + 1) + 1
    return Corpus(train, held_out[:20_000], np.log(frequencies / frequencies.sum()))


def batches(rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
    """Shuffled batches without end. Every rank draws the same ones."""
    rng = np.random.default_rng(0)
    while True:
        for batch in rng.permutation(rows)[: len(rows) // BATCH * BATCH].reshape(
            -1, BATCH, CONTEXT + 1
        ):
            yield Tensor(batch[:, :-1]), Tensor(batch[:, -1])


def training_step(corpus: Corpus) -> nn.TrainOneStepCell:
    ms.set_seed(0)
    net = LanguageModel(corpus.log_frequencies, get_group_size())
    return nn.TrainOneStepCell(net, nn.LazyAdam(net.trainable_params(), 2e-3)).set_train()


def first_losses(corpus: Corpus) -> list[float]:
    step = training_step(corpus)
    return [float(step(*batch)) for batch in islice(batches(corpus.train), CHECKED_STEPS)]


def perplexity(net: nn.Cell, rows: np.ndarray) -> float:
    net.set_train(False)
    with torch.no_grad():
        parts = np.array_split(rows, math.ceil(len(rows) / 2048))
        total = sum(len(p) * float(net(Tensor(p[:, :-1]), Tensor(p[:, -1]))) for p in parts)
    return math.exp(total / len(rows))


def say(text: object) -> None:
    if get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--steps", type=int, help="default: four passes, or 1,000 steps if fewer")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save in and resume from")
    parser.add_argument("--save-every", type=int, default=100, help="steps between saves")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every takes a positive number of steps")
    try:
        corpus = make_corpus(read_text(args.text))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    steps = max(args.steps or min(4 * len(corpus.train) // BATCH, 1000), CHECKED_STEPS)
    (alone,) = ms.simulate(lambda: first_losses(corpus), 1)

    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        ms.set_context(device_target="CPU")
    init()
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    step = training_step(corpus)
    say(
        f"{len(corpus.train):,} training words, {len(corpus.log_frequencies):,} in the vocabulary, "
        f"{get_group_size()} rank(s) on {ms.get_context('device_target')}\n"
    )
    say(f"{ms.explain(step, *next(batches(corpus.train)))}\n")

    done, losses = 0, []
    if args.checkpoint and checkpoint.exists(args.checkpoint):
        done, losses = checkpoint.load(args.checkpoint, step.network, step.optimizer)
        say(f"Resuming after step {done}, from {args.checkpoint}.\n")

    start = time.perf_counter()
    for number, batch in enumerate(islice(batches(corpus.train), done, steps), done + 1):
        losses.append(float(step(*batch)))
        if number == CHECKED_STEPS:
            for name, values in (("these ranks", losses), ("one device", alone)):
                say(f"first losses, {name:<12}" + " ".join(f"{value:.5f}" for value in values))
            if not np.allclose(losses, alone, rtol=1e-4):
                sys.exit("The first steps differ from those of one device.")
            say("The first steps equal those of one device.\n")
        if number % 100 == 0 or number == steps:
            elapsed = time.perf_counter() - start
            say(f"step {number:>4}/{steps}  loss {np.mean(losses[-100:]):.3f}  {elapsed:.0f} s")
        if args.checkpoint and (number % args.save_every == 0 or number == steps):
            checkpoint.save(args.checkpoint, step.network, step.optimizer, extra=losses[-100:])

    unigram = math.exp(-corpus.log_frequencies[corpus.held_out[:, -1]].mean())
    model = perplexity(step.network, corpus.held_out)
    say(f"\nheld-out perplexity {model:.1f}, unigram baseline {unigram:.1f}")


if __name__ == "__main__":
    main()
