"""Whose meaning a method has follows a module's imports, never its text or the order of calls."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn
from support import Fn, close, normal

# In MindSpore `y += 1` makes a new tensor, and `std()` divides by n.
CASES = '''
import numpy as np, torch, mstorch
from torch.utils.checkpoint import checkpoint
mstorch.compat.install()
data = np.random.default_rng(0).standard_normal(5).astype("float32")

def module(source):
    names = {"__name__": "script", "checkpoint": checkpoint, "torch": torch}
    exec(source, names)
    return names

def writes(head):
    x = mstorch.Tensor(data)
    module(head + "\\ndef f(x):\\n    y = x\\n    y += 1\\n")["f"](x)
    return not np.array_equal(x.asnumpy(), data)

def text_does_not_count():
    assert writes('"""Ported\\nfrom mindspore by hand.\\nimport mindspore"""')
    assert writes("if False:\\n    import mindspore")

def any_import_counts():
    assert not writes("import os, mindspore")
    assert not writes("try: from mindspore.ops import add\\nexcept ImportError: pass")

MIXIN = """
from mindspore import nn
class Statistics:
    def deviation(this, x):
        return x.std()
class Cell(Statistics, nn.Cell):
    def construct(this, x):
        return this.deviation(x)
class Module(Statistics, torch.nn.Module):
    def forward(this, x):
        return this.deviation(x)
def spread(x):
    return x.std()
class Recomputing(torch.nn.Module):
    def forward(this, x):
        return checkpoint(spread, x, use_reentrant=False)
"""

def order_does_not_count():
    for order in (("Cell", "Module"), ("Module", "Cell")):
        names = module(MIXIN)
        for name in order:
            got = float(names[name]()(mstorch.Tensor(data)))
            assert np.isclose(got, data.std(ddof=name == "Module")), (order, name)

def recomputation_keeps_the_meaning():
    x, want = mstorch.Tensor(data).requires_grad_(), torch.tensor(data, requires_grad=True)
    names = module(MIXIN)
    out = names["Recomputing"]()(x)
    names["spread"](x)
    out.backward(), want.std().backward()
    assert np.allclose(x.grad.asnumpy(), want.grad.numpy())

for case in (text_does_not_count, any_import_counts, order_does_not_count):
    case()
recomputation_keeps_the_meaning()
'''


def test_imports_decide():
    """In a process of its own, since the alias cannot be taken back."""
    done = subprocess.run([sys.executable, "-c", CASES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["shard", "part"])
def test_an_attribute_named_shard_leaves_a_net_data_parallel(name):
    class Scaled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.dense, self.config = nn.Dense(8, 8), SimpleNamespace(shard=2.0, part=2.0)

        def construct(self, x):
            return self.dense(x) * (self.config.shard if name == "shard" else self.config.part)

    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    assert ms.explain(Scaled(), Tensor(normal(8, 8))).ops[-1].outputs == ("f32[8/4, 8]",)


def test_one_class_carries_both_meanings():
    array = normal(6, 8)
    x, plain = Tensor(array), torch.tensor(array)
    assert ms.float32 is torch.float32
    assert (x.size, x.size(), x.size(1)) == (48, (6, 8), 8)
    close(x.max(axis=1), array.max(1))
    close(x.max(dim=1).indices, array.argmax(1))
    close([x.var(axis=0), x.var(dim=0)], [array.var(0), plain.var(0)])
    close([x.gather(Tensor([1]), 0), x.gather(1, Tensor([[2]]))], [array[[1]], array[:1, 2:3]])

    class Module(torch.nn.Module):
        def forward(self, x):
            return x.std(), Fn(lambda _, x: x.std())(x)

    close(
        [x.std(), Fn(lambda self, x: self.inner(x), inner=Module())(x)],
        [array.std(), [plain.std(), array.std()]],
    )
