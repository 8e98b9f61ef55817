"""Cells, parameters and tensors on one device."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import Parameter, Tensor, nn, ops
from mstorch.common.initializer import initializer
from support import Fn, close, cut, matches, normal

X = normal(5, 6)


def names(cell):
    return [p.name for p in cell.get_parameters()]


def test_names_follow_attribute_paths():
    inner = Fn(None, fc=nn.Dense(2, 2), scale=Parameter(normal(2), "given"))
    assert names(inner) == ["given", "fc.weight", "fc.bias"]
    outer = Fn(
        None, body=inner, layers=nn.CellList([nn.PReLU()]), heads=nn.CellDict({"a": nn.PReLU()})
    )
    outer.layers.insert(0, nn.LayerNorm((2,)))
    expected = (
        "body.scale body.fc.weight body.fc.bias layers.0.gamma layers.0.beta layers.1.w heads.a.w"
    )
    assert names(outer) == names(nn.WithLossCell(outer, nn.MSELoss())) == expected.split()
    with pytest.raises(ValueError, match="two parameters named 'w'"):
        Fn(None, a=Parameter(1.0, "w"), b=Parameter(2.0, "w")).parameters_dict()


def test_sequential_slices_and_modes():
    net = nn.SequentialCell(nn.Dense(6, 4), nn.ReLU(), nn.Dropout(0.5))
    assert not net.training and net[2](Tensor(X)).equal(Tensor(X))
    close(net[:2](Tensor(X)), F.linear(torch.tensor(X), net[0].weight, net[0].bias).relu())
    assert names(net) == ["0.weight", "0.bias"] and net.set_train()[2].training


def test_assigning_a_value_to_a_parameter_writes_to_it():
    def run():
        net = Fn(
            lambda self, x: ops.Mul().shard(((2, 2), (2, 2)))(x, self.w), w=normal(5, 6, seed=1)
        )
        weight, results = net.w, [net(Tensor(X))]
        net.w = Tensor(X)
        results.append(net(Tensor(X)))
        net.w += cut(X, 4, 1)
        results.append(weight.clone())
        weight.set_data(initializer(0.5, (5, 6)))
        assert net.w is weight is weight.data and weight.sharding.counts == (2, 2)
        with pytest.raises(ValueError, match=r"cannot give w, of shape \(5, 6\)"):
            weight.set_data(X.T)
        return results, weight

    matches(run, [[X * normal(5, 6, seed=1), X * X, 2 * X], np.full((5, 6), 0.5)], 4)


def test_tensors_copy_and_keep_numpys_type():
    array = np.arange(6).reshape(2, 3)[:, ::-1]
    tensor = Tensor(array)
    tensor.asnumpy()[0] = array[0, 0] = 99
    assert tensor.tolist() == [[2, 1, 0], [5, 4, 3]] and tensor.shape == (2, 3)
    found = [Tensor(v).dtype for v in (array, X.astype(float), 1.5, [1, 2], [Tensor(X), Tensor(X)])]
    assert found == [ms.int64, ms.float64, ms.float32, ms.int64, ms.float32]
    assert not Parameter(array).requires_grad and isinstance(Parameter(X), torch.nn.Parameter)
    with pytest.raises(TypeError, match="takes numbers"):
        Tensor("text")


FORMS = {  # the same operation for an mstorch tensor and for NumPy
    "arithmetic": (lambda x: (2 - x) / (x * x + 1) ** 2 + X[0] * x - x % 2, None),
    "comparison": (lambda x: (x > 0) & (x < X[1]) | (x == x[0]), None),
    "transpose": (lambda x: x.reshape(5, 2, 3).transpose(2, 0, 1).T.flatten(), None),
    "sums": (lambda x: x.sum(axis=0, keepdims=True) + x.mean() + x.prod(1).max(), None),
    "extremes": (lambda x: x.max(axis=1) - x.min(axis=(0, 1)) + x.argmax(1), None),
    "truth": (lambda x: (x > 1).any(axis=0) ^ (x > -9).all(), None),
    "indexing": (lambda x: x[1:, None, ::2] + x[np.array([4, -1, 0, 2])][:, None, :3], None),
    "numbers": (
        lambda x: ops.maximum(0.5, x) + ops.sub(other=x, input=1) + ops.pow(2, x),
        lambda x: np.maximum(0.5, x) + 1 - x + 2**x,
    ),
    "functions": (
        lambda x: ops.cat([ops.sum(x, 1, True), ops.amax(x, 1, True), ops.ones((5, 1))], 1),
        lambda x: np.c_[x.sum(1), x.max(1), np.ones(5)],
    ),
    "softmax": (lambda x: ops.softmax(x, 0) + ops.zeros(6), lambda x: np.exp(x) / np.exp(x).sum(0)),
    "dense": (lambda x: ops.dense(x, x, x[0, :5]) @ x, lambda x: (x @ x.T + x[0, :5]) @ x),
    "mse": (lambda x: nn.MSELoss()(x, x[0]), lambda x: ((x - x[0]) ** 2).mean()),
}


@pytest.mark.parametrize("name", FORMS)
def test_functional_and_method_forms(name):
    ours, numpys = FORMS[name]
    want = (numpys or ours)(X)
    for _ in range(2):
        close(ours(Tensor(X)), want)
    matches(lambda: [ours(cut(X, 2, 2)) for _ in range(2)], [want, want], 4)


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "relu6",
        "sigmoid",
        "tanh",
        "silu",
        "selu",
        "mish",
        "softsign",
        "elu",
        "gelu",
        "hswish",
        "hsigmoid",
    ],
)
def test_activations(name):
    func = getattr(F, name.replace("hs", "hards"))
    want = func(torch.tensor(X * 4), **({"approximate": "tanh"} if name == "gelu" else {}))
    matches(lambda: nn.get_activation(name)(cut(X * 4, 2, 2)), want, 4)


def test_to_float_casts_a_frozen_weight_too():
    net, x = nn.Dense(3, 2), normal(4, 3)
    want = net(Tensor(x))
    net.weight.requires_grad = False
    got = net.to_float(ms.float16)(Tensor(x))
    assert (got.dtype, net.weight.dtype) == (ms.float16, ms.float32)
    close(got, want, atol=5e-3)


def add_losses(net, finish=lambda loss: loss):
    total = 0
    for seed in range(20):
        total = total + finish(net(Tensor(normal(4, 3, seed=seed))).sum())
    return total


def test_an_evaluation_that_keeps_every_graph_is_warned_of_once():
    net = nn.Dense(3, 2)
    with pytest.warns(UserWarning, match=r"test_cells\.py:\d+.* Dense .*no_grad") as caught:
        add_losses(net).backward()
    assert len(caught) == 1
    close(net.bias.grad, np.full(2, 80))


@pytest.mark.filterwarnings("error")
def test_loops_that_keep_no_graph_or_train_are_not_warned_of():
    net = nn.Dense(3, 2)
    add_losses(net, float)
    add_losses(net, lambda loss: loss.backward() or loss)
    with torch.no_grad():
        add_losses(net)
    ms.grad(lambda: add_losses(net), None, net.trainable_params())()
    add_losses(net.set_train()).backward()
    close(net.bias.grad, np.full(2, 160))


def test_state_dict_of_a_replicated_net_loads_in_plain_torch():
    file, net = io.BytesIO(), nn.Dense(3, 2)
    torch.save(net.state_dict(), file)
    file.seek(0)
    plain = torch.nn.Linear(3, 2)
    plain.load_state_dict(torch.load(file))
    close(plain.weight, net.weight, 0, 0)
