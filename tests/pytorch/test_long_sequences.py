"""`cp_size`, against the same model on one device."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mstorch._rules.linalg import sequence_attention
from mstorch._runtime.state import current
from mstorch.parallel import data_shard
from pytorch.small_net import WORDS, batch, loss_of, on_ranks, trained
from pytorch.tiny_models import gpt2, llama
from support import close, whole

pytestmark = pytest.mark.filterwarnings("error:.*sharded nothing by cp_size")

PLAN = {"*.[qkv]": "colwise", "*.out": "rowwise"}
MASKS = ["none", "causal", "sliding", "padded", "packed", "learned"]


class Attention(nn.Module):
    def __init__(self, heads, key_heads, dropout, width):
        super().__init__()
        self.dropout, self.norm = dropout, nn.LayerNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, 4 * n) for n in (heads, key_heads, key_heads))
        self.out = nn.Linear(4 * heads, width)

    def forward(self, x, mask, causal):
        h = self.norm(x)
        q, k, v = (f(h).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(q, k, v, mask, self.dropout, causal, enable_gqa=True)
        return x + F.dropout(self.out(h.transpose(1, 2).flatten(2)), self.dropout)


class Decoder(nn.Module):
    """Plain torch. The word 0 is padding, and the word 1 starts a document."""

    def __init__(self, heads=2, key_heads=1, mask="causal", dropout=0.0, reentrant=None, width=8):
        super().__init__()
        self.mask, self.reentrant = mask, reentrant
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(256, width)
        self.layers = nn.ModuleList(Attention(heads, key_heads, dropout, width) for _ in range(2))
        self.head = nn.Linear(width, WORDS)
        self.slopes = nn.Parameter(torch.rand(heads, 1, 1)) if mask == "learned" else None

    def seen(self, ids, places):
        ago = places[:, None] - places
        if self.mask == "sliding":
            return (ago >= 0) & (ago < 3)
        if self.mask == "padded":
            return (ids != 0)[:, None, None]
        if self.mask == "packed":
            document = (ids == 1).cumsum(1)[:, None]
            return (ago >= 0) & (document[..., None] == document[..., None, :])
        return -self.slopes * ago.abs() if self.mask == "learned" else None

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        x, how = (
            self.words(ids) + self.places(places),
            (self.seen(ids, places), self.mask == "causal"),
        )
        for layer in self.layers:
            if self.reentrant is None:
                x = layer(x, *how)
            else:
                x = checkpoint(layer, x, *how, use_reentrant=self.reentrant)
        return self.head(x)


def steps(model, rows=2, length=11, count=1):
    torch.manual_seed(1)
    index, parts = data_shard(model) if hasattr(model, "no_sync") else (0, 1)

    def backward(step):
        ids = batch(rows * 4, length + 1, step)[:rows]
        ids = torch.where(ids % 5 < 2, ids % 5, ids).chunk(parts)[index]
        loss_of(model, ids).backward()

    return trained(model, backward, count)


def agrees(program, model, world, plan=None, draws=False, atol=1e-4, **sizes):
    """Dropout by position has other masks than torch's own, also on one device."""
    want = on_ranks(program, model, 1)[0] if draws else whole(program(copy.deepcopy(model)))
    for got in on_ranks(program, model, world, plan, strict=True, **sizes):
        close(got, want, atol=atol)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 24))]
)
def test_any_sizes_masks_and_lengths(seed, monkeypatch):
    rng, mask = random.Random(seed), MASKS[seed % len(MASKS)]
    if rng.random() < 0.5:  # Masks are then made for a few queries at a time, as at great lengths.
        monkeypatch.setattr(sequence_attention, "_MASK_ELEMENTS", {"cpu": 1, "cuda": 1})
        monkeypatch.setattr(sequence_attention, "_LEAST_ROWS", 2)
    cp, tp, dp = rng.choice(
        [(2, 1, 1), (3, 1, 1), (4, 1, 1), (6, 1, 1), (2, 2, 1), (3, 2, 1), (2, 1, 2), (2, 2, 2)]
    )
    key_heads, dropout = rng.randint(1, 3), rng.choice([0, 0, 0.3])
    reentrant = rng.choice([None, None, False, True])
    model = Decoder(key_heads * rng.randint(1, 3), key_heads, mask, dropout, reentrant)
    is_local = not dropout and rng.random() < 0.3
    rows, length = rng.choice([2, 4] if is_local else [1, 2, 3]), rng.randint(cp, 14)
    sizes = {
        "cp_size": cp,
        "tp_size": tp,
        "fsdp_size": rng.choice([1, 1, cp, -1]),
        "local_batches": is_local,
    }
    agrees(
        lambda net: steps(net, rows, length),
        model,
        cp * tp * dp,
        PLAN if tp > 1 else {},
        bool(dropout),
        **sizes,
    )


