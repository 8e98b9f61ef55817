"""A resumed run takes the very steps of an unbroken one."""

import copy
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import mstorch as ms
import mstorch.dataset as ds
from mstorch import amp, checkpoint, nn, ops, train
from support import SAMPLES, Fn, close, normal, on_ranks
from surface.test_callbacks import saver
from surface.test_model import W1, W2, X, Y, on_step, rows


@pytest.mark.parametrize("world", [2, 3])
def test_operators_with_seeds_go_on_in_their_sequences(tmp_path, world):
    def run(steps, seed):
        ms.set_seed(seed)
        free, sampler = ops.UniformReal(seed=3), ops.UniformCandidateSampler(1, 4, True, 50, 7)
        net = Fn(None, w=normal(2), rare=ops.UniformReal(seed=3))
        net.often = copy.deepcopy(net.rare)
        done = checkpoint.load(tmp_path, net).step if checkpoint.exists(tmp_path) else 0
        late, draws = ops.StandardNormal(seed=4), []
        for step in range(done, steps):
            draws.append([op((3,)) for op in (free, free, net.often, late, ops.StandardLaplace(5))])
            draws[-1] += [ops.randn(3, seed=6), sampler(ms.Tensor([[1]]))[0]]
            draws[-1] += [net.rare((3,))] if step % 3 == 0 else []
            if step == 1:
                checkpoint.save(tmp_path, net, step=2)
        return draws

    want = on_ranks(lambda: run(5, 0), 2)[0]
    close(on_ranks(lambda: run(5, 1), world), [want[2:]] * world, 0, 0)


def test_of_two_nets_in_one_process_the_loaded_one_goes_back(tmp_path):
    first, second = (Fn(None, w=normal(2), noise=ops.UniformReal(seed=3)) for _ in "ab")
    second.noise((3,)), second.noise((3,))
    checkpoint.save(tmp_path, second)
    want = second.noise((3,))
    checkpoint.load(tmp_path, first)
    close(first.noise((3,)), want, 0, 0)


@pytest.mark.parametrize("built_first", [True, False])
@pytest.mark.parametrize("stop", [4, 6, 7])
def test_a_data_set_goes_on_with_its_epoch(tmp_path, stop, built_first):
    """An epoch has 3 batches, so the save comes within one, at its end, and just after."""

    def run(resumes):
        net, seen = Fn(None, w=normal(2)), []
        data = rows(8, shuffle=True) if built_first else None
        step = checkpoint.load(tmp_path, net).step if resumes else 0
        data = data or copy.deepcopy(rows(8, shuffle=True))
        while step < 12:
            for x, _ in islice(data, step % 3, None):
                seen.append(x)
                if (step := step + 1) == stop:
                    checkpoint.save(tmp_path, net, step=step)
        return seen

    want = on_ranks(lambda: run(False), 1)[0]
    close(on_ranks(lambda: run(True), 2), [want[stop:]] * 2, 0, 0)


def test_the_workers_of_a_loader_go_on_with_the_epoch_too(tmp_path):
    def epochs(count):
        loader = DataLoader(rows(22, shuffle=True), None, num_workers=1)
        return [y for _ in range(count) for _, y in loader], loader

    net, want = Fn(None, w=normal(2)), epochs(3)[0]
    loader = epochs(1)[1]
    checkpoint.save(tmp_path, net)
    del loader
    checkpoint.load(tmp_path, net)
    close(epochs(2)[0], want[1:], 0, 0)


@pytest.mark.parametrize("built_first", [True, False])
@pytest.mark.parametrize("kind", ["cell", "scaler"])
def test_the_loss_scale_comes_with_the_optimizer(tmp_path, kind, built_first):
    def run(resumes):
        net = Fn(lambda self, x: (self.w * x).sum(), w=normal(3))
        optimizer = nn.SGD(net.trainable_params(), 0.1)

        def build():
            if kind == "cell":
                update = nn.DynamicLossScaleUpdateCell(64.0, 2, 2)
                cell = nn.TrainOneStepWithLossScaleCell(net, optimizer, update)
                return lambda x: float(cell(ms.Tensor([x] * 3))[2])
            scaler = amp.DynamicLossScaler(64.0, 2, 2)
            return lambda x: scaler.adjust(bool(np.isfinite(x))) and float(scaler.scale_value)

        step, scales = build() if built_first else None, []
        done = checkpoint.load(tmp_path, net, optimizer).step if resumes else 0
        step = step or build()
        for i in range(done, 8):
            scales.append(step(np.inf if i < 2 else 1.0))
            if i == 2:
                checkpoint.save(tmp_path, net, optimizer, step=3)
        return scales

    want = on_ranks(lambda: run(False), 2)[0]
    assert on_ranks(lambda: run(True), 1) == [want[3:]] and len(set(want)) > 2


def noisy(x):
    return x + np.random.standard_normal(x.shape).astype(np.float32)


def data_of(kind):
    if kind == "loader":
        return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 8, shuffle=True)
    if kind == "both":
        return DataLoader(rows(8, shuffle=True), None)
    return ds.NumpySlicesDataset((X, Y), shuffle=True).map(noisy).batch(8)


