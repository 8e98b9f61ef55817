"""Training as libraries such as mindformers write it: their own loss, step, optimizer and saver."""

import copy
import io
import sys

import numpy as np
import pytest
import torch

import mstorch as ms
import mstorch.dataset as ds
from mstorch import Parameter, ParameterTuple, Tensor, boost, nn, ops, train
from mstorch._importers import IMPORTS_MINDSPORE
from mstorch.common.initializer import initializer
from mstorch.nn.wrap import loss_scale
from mstorch.nn.wrap.cell_wrapper import _MicroBatch, _VirtualDatasetCell
from mstorch.train.callback import _CallbackManager, _InternalCallbackParam
from mstorch.train.serialization import _update_param
from support import close, leaf, matches, normal
from surface.test_model import on_step

X, W1, W2 = normal(8, 4), normal(4, 6), normal(6, 4)
LABELS = np.eye(4, dtype=np.float32)[np.random.default_rng(0).integers(0, 4, 8)]
RATE, DECAY, LIMIT = 0.1, 0.2, 0.3


class OwnLoss(nn.Cell):
    def __init__(self, repeats):
        super().__init__()
        self.repeat_loss = repeats

    def construct(self, logits, labels):
        return -(ops.log_softmax(logits, -1) * labels).sum(-1)

    def bprop(self, logits, labels, out, dout):
        return (ops.softmax(logits, -1) - labels) * dout[:, None] * self.repeat_loss, None


class Net(nn.Cell):
    def __init__(self, dp=1, mp=1):
        super().__init__()
        self.w1, self.w2, self.loss = Parameter(W1), Parameter(W2), OwnLoss(mp)
        self.first = ops.MatMul().shard(((dp, 1), (1, mp)))
        self.second = ops.MatMul().shard(((dp, mp), (mp, 1)))

    def construct(self, x, labels):
        hidden = ops.tanh(self.first(self.cast(x, ms.float32), self.w1))
        return self.loss(self.second(hidden, self.w2), labels).mean()


update = ops.MultitypeFuncGraph("update")


@update.register("Tensor", "Tensor", "Tensor", "Tensor", "Tensor", "Bool")
def _(rate, decay, weight, velocity, grad, decays):
    ops.assign(velocity, 0.5 * velocity + grad + (decay * weight if decays else 0))
    return ops.assign_sub(weight, rate * velocity)


class OwnOptimizer(nn.Optimizer):
    def __init__(self, groups):
        super().__init__(RATE, groups)
        state = []
        for weight in self.parameters:
            state.append(Parameter(initializer("zeros", weight.shape, ms.float32)))
            state[-1].param_info = weight.param_info.clone()
            state[-1].name = f"velocity.{state[-1].name}"
            state[-1].requires_aggr = weight.requires_aggr and not weight.is_param_ps
        self.velocity = ParameterTuple(state)

    def construct(self, grads):
        lists = self.weight_decay, self._parameters, self.velocity, grads, self.decay_flags
        return self.map_reverse(ops.partial(update, self.get_lr()), *lists)


class OwnStep(nn.TrainOneStepWithLossScaleCell):
    """With parts, it reads the gradients from where MindSpore's compiler sums them."""

    def __init__(self, network, optimizer, parts):
        super().__init__(network, optimizer, nn.DynamicLossScaleUpdateCell(64, 2, 2))
        self.parts, self.accu_grads = parts, self.weights.clone("accu_grads", "zeros")

    def construct(self, *inputs):
        loss = self.network(*inputs)
        status, scale = self.start_overflow_check(loss, self.scale_sense)
        grads = self.grad(self.network, self.weights)(*inputs, scale / self.parts)
        if self.parts > 1:
            unscale = ops.partial(loss_scale.grad_scale, scale)
            grads = self.hyper_map(unscale, grads, self.accu_grads)
        else:
            grads = self.hyper_map(ops.partial(loss_scale._grad_scale, scale), grads)
        norm = ops.sqrt(ops.addn([self.reduce_sum(ops.square(grad)) for grad in grads]))
        if not self.process_loss_scale(self.get_overflow_status(status, grads)):
            self.optimizer(tuple(grad * (LIMIT / norm) for grad in grads))
        return loss / self.parts, norm


class OwnParts(nn.Cell):
    def __init__(self, network, count):
        super().__init__(auto_prefix=False)
        self.network, self.part = network, _MicroBatch(count)

    def construct(self, *inputs):
        return sum(self.network(*self.part(i, *inputs)) for i in range(self.part.micro_size))


def plain_loss(w1, w2, rows=slice(None)):
    logits = torch.tanh(torch.tensor(X[rows]) @ w1) @ w2
    return torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS[rows]))


