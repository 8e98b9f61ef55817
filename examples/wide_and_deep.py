"""Train Wide & Deep on a click log, with its embedding tables sharded over all ranks.

    mstorch run -n 2 examples/wide_and_deep.py [--data FILE] [--slice-mode table_row_slice]

FTRL trains the wide part and Adam the deep part. The last tenth of the log is held out.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import numpy as np
import torch

import mstorch as ms
from click_log import Log, LogError, generate_log, read_log
from mstorch import Tensor, nn, ops
from mstorch.communication import get_group_size, get_rank, init

SLICE_MODES = "table_row_slice", "table_column_slice", "field_slice", "batch_slice"
WIDTH = 8


class WideAndDeep(nn.Cell):
    """Each categorical field has `buckets` rows of its own in both tables."""

    def __init__(self, numeric: int, fields: int, buckets: int, slice_mode: str) -> None:
        super().__init__()
        # For field_slice: a rank holds the rows of its share of the fields.
        ranks = get_group_size()
        shares = [len(part) for part in torch.arange(fields).chunk(ranks)] + [0] * ranks
        options = {
            "slice_mode": slice_mode,
            "manual_shapes": [n * buckets or 1 for n in shares[:ranks]],
        }
        self.wide = nn.EmbeddingLookup(fields * buckets, 1, "zeros", **options)
        self.deep = nn.EmbeddingLookup(fields * buckets, WIDTH, "normal", **options)
        self.layers = nn.SequentialCell(
            nn.Dense(numeric + fields * WIDTH, 64, activation="relu"),
            nn.Dense(64, 32, activation="relu"),
            nn.Dense(32, 1),
        )

    def construct(self, numbers: Tensor, ids: Tensor) -> Tensor:
        features = ops.cat([numbers, self.deep(ids).flatten(1)], 1)
        return (self.layers(features) + self.wide(ids).sum(axis=1)).reshape(-1)


class TrainStep(nn.Cell):
    def __init__(self, net: WideAndDeep) -> None:
        super().__init__(auto_prefix=False)
        self.net, self.loss = net, nn.BCEWithLogitsLoss()
        self.ftrl = nn.FTRL(net.wide.trainable_params(), 1e-4, learning_rate=0.1, l1=1e-4)
        # Lazy Adam updates only the rows that a batch reads: a step does not grow with the table.
        deep = net.deep.trainable_params() + net.layers.trainable_params()
        self.adam = nn.Adam(deep, 2e-3, use_lazy=True)

    def forward_loss(self, numbers: Tensor, ids: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.net(numbers, ids), labels)

    def construct(self, *batch: Tensor) -> Tensor:
        weights = self.ftrl.parameters + self.adam.parameters
        loss, grads = ms.value_and_grad(self.forward_loss, None, weights)(*batch)
        self.ftrl(grads[:1])
        self.adam(grads[1:])
        return loss


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click scores above a non-click, with ties counting half."""
    others, clicks = np.sort(scores[labels == 0]), scores[labels == 1]
    below = np.searchsorted(others, clicks, "left") + np.searchsorted(others, clicks, "right")
    return float(below.mean() / (2 * len(others)))


def model_inputs(log: Log, buckets: int) -> tuple[np.ndarray, ...]:
    ids = log.categories % buckets + np.arange(log.categories.shape[1]) * buckets
    return np.sign(log.numbers) * np.log1p(np.abs(log.numbers)) / 2, ids, log.labels


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--data", type=Path, help="a log: label, numeric and categorical fields")
    parser.add_argument("--numeric", type=int, default=13, help="how many numeric fields it has")
    parser.add_argument("--slice-mode", choices=SLICE_MODES, default=SLICE_MODES[0])
    parser.add_argument("--buckets", type=int, default=10_000, help="table rows for each field")
    parser.add_argument("--rows", type=int, default=100_000, help="of the generated log")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()
    if min(args.buckets, args.rows, args.batch, args.epochs, args.numeric + 1) < 1:
        parser.error("the counts must be positive")
    try:
        log = read_log(args.data, args.numeric) if args.data else generate_log(args.rows)
    except (OSError, LogError) as error:
        parser.error(str(error))
    split = len(log.labels) * 9 // 10
    if len(set(log.labels[split:])) < 2:
        parser.error("AUC needs both clicks and non-clicks in the last tenth of the log")
    source = args.data or "No --data given: a generated log with a planted signal"
    say(f"{source}, {len(log.labels):,} rows, {log.labels.mean():.1%} clicks")

    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        ms.set_context(device_target="CPU")
    init()
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    ms.set_seed(0)
    net = WideAndDeep(log.numbers.shape[1], log.categories.shape[1], args.buckets, args.slice_mode)
    step, columns = TrainStep(net).set_train(), model_inputs(log, args.buckets)
    for epoch in range(1, args.epochs + 1):
        order = np.random.default_rng(epoch).permutation(split)
        parts = np.array_split(order, max(1, split // args.batch))
        losses = [float(step(*(Tensor(column[rows]) for column in columns))) for rows in parts]
        say(f"epoch {epoch}: {len(parts)} steps, loss {np.mean(losses):.4f}")

    with torch.no_grad():
        parts = np.array_split(np.arange(split, len(log.labels)), 1 + len(log.labels) // 100_000)
        scores = [
            net(*(Tensor(column[rows]) for column in columns[:2])).asnumpy() for rows in parts
        ]
    result = auc(log.labels[split:], np.concatenate(scores))
    say(f"held-out AUC {result:.4f} ({args.slice_mode}, {get_group_size()} rank(s))")


if __name__ == "__main__":
    main()
