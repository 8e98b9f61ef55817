"""`mint`'s layers and optimizers against torch's."""

import copy
import pickle

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import mint, nn
from support import Fn, close, cut, normal, on_ranks, same_as_one_device, whole

ROWS, IMAGE, VOLUME = (4, 6, 8), (4, 6, 8, 8), (2, 6, 4, 4, 4)
BY_RANK = {"1d": ROWS, "2d": IMAGE, "3d": VOLUME}
FAMILIES = {
    "AdaptiveAvgPool": (2,),
    "AdaptiveMaxPool": (2,),
    "AvgPool": (2,),
    "BatchNorm": (6, 1e-3, 0.3),
    "ConstantPad": (1, 0.5),
    "Conv": (6, 4, 3, 1, 1, 1, 2),
    "ConvTranspose": (6, 4, 3, 2),
    "MaxPool": (2,),
    "ReflectionPad": (1,),
    "ReplicationPad": (1,),
    "ZeroPad": (1,),
}
LAYERS = {
    **{f"{a}{b}": (args, x) for a, args in FAMILIES.items() for b, x in BY_RANK.items()},
    **dict.fromkeys(["ELU", "Flatten", "GELU", "GLU", "Hardshrink", "Hardsigmoid"], ((), ROWS)),
    **dict.fromkeys(["Hardswish", "Hardtanh", "Identity", "LogSigmoid", "Mish"], ((), ROWS)),
    **dict.fromkeys(["ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid", "Softshrink", "Tanh"], ((), ROWS)),
    **dict.fromkeys(["Softmax", "LogSoftmax"], ((1,), ROWS)),
    **dict.fromkeys(["Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d"], ((11,), IMAGE)),
    "Fold": (((3, 5), 2), (4, 8, 8)),
    "GroupNorm": ((2, 6), IMAGE),
    "LayerNorm": ((8,), ROWS),
    "Linear": ((8, 3), ROWS),
    "PReLU": ((6, 0.3), ROWS),
    "PixelShuffle": ((2,), (2, 8, 3, 3)),
    "Threshold": ((0.1, 2.0), ROWS),
    "Unfold": ((2,), IMAGE),
}


@pytest.mark.parametrize("name", [name for name in LAYERS if name in mint.nn.__all__])
def test_a_layer_is_torchs(name):
    args, shape = LAYERS[name]
    ours, theirs = getattr(mint.nn, name)(*args), getattr(torch.nn, name)(*args)
    assert isinstance(ours, nn.Cell) and not ours.training
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours))).set_train()
    theirs.load_state_dict({p.name: torch.tensor(whole(p)) for p in ours.get_parameters()})
    x = torch.tensor(normal(*shape), requires_grad=True)
    want = theirs(x).square().sum()
    got, (dx, dw) = ms.value_and_grad(lambda x: ours(x).square().sum(), 0, ours.trainable_params())(
        ms.Tensor(normal(*shape))
    )
    close([got, dx, *dw], [want, *torch.autograd.grad(want, [x, *theirs.parameters()])], atol=1e-4)
    close(list(ours.get_parameters()), list(theirs.state_dict().values()))


def test_losses_take_mindspores_positions_and_any_integer_labels():
    x, labels, weight = normal(5, 3), np.array([0, 2, 1, 1, 2]), np.abs(normal(3))
    t, F = torch.tensor, torch.nn.functional
    loss = mint.nn.CrossEntropyLoss(ms.Tensor(weight), 1, "sum", 0.1)
    want = F.cross_entropy(t(x), t(labels), t(weight), None, 1, None, "sum", 0.1)
    close(loss(ms.Tensor(x), ms.Tensor(labels, ms.int32)), want)
    y = normal(5, 3, seed=1)
    close(mint.nn.L1Loss("none")(ms.Tensor(x), ms.Tensor(y)), np.abs(x - y))
    with pytest.raises(TypeError, match=r"test_mint\.py"):
        mint.nn.L1Loss("sum", reduction="mean")


