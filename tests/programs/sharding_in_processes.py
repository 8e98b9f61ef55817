"""Optimizer sharding and the wrappers in real processes: on gloo, then on the GPU transport."""

import mstorch as ms
from engine import test_optimizer_sharding as cases
from mstorch._runtime.comm import NcclTransport
from mstorch._runtime.state import current
from mstorch.communication import init
from rules import test_flash_attention as flash
from support import close, on_ranks, refuse_what_nccl_refuses
from surface import test_wrappers

FORMS = [{"strategy": ((2, 1), (2, 1))}, {"micro": 3, "recompute": True}]
CONFIGS = [cases.sharded("level1", optimizer_weight_shard_size=2), cases.sharded("level3")]


def alone(fn):
    return on_ranks(fn, 1, "stand_alone")[0]


def check():
    for form in FORMS:
        want = alone(lambda form=form: cases.train(**form)[1])
        for config in CONFIGS:
            ms.set_auto_parallel_context(
                parallel_mode="semi_auto_parallel", full_batch=True, **config
            )
            close(cases.train(**form)[1], want)
            ms.reset_auto_parallel_context()
    want = alone(lambda: cases.train_wide("Adam")[0])
    ms.set_auto_parallel_context(
        parallel_mode="data_parallel", gradients_mean=True, enable_parallel_optimizer=True
    )
    close(cases.train_wide("Adam")[0], want, atol=1e-4)
    ms.reset_auto_parallel_context()
    close(test_wrappers.fit("step"), alone(lambda: test_wrappers.fit("step")))
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    attend = ms.ops.FlashAttentionScore(flash.N, scale_value=0.5, input_layout="BNSD")
    attend.shard(((1, 2, 2, 1), (1, 2, 1, 1), (1, 2, 1, 1), (1, 1, 2, 1)))
    whole = ms.shard(lambda *x: attend(*x[:3], attn_mask=x[3])[3].square().sum(), (None,) * 4)
    given = map(ms.Tensor, (flash.Q, flash.K, flash.V, flash.HIDDEN))
    close(ms.grad(whole, (0, 1, 2))(*given), flash.formula(flash.HIDDEN)[1:4])
    ms.reset_auto_parallel_context()


init()
check()
called = refuse_what_nccl_refuses(setattr)
current().connect(NcclTransport(current().transport, "cpu"))
check()
assert any("reduce_scatter" in name for name in called)
print("passed")