def test_the_label_at_the_cut_counts():
    model, ids = llama(layers=1), torch.arange(1, 9)[None]
    logits = model(ids).logits[0].detach()

    def losses(net):
        only_five = torch.where(ids == 5, ids, -100)
        return [net(ids, labels=labels).loss for labels in (ids, only_five)]

    want = F.cross_entropy(logits[:7], ids[0, 1:], reduction="none")
    for got in on_ranks(losses, model, 2, cp_size=2):
        close(got, [want.sum() / 7, want[3]])


class Window(nn.Module):
    def forward(self, values):
        places = torch.arange(values.shape[-2], device=values.device)
        ago = places[:, None] - places
        return F.scaled_dot_product_attention(
            values * 0, values * 0, values, (ago >= 0) & (ago < 2)
        )


@pytest.mark.parametrize("shape", [(1, 8, 1), (1, 1, 8, 1)])
def test_a_sliding_window_reaches_across_the_cut(shape):
    def run(net):
        out = net(torch.arange(1.0, 9).view(shape))
        assert out.sharding.counts[-2] == 2
        return out.flatten()

    for got in on_ranks(run, Window(), 2, cp_size=2):
        close(got, torch.tensor([1, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5]))


@pytest.mark.parametrize("heads, key_heads, ranks", [(4, 4, 4), (1, 1, 4), (6, 2, 4), (2, 1, 3)])
def test_causal_work_is_balanced(heads, key_heads, ranks, monkeypatch):
    """The scores that each rank asks its kernel for. A causal kernel computes a triangle."""
    length, scores, kernel = 48, [0] * ranks, sequence_attention.attention

    def counted(q, k, v, mask, causal, *others):
        rows, keys = q.shape[-2], k.shape[-2]
        pairs = rows * (rows + 1) // 2 if causal else rows * keys
        scores[current().index] += q.shape[-3] * pairs
        return kernel(q, k, v, mask, causal, *others)

    monkeypatch.setattr(sequence_attention, "attention", counted)
    model = Decoder(heads, key_heads)
    on_ranks(lambda net: net(batch(1, length)), model, ranks, cp_size=ranks)
    triangles = len(model.layers) * heads * length * (length + 1) // 2
    assert max(scores) <= 1.11 * min(scores) and triangles <= sum(scores) <= 1.2 * triangles


def saved_bytes(model, ids, **inputs):
    """Of the storages that autograd keeps, other than the weights'."""
    sizes = {}

    def pack(tensor):
        storage = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).untyped_storage()
        sizes[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(ids, labels=ids, **inputs).loss.backward()
    for weight in model.parameters():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in sizes.values())


@pytest.mark.parametrize(
    "make, rows, padded",
    [
        (lambda: llama(8, 4), 1, False),
        (lambda: llama(2, 1), 2, False),
        (lambda: llama(4, 2), 2, True),
        (lambda: llama(4, 2, attn_implementation="eager"), 1, False),
        (lambda: llama(3, 1), 1, True),
        (lambda: gpt2(), 2, False),
    ],
)
def test_a_rank_of_four_saves_at_most_a_third_of_the_activations(make, rows, padded):
    model = make()
    length = min(128, model.config.max_position_embeddings)
    ids = batch(rows, length) + 3
    inputs = {"attention_mask": (torch.arange(length) > 4).expand_as(ids)} if padded else {}
    alone = saved_bytes(copy.deepcopy(model), ids, **inputs)
    got = on_ranks(lambda net: saved_bytes(net, ids, **inputs), model, 4, cp_size=4)
    assert 0.1 * alone < max(got) <= 0.33 * alone