def plain_steps():
    weights, seen = [leaf(W1), leaf(W2)], []
    groups = [{"params": weights[:1], "weight_decay": DECAY}, {"params": weights[1:]}]
    optimizer = torch.optim.SGD(groups, RATE, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := plain_loss(*weights)).backward()
        seen.append([loss, torch.nn.utils.clip_grad_norm_(weights, LIMIT)])
        optimizer.step()
    return seen, weights


def library_steps(dp, mp, parts, wrapper=nn.GradAccumulationCell):
    net = Net(dp, mp)
    groups = [{"params": [net.w1], "weight_decay": DECAY}, {"params": [net.w2]}]
    wrapped = _VirtualDatasetCell(wrapper(net, parts) if parts > 1 else net)
    step = OwnStep(wrapped, OwnOptimizer(groups), parts)
    seen = [step(Tensor(X), Tensor(LABELS)) for _ in range(3)]
    assert [p.name for p in step.optimizer.velocity] == ["velocity.w1", "velocity.w2"]
    for state in (step.optimizer.velocity, *[step.accu_grads] * (parts > 1)):
        assert state[0].to_local().shape[1] <= 6 // mp
    return seen, [net.w1, net.w2]


@pytest.mark.parametrize(
    ("dp", "mp", "parts", "zero"),
    [(1, 2, 1, False), (2, 2, 1, True), (2, 2, 2, False), (2, 1, 4, True), (1, 1, 2, False)],
)
def test_losses_and_gradient_norms_are_one_devices(dp, mp, parts, zero):
    options = {"parallel_optimizer_config": {"parallel_optimizer_threshold": 0}}
    options["enable_parallel_optimizer"] = zero
    matches(lambda: library_steps(dp, mp, parts), plain_steps(), dp * mp, **options)


def test_a_librarys_own_micro_batches_fill_the_accumulators_too():
    matches(lambda: library_steps(2, 1, 2, OwnParts), plain_steps(), 2)


def batches(size=8):
    return ds.NumpySlicesDataset((X, LABELS), shuffle=False).batch(size)


@pytest.mark.parametrize(
    ("wrapper", "scale", "times"),
    [(nn.GradAccumulationCell, 1, 1), (nn.GradAccumulationCell, 8, 1), (nn.PipelineCell, 1, 2)],
)
def test_model_divides_accumulated_gradients(wrapper, scale, times):
    def run():
        net = Net(2)
        manager = ms.FixedLossScaleManager(scale, False) if scale > 1 else None
        optimizer = nn.SGD(net.trainable_params(), RATE, loss_scale=float(scale))
        parts = _VirtualDatasetCell(wrapper(net, 2))
        ms.Model(parts, optimizer=optimizer, loss_scale_manager=manager).train(1, batches())
        return net.trainable_params()

    weights = [leaf(W1), leaf(W2)]
    plain_loss(*weights).backward()
    matches(run, [weight - times * RATE * weight.grad for weight in weights], 2)


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_a_listed_weight_that_is_frozen_later_trains_in_graph_mode(mode):
    def run():
        ms.set_context(mode=mode)
        net = Net(2)
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), RATE))
        net.w1.requires_grad = False
        step(Tensor(X), Tensor(LABELS))
        assert not net.w1.requires_grad
        return net.w1

    plain_loss(w1 := leaf(W1), leaf(W2)).backward()
    matches(run, w1 - RATE * w1.grad * (mode == ms.GRAPH_MODE), 2)


def test_boost_updates_with_the_mean_of_several_steps():
    def run():
        net = Net(1, 2)
        accumulate = boost.GradientAccumulation(2, nn.SGD(net.trainable_params(), RATE))
        for x, labels in [*ms.DatasetHelper(batches(4), False)] * 2:
            accumulate(*ms.value_and_grad(net, None, net.trainable_params())(x, labels))
        return net.trainable_params()

    weights = [leaf(W1), leaf(W2)]
    for _ in range(2):
        grads = torch.autograd.grad(plain_loss(*weights), weights)
        weights = [weight - RATE * grad for weight, grad in zip(weights, grads)]
    matches(run, weights, 2)


@pytest.mark.parametrize("sink_size", [-1, 3])
def test_model_starts_at_the_data_sets_init_step(sink_size):
    data, seen = batches(2), []
    data.set_init_step(6)
    note = on_step(lambda _, args: seen.append(args.train_dataset_element[0]))
    ms.Model(Net()).train(2, data, note, sink_size > 0, sink_size)
    close(seen, [X[2 * i : 2 * i + 2] for i in (2, 3, 0, 1, 2, 3)])


