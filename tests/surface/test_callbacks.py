"""The callbacks of `Model`."""

import re

import numpy as np
import pytest

import mstorch as ms
from mstorch import nn, train
from mstorch.communication import get_rank
from mstorch.train.callback import _checkpoint, _InternalCallbackParam
from support import close, on_ranks
from surface.test_model import MODES, W1, by_torch, model_of, network, on_step, rows, slices


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def saver(folder, prefix="net", **config):
    return train.ModelCheckpoint(prefix, folder, train.CheckpointConfig(**config))


def test_the_order_of_events():
    events = []

    class Old(train.Callback):
        def __enter__(self):
            events.append("enter")

        def __exit__(self, *error):
            events.append("exit")

        def step_end(self, run):
            events.append(f"step {run.original_args().cur_step_num}")

        def on_eval_end(self, run):
            events.append(sorted(run.original_args().eval_results))

        def epoch_end(self, run):
            events.append("metrics" in run.original_args())

    model_of(network(), metrics={"acc"}).fit(2, rows(22), rows(8), [2], Old())
    assert events == ["enter", "step 1", False, "step 2", ["acc", "eval_loss"], True, "exit"]


def test_only_rank_0_prints(capsys):
    def run():
        callbacks = [train.LossMonitor(2), train.TimeMonitor(data_time=True)]
        model_of(network(), metrics={"acc"}).fit(2, rows(8), rows(8), 2, callbacks)

    on_ranks(run, 2)
    lines = re.sub(r"\d+\.\d+", "N", capsys.readouterr().out).splitlines()
    timed = "Train epoch time: N ms, per step time: N ms (data time: N ms)"
    assert [line.partition(" {")[0] for line in lines] == [
        "epoch: 1 step: 2, loss is N",
        timed,
        "epoch: 2 step: 1, loss is N",
        "epoch: 2 step: 3, loss is N",
        "Eval epoch time: N ms, per step time: N ms",
        "Eval result: epoch 2, metrics:",
        timed,
    ]


def test_a_loss_that_is_not_finite_ends_training():
    data = rows(8).map(lambda x: x * np.nan)
    with pytest.raises(ValueError, match="epoch 1, step 1 is nan"):
        model_of(network()).train(1, data, train.LossMonitor(0))


class Scripted(train.Metric):
    def __init__(self, *values):
        self.values = iter(values)

    def clear(self):
        pass

    def update(self, *inputs):
        pass

    def eval(self):
        return next(self.values)


def test_early_stopping_restores_sharded_weights():
    def run():
        net, history = network(), train.History()
        stop = train.EarlyStopping("score", 0.05, 2, restore_best_weights=True)
        model = model_of(net, metrics={"score": Scripted(0.1, 0.5, 0.52, 0.3, 0.9)})
        model.fit(5, rows(22), rows(22), callbacks=[stop, history])
        stopped = [stop.stopped_epoch, len(history.history["net_output"])]
        restored = net.w1.asnumpy()
        model.train(1, rows(22))
        return stopped, restored, net.w1

    for stopped, restored, continued in on_ranks(run, 2):
        assert stopped == [4, 4]
        close([restored, continued], [by_torch(slices(22) * n)[0] for n in (2, 3)])


def test_ranks_with_losses_of_their_own_reduce_the_rate_together():
    def run():
        rates, model = [], model_of(network())
        losses = iter([[5, 4, 3, 2, 1, 0], [1, 2, 3, 4, 5, 6]][get_rank()])

        def watch(run, args):
            args.net_outputs = float(next(losses))
            rates.append(float(args.optimizer.learning_rate))

        plateau = train.ReduceLROnPlateau("loss", 0.5, 1, cooldown=2, min_lr=0.03)
        model.train(6, rows(11, 2), [on_step(watch), plateau])
        return rates

    for rates in on_ranks(run, 2, "data_parallel"):
        assert rates == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.03, 0.03])


def test_a_scheduler_changes_the_rates_of_all_groups():
    net = network()
    optimizer = nn.SGD([{"params": [net.w1], "lr": 0.4}, {"params": [net.w2]}], 0.1)
    scheduler = train.LearningRateScheduler(lambda rate, step: rate / 2 if step > 1 else rate)
    ms.Model(net, nn.CrossEntropyLoss(), optimizer).train(1, rows(8), scheduler)
    assert [float(rate) for rate in optimizer.get_lr()] == pytest.approx([0.1, 0.025])


