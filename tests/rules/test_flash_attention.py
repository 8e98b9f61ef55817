"""FlashAttentionScore against its formula, written out in plain torch."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, ops
from support import Fn, close, kinds, leaf, matches, normal, on_ranks, same_as_one_device

B, N, G, L, S, D = 2, 4, 2, 6, 8, 3
Q, K, V = normal(B, N, L, D), normal(B, G, S, D, seed=1), normal(B, G, S, D, seed=2)
SHIFT, HIDDEN = normal(1, N, L, S), normal(B, 1, L, S) > 0.8
TOKEN = np.triu(np.ones((16, 16), np.uint8), 1)
GAP = np.arange(S) - np.arange(L)[:, None]  # how far a key is after its query
ORDERS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (2, 0, 1, 3)}


def in_order(x, order):
    x = x.transpose(ORDERS[order])
    return x.reshape(*x.shape[:2], -1) if "H" in order else x


def formula(hidden, shift=0.0, factors=1.0, arrays=(Q, K, V)):
    """The result, its gradients, and each query's largest score and sum."""
    q, k, v = leaves = list(map(leaf, arrays))
    k, v = (t.repeat_interleave(N // G, 1) for t in (k, v))
    scores = ((q @ k.mT + torch.tensor(shift)) * 0.5).masked_fill(torch.tensor(hidden), -torch.inf)
    out = (scores.softmax(-1) * torch.tensor(factors)).float() @ v
    top = scores.amax(-1, True).expand(-1, -1, -1, 8)
    total = (scores - top[..., :1]).exp().sum(-1, True).expand_as(top)
    grads = torch.autograd.grad(out.square().sum(), leaves)
    return [t.detach().numpy() for t in (out, *grads, top, total)]


def attended(attend, arrays, **inputs):
    def construct(self, *tensors):
        top, total, _, out = self.attend(*tensors, **given)
        return out.square().sum(), out, top, total

    given = {name: Tensor(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    both = ms.value_and_grad(Fn(construct, attend=attend), (0, 1, 2), has_aux=True)
    (_, out, top, total), grads = both(*map(Tensor, arrays))
    return [out, *grads, top, total]


@pytest.mark.parametrize("order", ORDERS)
def test_layouts_with_sharded_rows_heads_and_queries(order):
    def entry(*counts):
        return tuple(counts[i] for i in ORDERS[order])[: len(order)]

    def run():
        attend = ops.FlashAttentionScore(N, scale_value=0.5, input_layout=order)
        attend.shard((entry(2, 2, 2, 1), *[entry(2, 2, 1, 1)] * 2, (1, 2, 2, 1), (2, 1, 2, 1)))
        arrays = [in_order(x, order) for x in (Q, K, V)]
        return attended(attend, arrays, real_shift=SHIFT, attn_mask=HIDDEN.astype(np.uint8))

    want = formula(HIDDEN, SHIFT)
    matches(run, [in_order(x, order) for x in want[:4]] + want[4:], 8)


PREFIXED = (GAP > 2) & (np.arange(S) >= np.array([3, 6])[:, None, None, None])
MODES = [
    ({"next_tokens": 0}, {}, GAP > 99),
    (
        {"pre_tokens": 2, "next_tokens": 1},
        {"attn_mask": GAP == 0},
        (abs(GAP + 0.5) > 2) | (GAP == 0),
    ),
    ({"sparse_mode": 1, "next_tokens": 0}, {"attn_mask": HIDDEN}, HIDDEN),
    ({"sparse_mode": 2}, {"attn_mask": TOKEN}, GAP > 0),
    ({"sparse_mode": 3}, {"attn_mask": TOKEN}, GAP > 2),
    ({"sparse_mode": 4, "pre_tokens": 1, "next_tokens": 1}, {"attn_mask": TOKEN}, abs(GAP - 2) > 1),
    ({"sparse_mode": 5}, {"attn_mask": PREFIXED, "prefix": (3, 6)}, PREFIXED),
]


@pytest.mark.parametrize("options, inputs, hidden", MODES)
def test_sparse_modes(options, inputs, hidden):
    def run():
        attend = ops.FlashAttentionScore(N, 1.0, 0.5, input_layout="BNSD", **options)
        layout = ms.Layout((2, 2), ("sp", "mp"))
        keys = layout("None", "mp", "None", "None")
        masks = [(1,) * x.ndim for x in inputs.values() if isinstance(x, np.ndarray)]
        attend.shard((layout("None", "mp", "sp", "None"), keys, keys, *masks))
        return attended(attend, (Q, K, V), **inputs)

    matches(run, formula(hidden), 1, mode="stand_alone")
    matches(run, formula(hidden), 4)


@pytest.mark.parametrize("mode", [2, 3])
def test_sequences_laid_end_to_end(mode):
    def packed(x):
        return x[0].transpose(1, 0, 2)

    def run():
        attend = ops.FlashAttentionScore(N, 1.0, 0.5, input_layout="TND", sparse_mode=mode)
        attend.shard(((2, 2, 1), (2, 2, 1), (2, 2, 1), (1, 1), (2,), (2,)))
        ends = {"actual_seq_qlen": (2, 6), "actual_seq_kvlen": np.array([3, 8])}
        return attended(attend, map(packed, (Q, K, V)), attn_mask=TOKEN, **ends)

    second = np.arange(L)[:, None] >= 2
    hidden = (second != (np.arange(S) >= 3)) | (second + (mode == 3) * 1 < GAP)
    matches(run, list(map(packed, formula(hidden, arrays=(Q[:1], K[:1], V[:1])))), 4)


def test_dropout_by_given_bits_or_by_position():
    kept = normal(B, N, L, S) > -0.5
    bits = np.packbits(kept, -1, bitorder="little")

    def run(**inputs):
        ms.set_seed(0)
        attend = ops.FlashAttentionScore(N, 0.7, 0.5, input_layout="BNSD")
        attend.shard(((1, 4, 1, 1), (1, 2, 1, 1), (1, 2, 1, 1), *[(1, 4, 1, 1)] * len(inputs)))
        return attended(attend, (Q, K, V), **inputs)

    matches(lambda: run(drop_mask=bits), formula(GAP > 99, factors=kept / 0.7), 4)
    same_as_one_device(run, 4)


def test_sharded_heads_send_nothing_and_unused_statistics_cost_nothing():
    attend = ops.FlashAttentionScore(N, input_layout="BNSD").shard(((2, 2, 1, 1),) * 3)
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    plan = ms.explain(Fn(lambda self, *x: self.f(*x)[3], f=attend), *map(Tensor, (Q, K, V)))
    assert not kinds(plan)
    assert "statistics" not in str(plan)


def test_function_and_other_paths():
    from mstorch.ops.auto_generate.gen_ops_prim import FlashAttentionScore

    assert FlashAttentionScore is ops.operations.nn_ops.FlashAttentionScore
    out = ops.flash_attention_score(
        *map(Tensor, (Q, K, V)), N, scalar_value=0.5, input_layout="BNSD"
    )
    close(out, formula(GAP > 99)[0])


def test_what_is_not_honoured_raises():
    def call(attend, **inputs):
        return attend(*map(Tensor, (Q, K, V)), **inputs)

    def made(heads=N, **options):
        return ops.FlashAttentionScore(heads, input_layout="BNSD", **options)

    for attempt, message in [
        (lambda: made(sparse_mode=7), "sparse_mode 7"),
        (lambda: call(made(sparse_mode=2)), "needs attn_mask"),
        (lambda: call(made(), padding_mask=Tensor(HIDDEN)), "padding_mask"),
        (lambda: call(made(), actual_seq_qlen=(6, 12)), "actual_seq_qlen"),
        (lambda: call(made().add_prim_attr("enable_ring_attention", True)), "ring attention"),
        (lambda: call(made(3)), "head_num is 3"),
        (lambda: call(made(), real_shift=Tensor(SHIFT[:, :, :4])), "real_shift must broadcast"),
        (lambda: on_ranks(lambda: call(made().shard(((2, 1, 1, 1),))), 2), "needs 3 tuples"),
        (lambda: on_ranks(lambda: call(made().shard(((1, 1, 1, 2),) * 3)), 2), "Dimension 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