@pytest.mark.parametrize("sinks", [False, True])
def test_in_sink_mode_a_programs_callbacks_find_the_step_one_level_down(
    monkeypatch, tmp_path, sinks
):
    monkeypatch.setitem(sys.modules, "mindspore", ms)
    net, seen = Net(), []
    step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), RATE))
    note, saver = (
        on_step(lambda _, args: seen.append(args.train_network)),
        train.ModelCheckpoint("a", tmp_path),
    )
    ms.Model(step).train(1, batches(), [note, saver], sinks)
    assert seen[0].network is (step if sinks else net) and seen[0].optimizer is step.optimizer
    assert ms.load_param_into_net(seen[0], ms.load_checkpoint(saver.latest_ckpt_file_name))[0] == []


def test_a_helper_with_a_sink_size_reads_on():
    helper = ms.DatasetHelper(batches(2), sink_size=3)
    close([x for _ in "ab" for x, _ in helper], np.split(np.concatenate([X, X[:4]]), 6))


class OwnSaver(train.ModelCheckpoint):
    def _save_ckpt(self, args, force_to_save=False):
        is_new = args.cur_step_num != self._last_triggered_step
        if is_new and self._check_save_ckpt(args, force_to_save):
            self._manager.update_ckpoint_filelist(self._directory, self._prefix)
            if self._manager.ckpoint_num >= self._config.keep_checkpoint_max:
                self._manager.remove_oldest_ckpoint_file()
            self._last_triggered_step = args.cur_step_num
            self._append_dict["step_num"] = self._append_step_num + args.cur_step_num
            self._latest_ckpt_file_name = f"{self._directory}/own-{args.cur_step_num}.ckpt"
            ms.save_checkpoint(
                args.train_network, self._latest_ckpt_file_name, append_dict=self._append_dict
            )


def test_a_subclass_of_model_checkpoint_saves_in_its_own_way(tmp_path):
    config = train.CheckpointConfig(3, keep_checkpoint_max=2, append_info=[{"step_num": 10}])
    saver = OwnSaver("own", tmp_path, config)
    ms.Model(Net()).train(1, batches(1), saver)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["own-6.ckpt", "own-8.ckpt"]
    saved, net = ms.load_checkpoint(saver.latest_ckpt_file_name), Net()
    assert saved["step_num"] == 18
    _update_param(net.w1, saved["w1"] * 2)
    close(net.w1, W1 * 2)
    with pytest.raises(ValueError, match="shape"):
        _update_param(net.w1, saved["w2"])


def test_a_loop_of_the_users_drives_callbacks_through_a_manager(tmp_path):
    args = _InternalCallbackParam(train_network=Net(), batch_num=2, cur_epoch_num=1, cur_step_num=1)
    with _CallbackManager([train.ModelCheckpoint("a", tmp_path)]) as manager:
        manager.begin(run := train.RunContext(args))
        manager.step_end(run)
    assert [path.name for path in tmp_path.iterdir()] == ["a-1_1.ckpt"]


def test_what_a_program_notes_on_a_parameter_is_not_copied():
    weight, state = Parameter(W1, "w", parallel_optimizer=False), Parameter(W1, requires_grad=False)
    state.param_info = weight.param_info.clone()
    weight.param_info.cloned_obj = [state]
    assert (state.name, state.requires_grad, state.parallel_optimizer) == ("w", True, False)
    assert weight.param_info.cloned_obj[0] is state
    torch.save(weight, file := io.BytesIO())
    for twin in (copy.deepcopy(weight), torch.load(io.BytesIO(file.getvalue()))):
        assert not hasattr(twin.param_info, "cloned_obj")


def test_the_members_that_every_cell_has_give_way_to_its_own():
    net, other = nn.Cell(), nn.Cell()
    assert net.phase == "train" and net.cast is net.cast is not other.cast
    net.cast, net.phase = nn.ReLU(), Parameter(W1)
    other.register_buffer("phase", torch.zeros(1))
    assert net._cells == {"cast": net.cast} and net._params["phase"] is net.phase


def test_groups_with_rates_of_their_own_show_one_for_each_weight():
    net = Net()
    optimizer = nn.Adam([{"params": [net.w1], "lr": [0.5, 0.25]}, {"params": [net.w2]}], 0.125)
    rates = eval("optimizer.learning_rate", {IMPORTS_MINDSPORE: True, "optimizer": optimizer})
    assert isinstance(rates, nn.CellList) and optimizer.learning_rate == 0.125
    close([rate(Tensor([1])) for rate in rates], [np.float32([0.25]), np.float32([0.125])])