def test_checkpoints_are_named_kept_and_numbered(tmp_path):
    for _ in range(2):
        callback = saver(
            tmp_path,
            save_checkpoint_steps=4,
            keep_checkpoint_max=2,
            append_info=["epoch_num", {"step_num": 100, "note": "text"}],
        )
        model_of(network()).train(3, rows(8), callback)
    assert files(tmp_path) == ["net-3_2.ckpt", "net-3_3.ckpt", "net_1-3_2.ckpt", "net_1-3_3.ckpt"]
    stored = ms.load_checkpoint(callback.latest_ckpt_file_name)
    assert (int(stored["epoch_num"]), int(stored["step_num"]), stored["note"]) == (3, 109, "text")
    close(stored["w1"], by_torch(slices(8) * 3)[0])
    assert "moments.w1" in stored


@pytest.mark.parametrize(("mode", "options", "shards"), MODES[1:])
def test_ranks_that_share_a_folder_write_one_file(tmp_path, mode, options, shards):
    def run():
        callback = saver(tmp_path, keep_checkpoint_max=1, format="safetensors")
        model_of(network()).train(1, rows(4, 2), callback)
        return ms.load_checkpoint(callback.latest_ckpt_file_name)["w1"]

    close(on_ranks(run, 2, mode, **options), by_torch(slices(8))[:1] * 2)
    assert files(tmp_path) == ["net-1_3.safetensors"]


def test_slices_in_a_shared_folder_stay_apart_and_resume(tmp_path):
    def run():
        callback = saver(tmp_path, keep_checkpoint_max=1, integrated_save=False)
        model_of(network()).train(1, rows(8), callback)
        net = network()
        model = model_of(net)
        model.infer_train_layout(rows(8))
        ms.load_checkpoint(callback.latest_ckpt_file_name, model.train_network)
        model.train(1, rows(8))
        return net.w1

    close(on_ranks(run, 2), by_torch(slices(8) * 2)[:1] * 2)
    assert files(tmp_path) == ["rank_0/net-1_3.ckpt", "rank_1/net-1_3.ckpt"]


def test_a_checkpoint_on_rank_0_alone(tmp_path):
    def run():
        callbacks = [] if get_rank() else [saver(tmp_path, save_checkpoint_steps=9)]
        model_of(network()).train(1, rows(4, 2), callbacks)

    on_ranks(run, 2, "data_parallel")
    assert files(tmp_path) == ["net-1_3.ckpt"]
    with pytest.raises(ms.ParallelError, match="Give every rank the ModelCheckpoint"):
        on_ranks(run, 2, dataset_strategy="data_parallel")


def test_ranks_whose_clocks_differ_save_together(tmp_path, monkeypatch):
    clocks = [0, 0]
    monkeypatch.setattr(_checkpoint, "monotonic", lambda: clocks[get_rank()])

    def tick(run, args):
        clocks[get_rank()] += 40 if get_rank() == 0 else 1

    def run():
        callback = saver(
            tmp_path,
            save_checkpoint_steps=0,
            save_checkpoint_seconds=60,
            keep_checkpoint_max=0,
            keep_checkpoint_per_n_minutes=2,
        )
        model_of(network()).train(1, rows(2), [on_step(tick), callback])

    on_ranks(run, 2)
    assert files(tmp_path) == [f"net-1_{step}.ckpt" for step in (10, 11, 2, 6)]


def test_an_exception_leaves_a_breakpoint(tmp_path):
    net = network()
    config = {"save_checkpoint_steps": 9, "exception_save": True, "saved_network": net}
    fail = on_step(lambda run, args: 1 / (2 - args.cur_step_num))
    with pytest.raises(ZeroDivisionError):
        model_of(net).train(1, rows(8), [saver(tmp_path, **config), fail])
    stored = ms.load_checkpoint(tmp_path / "net-1_2_breakpoint.ckpt")
    close(list(stored.values()), by_torch(slices(8)[:2]))


def test_a_loop_of_the_users_on_one_rank(tmp_path):
    def run():
        if get_rank() == 1:
            args = _InternalCallbackParam(train_network=network(), cur_epoch_num=2, batch_num=3)
            args.cur_step_num = 5
            saver(lambda a: tmp_path / "own", lambda a: f"at{a.cur_step_num}").step_end(
                train.RunContext(args)
            )

    on_ranks(run, 2, "data_parallel")
    close(ms.load_checkpoint(tmp_path / "own/at5.ckpt")["w1"], W1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: train.CheckpointConfig(0, 0, 0, 0),
        lambda: train.CheckpointConfig(-1),
        lambda: train.CheckpointConfig(append_info=["loss"]),
        lambda: train.CheckpointConfig(format="npz"),
        lambda: train.ModelCheckpoint("a/b"),
        lambda: train.EarlyStopping(mode="best"),
        lambda: train.ReduceLROnPlateau(factor=2),
    ],
)
def test_bad_arguments_name_the_line(make):
    with pytest.raises(ValueError, match=r"test_callbacks\.py"):
        make()
