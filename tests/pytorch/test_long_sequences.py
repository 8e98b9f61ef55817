"""`cp_size`, against the same model on one device."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch._rules.linalg import sequence_attention
from mstorch._runtime.state import current
from mstorch.parallel import data_shard
from pytorch.small_net import WORDS, batch, loss_of, on_ranks, trained
from pytorch.test_parallelize import gradients
from pytorch.tiny_models import gpt2, llama, mixtral
from support import close, normal, whole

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
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 14))]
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
    # A reentrant checkpoint opens its gradients' groups in backward, which tests/gpu refuses.
    reentrant = rng.choice([None, None, False, not torch.cuda.is_available()])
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


IDS = batch(2, 11) + 3
PADDED = {"attention_mask": (torch.arange(11) >= torch.tensor([[4], [0]])).long()}
PACKED = {"position_ids": torch.arange(11) % torch.tensor([[4], [7]]), "use_cache": False}


def step_with(inputs):
    def program(model):
        out = model(IDS, labels=IDS, **inputs)
        out.loss.backward()
        return [out.loss, out.logits, *(weight.grad for weight in model.parameters())]

    return program


def test_a_padded_llama_trains_and_generates_with_tensor_parallelism():
    def program(net):
        results = step_with(PADDED)(net)
        return [*results, net.eval().generate(IDS, **PADDED, max_new_tokens=3, do_sample=False)]

    model = llama(layers=1)
    agrees(program, model, 6, model.tp_plan, cp_size=3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_packed_llama_with_recomputation_and_sharded_weights():
    model = llama(2, 1, layers=1)
    model.gradient_checkpointing_enable()
    agrees(step_with(PACKED), model, 4, cp_size=4, fsdp_size=4)


def test_experts_share_the_ranks_of_a_sequence():
    agrees(step_with(PADDED), mixtral(), 2, cp_size=2, ep_size=2)


def test_the_sequence_lies_between_the_batch_and_the_weights():
    def own_part(net):
        logits = net(batch(2, 8))
        return [logits, logits.to_local()]

    for rank, (logits, part) in enumerate(on_ranks(own_part, Decoder(), 8, tp_size=2, cp_size=2)):
        row, half = divmod(rank // 2, 2)
        close(part, logits[row : row + 1, 4 * half : 4 * half + 4])


def test_decoding_leaves_the_cache_where_it_is():
    def traffic(net):
        def sent(length, count):
            with ms.record() as plan:
                net.eval().generate(
                    batch(1, length) + 3, max_new_tokens=count, min_new_tokens=count
                )
            return plan.bytes_per_rank

        return [sent(length, 3) - sent(length, 1) for length in (8, 64)]

    for short, long in on_ranks(traffic, llama(layers=1), 2, cp_size=2):
        assert 0 < short == long


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torch_s_encoder_and_decoder(batch_first):
    model = nn.Transformer(8, 2, 1, 1, 8, 0.0, norm_first=True, batch_first=batch_first)
    source, target = (torch.tensor(normal(n, 2, 8)).movedim(0, batch_first * 1) for n in (9, 5))
    mask = nn.Transformer.generate_square_subsequent_mask(5)

    def program(net):
        out = net(source, target, tgt_mask=mask)
        assert not hasattr(out, "sharding") or out.sharding.counts[batch_first] == 4
        out.sin().sum().backward()
        return [out, *(weight.grad for weight in net.parameters())]

    agrees(program, model, 4, cp_size=4)


class Rows(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(6, 6), use

    def forward(self, x):
        sequences = self.layer(x)
        return self.use(sequences.view(-1, 6), sequences)


USES_OF_ROWS = {
    "returned": lambda rows, _: rows,
    "pointwise": lambda rows, _: rows.tanh() * 2,
    "indexed": lambda rows, _: rows[1:7:2],
    "written": lambda rows, sequences: rows.mul_(2).sum(0) + sequences,
    "written and kept": lambda rows, _: (rows.mul_(2) is rows) * rows,
    "base written": lambda rows, sequences: rows.sum(0) + sequences.mul_(2).sum() + rows,
    "loss": lambda rows, _: F.cross_entropy(
        rows, torch.arange(10, device=rows.device) % 6, reduction="none", ignore_index=2
    ),
}


@pytest.mark.parametrize("use", USES_OF_ROWS)
def test_sequences_that_are_flattened_into_rows(use):
    agrees(
        lambda net: gradients(net, torch.tensor(normal(2, 5, 6))),
        Rows(USES_OF_ROWS[use]),
        2,
        cp_size=2,
    )


def test_rows_that_are_flattened_after_the_call():
    def program(net):
        rows = net(torch.tensor(normal(2, 5, 6))).view(-1, 6)
        assert not hasattr(rows, "sharding") or rows.sharding.counts == (2, 1)
        return rows

    agrees(program, nn.Linear(6, 6), 2, cp_size=2)


def test_a_late_hook_on_rows_is_refused():
    model = Rows(lambda rows, _: (rows.tanh(), rows.register_hook(torch.neg)))
    with pytest.raises(ms.ParallelError, match=r"sequences\.py:\d+ .* before their first use"):
        on_ranks(lambda net: net(torch.ones(2, 5, 6)), model, 2, cp_size=2)


@pytest.mark.parametrize(
    "model, x",
    [
        (nn.Sequential(nn.Linear(4, 4)), torch.ones(6, 4)),
        (nn.Conv1d(4, 4, 1), torch.ones(1, 4, 6)),
        (Decoder(), batch(1, 2)),
    ],
)
def test_a_size_that_shards_nothing_says_so(model, x):
    with pytest.warns(UserWarning, match=r"sequences\.py:\d+ has sharded nothing by cp_size=3"):
        on_ranks(lambda net: net(x), model, 3, cp_size=3)


def test_a_second_size_is_refused():
    with pytest.raises(ms.ParallelError, match="already shards its sequence"):
        on_ranks(lambda net: ms.parallelize(net, {}, cp_size=4), Decoder(), 4, cp_size=2)


def test_explain_and_verify_need_no_ranks():
    model, ids, plans = Decoder(dropout=0.1), batch(1, 64), []
    for size in (1, 4):
        ms.set_auto_parallel_context(device_num=size)
        net = ms.parallelize(copy.deepcopy(model), {}, cp_size=size)
        plans.append(ms.explain(net, ids, strict=True))
    assert ms.verify(net, ids)
    assert {c.kind for c in plans[1].collectives} == {"all_to_all"}
    assert plans[1].flops_per_rank < 0.28 * plans[0].flops_per_rank
