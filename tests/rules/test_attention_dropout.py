"""Attention with dropout, in blocks that backward computes again."""

import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch._rules.linalg import blocked_attention
from support import close, cut, normal, on_ranks

SEEN = torch.tensor(normal(2, 1, 7, 9) > -0.5)
SEEN[0, 0, 2] = False
CASES = {
    "plain": ((2, 4, 9, 3), None, {}),
    "causal": ((2, 4, 9, 3), None, {"is_causal": True, "scale": 0.4}),
    "more queries than keys": ((2, 4, 5, 3), None, {"is_causal": True}),
    "a query that sees nothing": ((2, 4, 9, 3), SEEN, {}),
    "a bias for each key": ((2, 4, 9, 3), torch.tensor(normal(2, 1, 1, 9)).double(), {}),
    "a bias for each pair": ((2, 4, 9, 3), torch.tensor(normal(7, 9)).double(), {}),
    "groups": ((2, 2, 9, 3), None, {"enable_gqa": True}),
    "shared keys": ((1, 1, 9, 3), None, {}),
    "keys without a batch": ((9, 3), None, {}),
}


def step_by_step(q, k, v, mask, dropout_p, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    scores = q @ k.mT * (scale or 3**-0.5)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is None or mask.dtype != torch.bool:
        return F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p) @ v
    return F.dropout(scores.masked_fill(~mask, -1e9).softmax(-1) * mask, dropout_p) @ v


@pytest.mark.parametrize(("keys", "mask", "options"), CASES.values(), ids=CASES)
def test_values_and_two_orders_of_gradients(monkeypatch, keys, mask, options):
    monkeypatch.setattr(blocked_attention, "_LEAST_ROWS", 3)
    monkeypatch.setattr(blocked_attention, "_SCORES", {"cpu": 1})

    def outcome(attend):
        torch.manual_seed(3)
        shapes = (2, 4, 7, 3), keys, keys
        leaves = [ms.Tensor(normal(*s, seed=i), ms.float64) for i, s in enumerate(shapes)]
        bias = [] if mask is None or mask.dtype == torch.bool else [ms.Tensor(mask)]
        leaves = [t.requires_grad_() for t in leaves + bias]
        q = cut(leaves[0], 2, 2, 1, 1) if ms.communication.get_group_size() > 1 else leaves[0]
        out = attend(q, *leaves[1:3], bias[0] if bias else mask, 0.3, **options)
        once = torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True)
        grads = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return out, *once, *torch.autograd.grad(sum(g.square().sum() for g in grads), leaves)

    (want,) = on_ranks(lambda: outcome(step_by_step), 1, "stand_alone")
    for world, mode in ((1, "stand_alone"), (4, "semi_auto_parallel")):
        got = on_ranks(lambda: outcome(F.scaled_dot_product_attention), world, mode)
        close(got, [want] * world, 1e-9, 1e-12)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_backward_keeps_no_scores(dtype):
    x, saved = ms.Tensor(normal(2, 3, 200, 4)).requires_grad_(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, torch.autocast("cpu", dtype, enabled=bool(dtype)):
        out = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)
    assert out.dtype == (dtype or x.dtype) and sum(map(torch.numel, saved)) == 3 * x.numel()
    out.sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()
