"""`Model`: its loops give one device's numbers in every mode, and no rank is left waiting."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mstorch as ms
import mstorch.dataset as ds
from mstorch import nn, train
from mstorch.communication import get_rank
from support import PROGRAMS, Fn, close, launch, normal, on_ranks, whole

X, Y = normal(22, 6), np.random.default_rng(0).integers(0, 4, 22).astype(np.int32)
W1, W2 = normal(6, 8) / 2, normal(8, 4) / 2


def network():
    matmul = ms.ops.MatMul().shard(((1, 1), (1, 2)))
    return Fn(lambda c, x: torch.tanh(c.matmul(x, c.w1)) @ c.w2, w1=W1, w2=W2, matmul=matmul)


def model_of(net, loss=None, **options):
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    return ms.Model(net, loss or nn.CrossEntropyLoss(), optimizer, **options)


def rows(batch, shards=None, count=22, shuffle=False):
    shard = get_rank() if shards else None
    data = X[:count], Y[:count]
    return ds.NumpySlicesDataset(data, shuffle=shuffle, num_shards=shards, shard_id=shard).batch(
        batch
    )


def by_torch(batches):
    weights = [torch.tensor(w, requires_grad=True) for w in (W1, W2)]
    optimizer = torch.optim.SGD(weights, 0.1, 0.9)
    for chosen in batches:
        logits = torch.tanh(torch.tensor(X[chosen]) @ weights[0]) @ weights[1]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.tensor(Y[chosen]).long()).backward()
        optimizer.step()
    return whole(weights)


def slices(batch, count=22):
    return [slice(at, min(at + batch, count)) for at in range(0, count, batch)]


def on_step(fn):
    return train.LambdaCallback(on_train_step_end=lambda run: fn(run, run.original_args()))


MODES = [
    ("semi_auto_parallel", {"full_batch": True}, None),
    ("semi_auto_parallel", {"dataset_strategy": "data_parallel"}, 2),
    ("data_parallel", {"gradients_mean": True}, 2),
]


@pytest.mark.parametrize(("mode", "options", "shards"), MODES)
def test_training_equals_torch_on_one_device(mode, options, shards):
    def run():
        net = network()
        model_of(net).train(2, rows(8 // (shards or 1), shards))
        return net.w1, net.w2

    for got in on_ranks(run, 2, mode, **options):
        close(got, by_torch(slices(8) * 2))


@pytest.mark.parametrize(("mode", "options", "shards"), MODES)
def test_a_shuffled_run_resumes_as_if_never_stopped(mode, options, shards):
    def run(shards, stops):
        net = network()
        model = model_of(net)
        for start, stop in zip([0, *stops], stops):
            model.train(stop, rows(8 // (shards or 1), shards, shuffle=True), initial_epoch=start)
        return net.w1

    for got in on_ranks(lambda: run(shards, [1, 3]), 2, mode, **options):
        close(got, run(None, [3]))


def test_ranks_with_seeds_of_their_own_still_share_one_order():
    def run():
        ms.set_seed(get_rank())
        seen = []
        watch = on_step(lambda run, args: seen.extend(args.train_dataset_element[0][:, 0].tolist()))
        model_of(network()).train(1, rows(4, 2, shuffle=True), watch)
        return seen

    first, second = on_ranks(run, 2, "data_parallel")
    assert sorted(first + second) == sorted(X[:, 0])


def uneven_share(batch=4):
    """Rank 0 has three batches, the last one short, and rank 1 has two."""
    own = [[*range(4), *range(8, 12), 15, 16], [*range(4, 8), *range(12, 15)]][get_rank()]
    return DataLoader(TensorDataset(torch.tensor(X[own]), torch.tensor(Y[own])), batch)


def test_a_rank_that_runs_out_passes_empty_slices():
    def run():
        net = network()
        model_of(net).train(1, uneven_share())
        return net.w1, net.w2

    for got in on_ranks(run, 2, dataset_strategy="data_parallel"):
        close(got, by_torch([slice(0, 8), slice(8, 15), slice(15, 17)]))
    with pytest.raises(ms.ParallelError, match="rank 1 has run out of batches"):
        on_ranks(run, 2, "data_parallel")


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "data_parallel"])
def test_metrics_cover_the_rows_of_all_ranks(mode):
    def run():
        loss = nn.CrossEntropyLoss(ignore_index=int(Y[0]))
        metrics = {"acc": train.Accuracy(), "recall": train.Recall(), "loss": train.Loss()}
        return list(model_of(network(), loss, metrics=metrics).eval(uneven_share()).values())

    logits, labels = torch.tensor(np.tanh(X @ W1) @ W2)[:17], torch.tensor(Y[:17]).long()
    right = (logits.argmax(1) == labels).numpy()
    losses = [
        torch.nn.functional.cross_entropy(logits[part], labels[part], ignore_index=int(Y[0]))
        for part in (slice(0, 8), slice(8, 15), slice(15, 17))
    ]
    want = [right.mean(), [right[Y[:17] == c].mean() for c in range(4)], np.mean(losses)]
    for acc, recall, loss in on_ranks(run, 2, mode, dataset_strategy="data_parallel"):
        np.testing.assert_allclose([acc, *recall, loss], [want[0], *want[1], want[2]], rtol=1e-5)


def test_an_eval_network_with_indexes():
    def run():
        net = Fn(lambda c, x, y: (y, c.net(x), c.net(x).mean()), net=network())
        model = ms.Model(net, metrics={"acc", "loss"}, eval_network=net, eval_indexes=[2, 1, 0])
        return model.eval(list(uneven_share())[:2])

    logits = (np.tanh(X @ W1) @ W2)[:15]
    loss = (logits[:8].mean() + logits[8:].mean()) / 2
    for got in on_ranks(run, 2, "data_parallel"):
        assert got == pytest.approx({"acc": (logits.argmax(1) == Y[:15]).mean(), "loss": loss})


def test_rank_0_alone_reads_a_sharded_loss_and_rank_1_alone_stops():
    def run():
        seen = []

        def watch(run, args):
            if get_rank() == 0:
                seen.append(args.net_outputs.asnumpy().shape)
            elif args.cur_step_num == 4:
                run.request_stop()

        net = network()
        loss = Fn(lambda c, x, y: ms.ops.ReLU().shard(((2, 1),))(x))
        model_of(net, loss).train(5, rows(8), on_step(watch))
        return seen

    assert on_ranks(run, 2)[0] == [[8, 4], [8, 4], [6, 4], [8, 4]]


def test_a_callback_may_evaluate_on_rank_0_alone():
    def run():
        found, net = [], network()
        model = model_of(net, metrics={"acc"})
        watch = on_step(lambda run, args: found.append(model.eval(rows(22))["acc"]))
        model.train(1, rows(4, 2), [watch] if get_rank() == 0 else None)
        return found, net.w1, net.w2

    found, w1, w2 = on_ranks(run, 2, "data_parallel", gradients_mean=True)[0]
    close([w1, w2], by_torch(slices(8)))
    assert len(found) == 3 and found[-1] == ((np.tanh(X @ w1) @ w2).argmax(1) == Y).mean()
    with pytest.raises(ms.ParallelError, match=r"Only the ranks \[0\] call Model.eval"):
        on_ranks(run, 2, dataset_strategy="data_parallel")


def test_a_network_trains_again_after_a_callback_has_evaluated():
    modes = []
    net = Fn(lambda c, x: modes.append(c.training) or x @ c.w, w=W1)
    model = model_of(net, metrics={"acc"})
    model.train(1, rows(11), on_step(lambda run, args: model.eval(rows(22))))
    assert modes == [True, False, True, False]


def test_full_batch_ranks_read_the_same_batches_or_fail():
    def run(data):
        np.random.seed(get_rank())
        net = network()
        model_of(net).train(2, data())
        return net.w1

    def noisy():
        return rows(8, shuffle=True).map(lambda x: x + np.random.rand(*x.shape).astype("f"))

    def loader():
        torch.manual_seed(get_rank())
        return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 8, shuffle=True)

    for data in noisy, loader:
        (want,) = on_ranks(lambda: run(data), 1, "stand_alone")  # noqa: B023
        close(on_ranks(lambda: run(data), 2), [want] * 2)  # noqa: B023
    with pytest.raises(ms.ParallelError, match="have read different batches"):
        on_ranks(lambda: run(lambda: [(X, Y), (X + get_rank(), Y)]), 2)


def test_a_distributed_sampler_is_told_the_epoch():
    data = TensorDataset(torch.tensor(X), torch.tensor(Y))
    sampler, epochs = DistributedSampler(data, 1, 0), []
    watch = on_step(lambda run, args: epochs.append(sampler.epoch))
    model_of(network()).train(3, DataLoader(data, 22, sampler=sampler), watch, initial_epoch=1)
    assert epochs == [1, 2]


def test_sink_size_makes_epochs_that_read_on():
    net, steps = network(), []
    watch = on_step(lambda run, args: steps.append((args.cur_epoch_num, args.cur_step_num)))
    model = model_of(net)
    model.train(2, rows(8), watch, dataset_sink_mode=True, sink_size=2)
    model.train(3, rows(8), watch, dataset_sink_mode=True, sink_size=2, initial_epoch=2)
    assert steps == [(1, 1), (1, 2), (2, 3), (2, 4), (3, 1), (3, 2)]
    close([net.w1, net.w2], by_torch(slices(8) * 2))


def test_a_wrapper_brings_its_options():
    def run():
        net = network()
        model = model_of(ms.parallel.auto_parallel.AutoParallel(net), metrics={"acc"})
        model.train(1, rows(4, 2))
        return net.w1, net.w2, model.eval(rows(4, 2))["acc"], net.w1.to_local().shape[1]

    for w1, w2, acc, columns in on_ranks(run, 2, "stand_alone"):
        close([w1, w2], by_torch(slices(8)))
        assert (acc, columns) == (((np.tanh(X @ w1) @ w2).argmax(1) == Y).mean(), 4)


def test_a_plain_torch_module():
    net = torch.nn.Linear(6, 4)
    before = net.weight.detach().clone()
    model = ms.Model(net, nn.CrossEntropyLoss(), nn.SGD(net.parameters(), 0.1), {"acc"})
    model.train(1, rows(8))
    assert not torch.equal(net.weight, before)
    close(model.predict(X), net(torch.tensor(X)))


def test_inferring_layouts_shards_without_a_step():
    def run():
        net = network()
        model = model_of(net)
        layouts = model.infer_train_layout(rows(4, 2))
        before = layouts["w1"][2], net.w1.to_local().shape, net.w1.asnumpy()
        model.train(1, rows(4, 2))
        return *before, net.w1, model.predict(X[get_rank() :: 2]).shape

    for listed, held, start, end, shape in on_ranks(run, 2, dataset_strategy="data_parallel"):
        assert (listed, held, shape) == ([6, 4], [6, 4], [11, 4])
        close([start, end], [W1, by_torch(slices(8))[0]])


def test_without_a_launcher_it_plans_and_warns():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=8)
    net = network()
    model = model_of(net, metrics={"acc"})
    with pytest.warns(UserWarning, match=r"only plans and trains nothing.*mstorch run -n 8"):
        model.train(1, rows(8))
    assert model.train_network.parameter_layout_dict["w1"][2] == [6, 4]
    close(net.w1, W1)
    with pytest.warns(UserWarning, match="only plans"):
        assert (model.eval(rows(8)), model.predict(X)) == ({}, None)
    net.matmul.shard(((1, 2), (1, 2)))
    with pytest.raises(ms.StrategyError), pytest.warns(UserWarning):
        model.train(1, rows(8))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m.train(0, rows(8)), ValueError, "epoch >= 1"),
        (lambda m: m.train(2, rows(8), initial_epoch=2), ValueError, "epoch >= 3"),
        (lambda m: m.train(1, rows(8), sink_size=0), ValueError, "sink_size"),
        (lambda m: m.train(1, rows(8), [print]), TypeError, "takes Callbacks"),
        (lambda m: m.train(1, []), ValueError, "no batch"),
        (lambda m: m.train(2, iter([(X, Y)])), ValueError, "no batch for epoch 2"),
        (lambda m: m.train(1, [(X, Y, Y)]), ValueError, "two columns"),
        (lambda m: m.train(1, 3), TypeError, "cannot read batches"),
        (lambda m: m.eval(rows(8)), ValueError, "some metrics"),
        (lambda m: m.infer_train_layout(rows(8)), RuntimeError, "no layouts in stand_alone"),
        (lambda m: ms.Model(network(), metrics={"acc"}), ValueError, "need a loss_fn"),
        (lambda m: ms.Model(network(), amp_level="O2"), ValueError, "without an optimizer"),
        (lambda m: model_of(network(), metrics={"best"}), KeyError, "is no metric"),
        (lambda m: model_of(network(), loss_scale=2), ValueError, "no option 'loss_scale'"),
        (lambda m: model_of(network(), boost_level="O1"), NotImplementedError, "boost_level"),
    ],
)
def test_bad_arguments_name_the_line(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(model_of(network()))
    assert "test_model.py" in str(caught.value)


@pytest.mark.slow
def test_in_real_processes(tmp_path):
    assert (
        launch(2, PROGRAMS / "model_fit.py", tmp_path).stdout.count("epoch: 2 step: 2, loss is")
        == 4
    )
