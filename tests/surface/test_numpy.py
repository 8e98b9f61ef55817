"""`mindspore.numpy` against NumPy, on one device and sharded."""

import re

import numpy as np
import pytest
import torch

import mstorch as ms
import mstorch.numpy as mnp
from support import close, cut, normal, on_ranks, whole

ARRAYS = {
    "x": normal(4, 6),
    "y": normal(4, 6, seed=1),
    "p": np.abs(normal(4, 6, seed=2)) + 0.5,
    "t": normal(3, 4, 5),
    "v": normal(6),
    "h": normal(4, 6, dtype=np.float16),
    "d": normal(4, 6, dtype=np.float64),
    "i": np.random.default_rng(0).integers(-6, 6, (4, 6), np.int32),
    "b": normal(4, 6, seed=3) > 0,
}

# Calls that NumPy takes as they are, by the type of their result. `A | B` gives NumPy's as B.
CALLS = {
    "float32": """
        array([1, 2.5]); array([]); array(x, ndmin=4); array([x, y]); array([[v[0], 1], [2, v[1]]])
        asarray(i, float); asarray(x); copy(x); zeros((2, 3)); ones(2); ones(2, 'float')
        empty((0, 2)); full((2, 6), v); full(3, 1.5); full_like(x, 2); full_like(x, v)
        ones_like(x); zeros_like(x, shape=(2,)); zeros_like(b, float_); eye(3); eye(3, 4, -1)
        arange(3.0); arange(0, 1, 0.25); arange(5, 1, -2, float32); linspace(0, 1, 7)
        linspace(2, 3, 1); linspace(1, 2, 4, False, True); linspace(v, 3, 4, axis=1)
        meshgrid(v, x[:, 0], v[:2]); meshgrid(v, v[:2], indexing='ij'); meshgrid(v)
        meshgrid(v, v[:2], sparse=True)
        abs(x); absolute(x); sign(x); sign(i); reciprocal(p); square(x); sqrt(p); sqrt(4); exp(x)
        log(p); log(2 * pi); sin(x); cos(i); tanh(x); floor(x); ceil(x); round(x); round(x, 1)
        round([0.5, 1.5, 2.5]); add(x, v); add(i, 0.5); subtract(1, x); multiply(x, i)
        divide(x, p); divide(i, 4); floor_divide(x, p); mod(x, p); remainder(x, -2); power(p, x)
        power(10, x); power(x, 2); maximum(x, y); minimum(0, x); clip(x, -0.5, 0.5)
        clip(x, None, y); clip(x, 0, None); clip(i, 0.5, 2.5); where(b, x, 0); where(i, x, v)
        where(b, 1.0, 0); sum(x); sum(t, (0, -1), keepdims=True); sum(x, ()); sum(v[0]); mean(x)
        mean(i); mean(t, 1, keepdims=True); amax(x, 1); amin(t, (0, 1)); max(x)
        min(x, 0, keepdims=True)
        norm(x); norm(t); norm(i, 1, 0); norm(t, 2, -1, True); norm(x, inf); norm(t, 'fro', (0, 2))
        matmul(x, y.T); matmul(x, v); outer(x, v); tensordot(x, y); tensordot(t, x, (1, 0))
        tensordot(x, v, 1); reshape(x, [3, -1]); ravel(t); expand_dims(x, -1)
        expand_dims(x, (3, 0)); squeeze(x[None, :, None]); squeeze(x[None, :, None], (2,))
        squeeze(x); transpose(t); transpose(t, (1, 2, 0)); swapaxes(t, 0, -1)
        broadcast_to(v, (2, 3, 6)); tile(x, 2); tile(v, [2, 2]); repeat(x, 2); repeat(x, 3, 1)
        repeat(x, [1, 0, 2, 3], 0); flip(x); flip(t, -1); rot90(x); rot90(t, 3, [2, 1])
        roll(x, 5); roll(x, -2, 1); roll(x, 1, (0, 1)); roll(x, (1, 2), (1, 0)); diag(v, 1)
        diag(x, -1); tril(t); triu(x, 1); concatenate((x, i), 1); concatenate([x, v], None)
        concatenate(t); stack((x, y), -1); stack(t, 1); vstack((x, v)); column_stack((x, x[:, 0]))
        split(x, 3, 1); split(x, [1, 4], axis=1); array_split(x, 3); pad(x, 1)
        pad(x, ((0, 2), (1, 0)), 'constant', constant_values=3); pad(v, (1, 2), 'edge')
        pad(x, ((5, 0), (0, 2)), 'reflect'); pad(x, 2, 'symmetric'); pad(v, ((7, 1),), 'wrap')
        take_along_axis(x, i, 1); take_along_axis(x, i[:1], -1); take_along_axis(x[:1], i, 1)
        take_along_axis(x, i[0], None)
    """,
    "int32": """
        array([[1, 2], [3, 4]]); array([1.5], int); arange(4); arange(start=1, stop=9, step=3)
        full((2,), 7); full_like(i, 1.5); eye(2, dtype=int_); linspace(0, 10, 11, dtype=int32)
        round(i); round(i * 5, -1); square(i); reciprocal(i * 2 + 1); power(i, 2); power(2, 3)
        floor_divide(i, 4); mod(i, 4); maximum(i, 1); where(b, 1, 0); amax(i); argmin(x, 1)
        argmin(b); sum(i, dtype=int32); pad(i, 1); unravel_index(i + 6, (2, 3, 2))
        unravel_index([3, 5], (2, 3), 'F'); add(x, y, dtype=int32) | add(x, y).astype(int32)
        unravel_index([7], (2, 3)) | unravel_index([5], (2, 3))
    """,
    "int64": "sum(i, 0); sum(b); argmax(x); argmax(x, -1); argmax(b, 0); array([1], int64)",
    "float16": "multiply(h, 2.0); add(h, i); where(b, h, 0); clip(h, 0, 1); zeros(1, float16)",
    "float64": "array(d); ones_like(d); multiply(x, d[0, 0]); mean(x, dtype=float64)",
    "bool": """
        array([True]); full(2, True); ones(2, bool_); tril(b); equal(i, 1); not_equal(i, i[0])
        less(x, y); less_equal(i, 0); greater(0, x); greater_equal(i, 0.5); logical_and(b, i)
        logical_or(b, x > 0); isnan(where(b, x, nan)); isinf(where(b, x, -inf))
        isfinite(where(b, inf, x))
    """,
    **{
        name: f"ones(2, {name})"
        for name in ["int8", "int16", "uint8", "uint16", "uint32", "uint64"]
    },
}
CASES = [
    (call.split("|")[0].strip(), call.split("|")[-1].strip(), dtype)
    for dtype, calls in CALLS.items()
    for call in re.split("[;\n]", calls.strip())
]
DRAWS = "rand(30, 40), randn((30, 40)), randint(2, 5, (30, 40)), randint(3), rand(), randn()"
NUMPY = {**vars(np), "norm": np.linalg.norm, "float_": np.float32, "int_": np.int32}


