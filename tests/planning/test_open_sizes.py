"""Planning for inputs whose sizes are left open."""

import pytest

import mstorch as ms
from mstorch import Symbol, Tensor, ops
from support import Fn, close, kinds, normal


def described(*shape):
    return Tensor(shape=shape, dtype=ms.float32)


def net_that_prints():
    def construct(self, x, y):
        print(x.shape, y.shape)
        return self.matmul(x, self.w) + y

    return Fn(construct, matmul=ops.MatMul().shard(((2, 2), (2, 1))), w=normal(6, 10))


def test_compile_and_explain_take_sizes_that_fit_the_symbols_and_the_weights(capsys):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    net, rows = net_that_prints(), Symbol(divisor=3, remainder=1, min=20, unique=True)
    net.set_inputs(described(rows, None), described(rows, Symbol(divisor=5)))
    net.compile()
    assert capsys.readouterr().out.endswith("(61, 6) (61, 10)\n")
    assert net.parameter_layout_dict["w"][2] == [3, 10]
    plan = ms.explain(net, described(None, 6), described(Symbol(max=3), 10))
    assert capsys.readouterr().out.endswith("(3, 6) (3, 10)\n")
    assert kinds(plan) == kinds(ms.explain(net, Tensor(normal(3, 6)), Tensor(normal(3, 10))))
    ms.reset_auto_parallel_context()
    close(net(Tensor(normal(5, 6)), Tensor(normal(10))), normal(5, 6) @ normal(6, 10) + normal(10))


def test_what_cannot_be_planned_says_why():
    net = net_that_prints()
    with pytest.raises(ValueError, match=r"test_open_sizes.py:\d+ found no lengths"):
        net.compile(described(None, Symbol(divisor=4)), described(10))
    with pytest.raises(ValueError, match="number of dimensions"):
        net.compile(Tensor(dtype=ms.float32), described(10))
    with pytest.raises(ValueError, match="only describes"):
        net(described(None, 6), described(10))
    for options in ({"min": 0}, {"divisor": 2, "remainder": 2}, {"divisor": 8, "max": 4}):
        with pytest.raises(ValueError, match="no size fits"):
            Symbol(**options)
    with pytest.raises(TypeError, match="takes ints"):
        Symbol(divisor=2.0)