def fit(data, callbacks, load=None, seed=0, **options):
    """The losses up to the end of epoch 3, with all that can make two runs differ."""
    ms.set_seed(seed)
    members = {"dropout": nn.Dropout(p=0.3), "noise": ops.UniformReal(seed=3)}
    members["matmul"] = ops.MatMul().shard(((1, 1), (1, ms.communication.get_group_size())))
    net = Fn(
        lambda c, x: c.dropout(c.matmul(x, c.w1) + c.noise((8,))) @ c.w2, w1=W1, w2=W2, **members
    )
    optimizer, losses = nn.Momentum(net.trainable_params(), 0.02, 0.9), []
    if load:
        load(net, optimizer)
    manager = amp.DynamicLossScaleManager(4, 2, 2)
    model = ms.Model(net, nn.CrossEntropyLoss(), optimizer, {"acc"}, loss_scale_manager=manager)
    note = on_step(lambda _, args: losses.append([float(x) for x in args.net_outputs]))
    schedule = train.LearningRateScheduler(lambda _, step: 0.02 / step)
    model.fit(3, data_of(data), data_of(data), 1, [note, schedule, *callbacks], **options)
    assert manager.get_loss_scale() == float(model.train_network.scale_sense)
    return losses


def from_file(path):
    def load(net, optimizer):
        values = ms.load_checkpoint(path)
        ms.load_param_into_net(net, values), ms.load_param_into_net(optimizer, values)

    return load


@pytest.mark.parametrize(
    ("data", "format", "length"),
    [("set", "ckpt", 3), ("loader", "safetensors", 3), ("both", "ckpt", 2)],
)
def test_a_model_goes_on_from_any_step(tmp_path, data, format, length):
    sink = {"dataset_sink_mode": length != 3, "sink_size": length}
    config = {"keep_checkpoint_max": 9, "format": format}
    want = on_ranks(lambda: fit(data, [saver(tmp_path, **config)], **sink), 2)[0]
    for done, world in zip(range(1, 5), (2, 1, 3, 2)):
        load = from_file(
            tmp_path / f"net-{(done - 1) // length + 1}_{(done - 1) % length + 1}.{format}"
        )
        options = {"initial_epoch": done // length, **sink}
        got = on_ranks(lambda load=load, o=options: fit(data, [], load, 1, **o), world)
        close(got, [want[done:]] * world, *[0, 0] * (world == 2))


def test_a_model_goes_on_from_a_folder_and_from_a_failed_step(tmp_path):
    def save(run, args):
        if args.cur_step_num == 5:
            checkpoint.save(tmp_path / "a", args.network, args.optimizer)

    def fail(run):
        if run.original_args().cur_step_num == 5:
            raise OSError(f"after drawing {torch.rand(1)}")

    def failing():
        callback = saver(
            tmp_path, save_checkpoint_steps=99, exception_save=True, integrated_save=False
        )
        with pytest.raises(OSError, match="drawing"):
            fit("loader", [train.LambdaCallback(on_train_step_begin=fail), callback])

    def from_breakpoint(net, optimizer):
        paths = sorted(tmp_path.glob("rank_*/net-2_2_breakpoint.ckpt"))
        ms.load_distributed_checkpoint(optimizer, paths)

    want = on_ranks(lambda: fit("loader", [on_step(save)]), 2)[0]
    on_ranks(failing, 2)
    for done, load in (
        (5, lambda *both: checkpoint.load(tmp_path / "a", *both)),
        (4, from_breakpoint),
    ):
        got = on_ranks(lambda load=load: fit("loader", [], load, 1, initial_epoch=1), 2)
        close(got, [want[done:]] * 2, 0, 0)


@pytest.mark.parametrize(("done", "name"), [(3, "net-1_3.ckpt"), (4, "net-2_1.ckpt")])
def test_a_model_that_was_stopped_twice_goes_on(tmp_path, done, name):
    def stopping(folder, steps):
        stop = on_step(lambda run, args: args.cur_step_num == steps and run.request_stop())
        return [stop, saver(folder, save_checkpoint_steps=99)]

    losses = fit("loader", stopping(tmp_path / "a", 1))
    losses += fit("loader", stopping(tmp_path, done - 1), from_file(tmp_path / "a/net-1_1.ckpt"), 1)
    losses += fit("loader", [], from_file(tmp_path / name), 2, initial_epoch=1)
    assert losses == fit("loader", [])


def test_trained_weights_alone_start_a_new_run(tmp_path):
    fit("set", [saver(tmp_path, keep_checkpoint_max=9)])
    path, state = tmp_path / "net-1_2.ckpt", torch.get_rng_state()
    ms.load_checkpoint(path, Fn(None, w1=W1, w2=W2))
    assert torch.equal(torch.get_rng_state(), state)
    assert len(fit("set", [], lambda net, _: ms.load_checkpoint(path, net))) == 9
    with pytest.warns(UserWarning, match="step 2 of 3 in epoch 1.* give initial_epoch=0"):
        assert len(fit("set", [], from_file(path), initial_epoch=1)) == 6


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_the_stored_notes_of_version_1(format):
    """The sample was saved by `fit` after its fourth step."""
    load = from_file(SAMPLES / f"resume_v1.{format}")
    close(fit("set", [], load, 1, initial_epoch=1), fit("set", [])[4:])