def ours(call, tensors):
    return eval(call, {name: getattr(mnp, name) for name in mnp.__all__} | tensors)


def numpys(call, arrays=ARRAYS):
    return eval(call, NUMPY | arrays)


def parts(result):
    return list(result) if isinstance(result, (list, tuple)) else [result]


def on_one_device():
    return {name: ms.Tensor(array) for name, array in ARRAYS.items()}


def in_shards():
    return {name: cut(a, *[1] * (a.ndim - 1), 2) for name, a in ARRAYS.items()}


def check(tensors, call, reference, dtype):
    got = parts(ours(call, tensors))
    assert all(isinstance(part, ms.Tensor) for part in got), call
    assert {part.dtype for part in got} == {getattr(torch, dtype)}, call
    close(got, parts(numpys(reference)), rtol=2e-3 if dtype == "float16" else 1e-4)


def test_every_name_is_covered():
    assert set(mnp.__all__) - set(re.findall(r"\w+", " ".join([*CALLS.values(), DRAWS]))) == set()


@pytest.mark.parametrize("dtype", CALLS)
def test_calls_agree_with_numpy(dtype):
    for case in CASES:
        if case[2] == dtype:
            check(on_one_device(), *case)


def test_sharded_calls_agree_with_numpy():
    def run():
        tensors = in_shards()
        for case in CASES:
            check(tensors, *case)

    on_ranks(run, 2)