def test_weights_are_named_drawn_as_in_torch_and_sharded_like_any_other():
    def run():
        ms.set_seed(1)
        net = Fn(
            lambda self, ids: self.out(self.drop(cut(self.table(ids), 1, 2))),
            table=mint.nn.Embedding(10, 64, padding_idx=-1),
            drop=mint.nn.Dropout(0.25),
            out=mint.nn.Linear(64, 32, bias_init="ones"),
        )
        assert [p.name for p in net.get_parameters()] == ["table.weight", "out.weight", "out.bias"]
        result = net(ms.Tensor([3, 9, 1], ms.int32))
        table, weight, bias = whole(net.trainable_params())
        assert not table[9].any() and 0.9 < table[:9].std() < 1.1 and (bias == 1).all()
        assert 0.12 < np.abs(weight).max() <= 0.125
        return result

    same_as_one_device(run, 2)
    given = mint.nn.Embedding(4, 3, _weight=ms.Tensor(normal(4, 3)), _freeze=True)
    assert given.weight.name == "weight" and not given.trainable_params()
    close(given(ms.Tensor([2])), normal(4, 3)[[2]])


def test_sync_batch_norm_sees_all_ranks_batches():
    x, theirs = normal(8, 3, 5), torch.nn.BatchNorm1d(3, momentum=None)
    want = theirs(torch.tensor(x)).detach().numpy()

    def run():
        norm = mint.nn.SyncBatchNorm(3, momentum=None).set_train()
        return norm(ms.Tensor(x[mint.distributed.get_rank() :: 2])), norm.running_var

    for i, got in enumerate(on_ranks(run, 2, "data_parallel")):
        close(got, [want[i::2], theirs.running_var])


OPTIMIZERS = [
    ("Adam", {"weight_decay": 0.1}, {"betas": (0.5, 0.7), "amsgrad": True, "eps": 0.1}),
    ("AdamW", {"lr": 0.1}, {"maximize": True, "weight_decay": 0.3}),
    (
        "SGD",
        {"lr": 0.1, "momentum": 0.8, "dampening": 0.3},
        {"maximize": True, "weight_decay": 0.2},
    ),
    ("SGD", {"lr": 0.1}, {"momentum": 0.8, "nesterov": True}),
]


@pytest.mark.parametrize(("name", "shared", "own"), OPTIMIZERS)
def test_an_optimizer_is_torchs_and_resumes(name, shared, own, tmp_path):
    def made(module, a, b):
        groups = [{"params": [a]}, {"params": [b], "lr": 0.05, **own}]
        return getattr(module, name)(groups, **shared)

    a, b = (torch.tensor(normal(4, 6, seed=i), requires_grad=True) for i in (1, 2))
    theirs = made(torch.optim, a, b)
    for step in range(4):
        theirs.param_groups[0]["lr"] = 0.1 / (1 + step)
        theirs.zero_grad()
        (torch.tensor(normal(4, 6, seed=step)) * a * b).sum().backward()
        theirs.step()

    def run():
        for step in range(4):
            if step in (0, 2):
                weights = {"a": normal(4, 6, seed=1), "b": normal(4, 6, seed=2)}
                net = Fn(lambda self, x: (cut(x, 2, 1) * self.a * self.b).sum(), **weights)
                train = nn.TrainOneStepCell(net, made(mint.optim, net.a, net.b))
            if step == 2:
                ms.load_param_into_net(train, ms.load_checkpoint(str(tmp_path / "half.ckpt")))
            ms.ops.assign(train.optimizer.param_groups[0]["lr"], ms.Tensor(0.1 / (1 + step)))
            train(ms.Tensor(normal(4, 6, seed=step)))
            if step == 1:
                ms.save_checkpoint(train, str(tmp_path / "half.ckpt"))
                mint.distributed.barrier()
        return net.a, net.b

    for got in on_ranks(run, 2):
        close(got, [a, b])
