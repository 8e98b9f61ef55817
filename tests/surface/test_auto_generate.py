"""The primitives behind `mint`, under a strategy, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import ops
from mstorch.ops import auto_generate as A
from support import Fn, matches, normal

X, Y, Z = (torch.from_numpy(normal(4, 6, seed=seed)) for seed in range(3))
CUBE, IDS = torch.from_numpy(normal(4, 4, 6)), torch.tensor([[3, 0, 3], [1, 1, 2]])
SQUARES = CUBE[..., :4] + 3 * torch.eye(4)
ALL, ROWS, BATCH = ((2, 2),), ((2, 1),), ((2, 1, 1),)


def cosines(n):
    basis = np.cos(np.pi * np.outer(2 * np.arange(n) + 1, np.arange(n)) / (2 * n))
    return torch.from_numpy(basis / np.linalg.norm(basis, axis=0)).float()


CASES = [
    (A.AddExt, ALL * 2, (X, Y, 0.5), X + Y / 2),
    (A.SubExt, ALL * 2, (X, Y, 3), X - 3 * Y),
    (A.AddcmulExt, ALL * 3, (X, Y, Z, 2), X + 2 * Y * Z),
    (A.AddcdivExt, ALL * 3, (X, Y, Z, 2), X + 2 * Y / Z),
    (A.RemainderScalarTensor, ALL, (1.5, X), 1.5 % X),
    (A.RemainderTensorScalar, ALL, (X, -0.3), X % -0.3),
    (A.FmodTensor, ALL * 2, (X, Y), X.fmod(Y)),
    (A.SoftplusExt, ALL, (X, 2, 1), F.softplus(X, 2, 1)),
    (A.LeakyReLUExt, ALL, (X, 0.3), F.leaky_relu(X, 0.3)),
    (lambda: A.EluExt(0.5), ALL, (X,), F.elu(X, 0.5)),
    (A.Swiglu, ALL, (X,), F.silu(X[:, :3]) * X[:, 3:]),
    (
        A.RotaryPositionEmbedding,
        ROWS * 3,
        (X, Y, Z),
        X * Y + torch.cat([-X[:, 3:], X[:, :3]], 1) * Z,
    ),
    (
        A.RotaryPositionEmbedding,
        ROWS * 3,
        (X, Y, Z, 1),
        X * Y + X[:, [1, 0, 3, 2, 5, 4]] * torch.tensor([-1, 1] * 3) * Z,
    ),
    (A.SumExt, ALL, (X, (1,), True, ms.float64), X.double().sum(1, True)),
    (A.MeanExt, ALL, (X,), X.mean()),
    (A.Min, ALL, (X,), X.min()),
    (A.MaxDim, ALL, (X, 0), tuple(X.max(0))),
    (A.ArgMaxExt, ALL, (X,), X.argmax()),
    (A.CumsumExt, ALL, (X > 0, 1), (X > 0).cumsum(1)),
    (A.SortExt, ROWS, (X, 1, True), tuple(X.sort(1, True))),
    (A.TopkExt, ALL, (X, 2, 0, False), tuple(X.topk(2, 0, False))),
    (A.Arange, ((2,),), (1, 8, 2, ms.float32), torch.arange(1.0, 8, 2)),
    (A.LinSpaceExt, ((2,),), (1, 8, 5), torch.linspace(1, 8, 5)),
    (A.Scatter, ((1, 1),) * 3, (X, 0, IDS, Y, "add"), X.scatter_add(0, IDS, Y)),
    (A.InplaceCopy, ((2, 2), (2,)), (X, Y[0]), Y[0].expand(4, 6)),
    (A.IndexSelect, ((2, 2), (1,)), (X, 1, IDS[0]), X[:, IDS[0]]),
    (A.Embedding, ((2, 1), (2, 1)), (IDS, X), X[IDS]),
    (A.OneHotExt, ((2, 1, 2), (), ()), (IDS, -1, 1, 0), F.one_hot(IDS)),
    (A.SliceExt, ALL, (X, -1, 1, 9, 2), X[:, 1::2]),
    (A.SplitTensor, ALL, (X, 4, 1), X.split(4, 1)),
    (A.SplitWithSize, ALL, (X, (1, 3)), X.split([1, 3])),
    (A.RepeatInterleaveInt, ALL, (X, 2), X.repeat_interleave(2)),
    (
        A.RepeatInterleaveTensor,
        (*ALL, (1,)),
        (X[:3], [3, 0, 3], 0),
        X[:3].repeat_interleave(IDS[0], 0),
    ),
    (A.MatMulExt, ((2, 1, 2), (2, 1)), (CUBE, X.T), CUBE @ X.T),
    (A.BatchMatMulExt, BATCH * 2, (SQUARES, CUBE), SQUARES @ CUBE),
    (A.TraceV2, ((1, 1, 2),), (CUBE, 1), CUBE.diagonal(-1).sum(-1)),
    (A.SolveTriangular, BATCH * 2, (SQUARES, CUBE, "T", True), SQUARES.tril().mT.inverse() @ CUBE),
    (A.RFFT, ROWS, (X, 4, 1, "ortho"), torch.fft.rfft(X, 4, 1, "ortho")),
    (A.IFFT2, BATCH, (CUBE,), torch.fft.ifft2(CUBE)),
    (A.HFFTN, BATCH, (CUBE, None, (1, 2)), torch.fft.hfftn(CUBE, None, (1, 2))),
    (A.IFFTShift, ALL, (X[:3],), torch.fft.ifftshift(X[:3])),
    (A.DCT, ALL, (X, 2, 8), F.pad(X, (0, 2)) @ cosines(8)),
    (A.IDCTN, ALL, (X, 2, (3, 6)), cosines(3) @ X[:3] @ cosines(6).T),
]


@pytest.mark.parametrize("kind, strategy, args, want", CASES, ids=[c[0].__name__ for c in CASES])
def test_primitive(kind, strategy, args, want):
    def run():
        given = (ms.Tensor(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
        out = kind().shard(strategy)(*given)
        assert isinstance(want, tuple) or out.dtype == want.dtype
        return out

    matches(run, want, 4)


def test_out_strategy_of_a_composed_primitive():
    matches(lambda: A.Swiglu().shard(ROWS, ((1, 2),))(ms.Tensor(X)).sharding.counts, (1, 2), 2)


def test_instances_functions_and_other_paths():
    from mstorch.ops.auto_generate.gen_ops_prim import Mul, SumExt
    from mstorch.ops.operations._inner_ops import SiLU

    assert (Mul, SumExt, SiLU) == (ops.Mul, A.SumExt, ops.SiLU)
    assert ops.function.silu is ops.silu
    assert ops.operations.math_ops.Range is ops.Range
    assert type(A.add_ext_op) is type(A.gen_ops_def.add_ext) is A.AddExt
    with pytest.raises(NotImplementedError, match="elu_ext"):
        A.elu_ext  # noqa: B018  Its alpha is an attribute of the primitive.


def test_a_composed_primitive_stays_sharded():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    for kind in (A.Swiglu, A.DCT):
        assert not ms.explain(Fn(lambda self, x: self.op(x), op=kind().shard(ROWS)), X).collectives
    with pytest.raises(ms.StrategyError, match="needs 1 tuples"):
        ms.explain(A.Swiglu().shard(ROWS * 2), X)