def test_sharded_gradients_agree_with_numpys_differences():
    names, step = "xyptv", 1e-6
    calls = [call for call, _, dtype in CASES if dtype == "float32"]
    calls = [call for call in calls if re.search(rf"\b[{names}]\b", call)]
    directions = {name: normal(*ARRAYS[name].shape, seed=4, dtype=np.float64) for name in names}

    def loss(results, convert):
        return sum((r * convert(normal(*r.shape, seed=5))).sum() for r in parts(results))

    def moved(call, by):
        arrays = ARRAYS | {name: ARRAYS[name] + by * directions[name] for name in names}
        return loss(numpys(call, arrays), np.asarray)

    def slope(call):
        def forward(*leaves):
            shards = (cut(leaf, *[1] * (leaf.ndim - 1), 2) for leaf in leaves)
            return loss(ours(call, constants | dict(zip(names, shards))), ms.Tensor)

        constants = on_one_device()
        grads = ms.grad(forward, tuple(range(len(names))))(*map(constants.get, names))
        return sum((grad * directions[name]).sum() for name, grad in zip(names, whole(grads)))

    for slopes in on_ranks(lambda: [slope(call) for call in calls], 2):
        for call, got in zip(calls, slopes):
            want = (moved(call, step) - moved(call, -step)) / (2 * step)
            assert got == pytest.approx(want, rel=1e-3, abs=1e-3), call


def test_draws_have_their_distributions_and_agree_between_ranks():
    def draw():
        ms.set_seed(1)
        return ours(DRAWS, {})

    first, second = on_ranks(draw, 2)
    close(first, second)
    uniform, gaussian, integers, *single = first
    assert [a.dtype.name for a in first] == [*["float32"] * 2, *["int32"] * 2, *["float32"] * 2]
    assert [a.shape for a in first] == [(30, 40)] * 3 + [(1,)] * 3
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.05
    assert abs(gaussian.mean()) < 0.1 and abs(gaussian.std() - 1) < 0.1
    assert set(integers.flat) == {2, 3, 4} and 0 <= single[0][0] < 3


def test_copies_and_filled_tensors_own_their_elements():
    x = ms.Tensor(ARRAYS["v"])
    for made in (mnp.array(x), mnp.copy(x), mnp.full((2, 6), x), mnp.meshgrid(x, x)[0]):
        made[0] = 9
        assert (made.asnumpy()[1:] != 9).all()
    close(x, ARRAYS["v"])
    assert mnp.asarray(x) is x


def test_torchs_tensors_and_numpys_arrays_become_tensors():
    for source in (ARRAYS["d"], torch.from_numpy(ARRAYS["d"])):
        result = mnp.sum(source, 0)
        assert isinstance(result, ms.Tensor) and result.dtype == ms.float64
        close(result, ARRAYS["d"].sum(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("squeeze(x, 0)", ValueError, "needs size 1 at axis 0"),
        ("split(x, 3)", ValueError, "cannot cut 4 into 3"),
        ("sum(x, 2)", ValueError, "distinct axes of 2 dimensions"),
        ("flip(x, (0, -2))", ValueError, "distinct axes"),
        ("clip(x, None, None)", ValueError, "both are None"),
        ("pad(x, -1)", ValueError, "0 or more"),
        ("pad(x, 1, 'mean')", NotImplementedError, "mode='mean'"),
        ("pad(x, 1, constant_values=(1, 2))", NotImplementedError, "constant_values"),
        ("pad(x, 1, 'edge', constant_values=1)", NotImplementedError, "constant_values"),
        ("meshgrid(v, v, indexing='yx')", ValueError, "indexing"),
        ("take_along_axis(x, y, 1)", ValueError, "needs integers"),
        ("amax(x, initial=0)", TypeError, "initial"),
        ("array([2**40])", RuntimeError, "overflow"),
    ],
)
def test_what_cannot_take_effect_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        ours(call, on_one_device())


def test_an_absent_name_says_so():
    with pytest.raises(AttributeError, match=r"numpy\.polyfit is not implemented"):
        _ = mnp.polyfit
