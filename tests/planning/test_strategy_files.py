"""Saving strategies, loading them, and refusing files that make no sense."""

import json

import pytest

import mstorch as ms
from mstorch import nn, ops
from mstorch._planning import strategy_file
from mstorch._sharding.layout import Layout
from support import SAMPLES, Fn, close, normal, on_ranks

SAMPLE = SAMPLES / "strategies_v1.json"
COLUMNS, ROWS, BOTH = ((1, 1), (1, 4)), ((1, 4), (4, 1)), ((2, 1), (1, 2))


def forward(self, x):
    return self.second(ops.relu(self.first(x, self.a)), self.b).sum()


def network(first=None, second=None, body=forward, width=10):
    operators = {"first": ops.MatMul().shard(first), "second": ops.MatMul().shard(second)}
    return Fn(body, a=normal(8, width), b=normal(width, 6), **operators)


def training(net):
    return nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9))


def loaded(net, path=SAMPLE, mode="semi_auto_parallel", devices=4):
    ms.set_auto_parallel_context(
        parallel_mode=mode, device_num=devices, strategy_ckpt_config={"load_file": path}
    )
    return ms.explain(net, ms.Tensor(normal(4, 8)))


def weights(plan):
    return [op.inputs[1] for op in plan.ops if op.name == "MatMul"]


def test_compile_writes_the_sample(tmp_path):
    path = tmp_path / "new folder" / "strategy.ckpt"
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel", device_num=4, strategy_ckpt_save_file=str(path)
    )
    step, x = training(network(COLUMNS, BOTH)), ms.Tensor(normal(4, 8))
    ms.explain(step, x)
    assert ms.verify(step, x) and not path.exists()
    step.compile(x)
    got, want = strategy_file.read(path), strategy_file.read(SAMPLE)
    assert got.parameters.items() >= want.parameters.items()
    assert [op.choice for op in got.operators.values()] == [
        op.choice for op in want.operators.values()
    ]
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_the_sample_has_exact_layouts():
    sample, columns = strategy_file.read(SAMPLE), Layout.from_counts((8, 10), (1, 4), 4)
    assert sample.device_num == 4 and columns.cuts[1].bounds == (0, 3, 6, 9, 10)
    assert sample.parameters["a"] is sample.parameters["moments.a"] is columns
    assert sample.layout_of("accum.a", (8, 10)) is columns
    assert sample.layout_of("accum.a", (1,)) is sample.layout_of("c") is None


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "auto_parallel"])
def test_shard_wins_over_the_file_and_the_file_over_the_rest(mode):
    assert weights(loaded(network(), mode=mode)) == ["f32[8, 10/4]", "f32[10, 6/2]"]
    plan = loaded(network(second=ROWS), mode=mode)
    assert weights(plan) == ["f32[8, 10/4]", "f32[10/4, 6]"]
    assert [tensor.layout.counts for tensor in plan.parameters] == [(1, 4), (4, 1)]


def test_a_changed_net_finds_its_operators_by_their_parameters():
    def body(self, x):
        return self.second(self.first(self.first(x, x.t()), self.first(x, self.a)), self.b)

    assert weights(loaded(network(body=body)))[1::2] == ["f32[8, 10/4]", "f32[10, 6/2]"]


def test_ranks_save_after_the_first_call_and_load_again(tmp_path):
    def run(*strategies):
        net = network(*strategies)
        step = training(net)
        losses = [step(ms.Tensor(normal(4, 8))) for _ in range(2)]
        nn.ReLU()(losses[0])  # Another net must not wipe the file.
        return [losses, [net.a, net.b]], {"a": net.a.sharding, "b": net.b.sharding}

    path = tmp_path / "plan.json"
    ((want, _),) = on_ranks(run, 1, "stand_alone")
    sharded = {"parallel_optimizer_threshold": 0}
    (_, layouts), *_ = on_ranks(
        lambda: run(COLUMNS, BOTH),
        4,
        strategy_ckpt_config={"save_file": path},
        enable_parallel_optimizer=True,
        parallel_optimizer_config=sharded,
    )
    saved = strategy_file.read(path).parameters
    assert saved["b"] is saved["moments.b"] is layouts["b"] and layouts["b"].in_use
    for got, again in on_ranks(run, 4, strategy_ckpt_load_file=str(path)):
        close(got, want)
        assert again == layouts


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    path = tmp_path / "plan.json"
    path.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert strategy_file.read(path) == strategy_file.read(SAMPLE)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format"], "other", "mstorch did not write it"),
        (["version"], 2, "version 2, and this mstorch reads 1"),
        (["device_num"], "4", "positive integer"),
        (["operators"], [], 'no object "operators"'),
        (["parameters", "a"], 3, "'a' among its parameters, \"shape\" is missing"),
        (["parameters", "a", "shape"], [8, 10.5], "10.5 in place of a count"),
        (["parameters", "a", "bounds"], [[0, 8], [0, 6, 3, 9, 10]], "do not split 10 into 4"),
        (["parameters", "a", "axes"], [[], [[2, 4]]], "axis of 4 devices"),
        (["parameters", "a", "axes"], [[[1, 2]], [[1, 4]]], "overlap"),
        (["parameters", "a", "axes"], [[]], "an item for each dimension"),
        (["operators", "a/matmul/0", "strategy"], [[4, 1], [1, 1]], "Change both"),
        (["operators", "matmul"], {}, "parameter/function/count"),
    ],
)
def test_a_malformed_file_is_refused(tmp_path, keys, value, message):
    data = inner = json.loads(SAMPLE.read_text())
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = value
    (tmp_path / "bad.json").write_text(json.dumps(data))
    with pytest.raises(ms.StrategyError, match=f"bad.json, read at test_strategy.*{message}"):
        loaded(network(), tmp_path / "bad.json")


@pytest.mark.parametrize("content", [b"", b"\x08\x01\x12\xff\xfe", SAMPLE.read_bytes()[:200]])
def test_what_is_not_json_is_refused_on_every_rank(tmp_path, content):
    def run():
        with pytest.raises(ms.StrategyError, match="is not JSON"):
            network()(ms.Tensor(normal(4, 8)))
        return True

    (tmp_path / "bad.ckpt").write_bytes(content)
    assert on_ranks(run, 2, strategy_ckpt_load_file=str(tmp_path / "bad.ckpt")) == [True, True]


def test_a_file_for_something_else_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.json"):
        loaded(network(), tmp_path / "none.json")
    with pytest.raises(ms.StrategyError, match="is for 4 devices, and this call has 8"):
        loaded(network(), devices=8)
    with pytest.raises(ms.StrategyError, match=r"there a has shape \(8, 10\), and here \(8, 12\)"):
        loaded(network(width=12))
    with pytest.warns(UserWarning, match="names none of this net's parameters"):
        loaded(Fn(lambda self, x: x @ self.c, c=normal(8, 8)))


def test_a_strategy_for_inputs_of_other_dimensions_is_reported():
    net = network()
    loaded(net)
    with pytest.warns(UserWarning, match=r"strategies_v1.json has for .* does not fit") as told:
        ms.explain(net, ms.Tensor(normal(2, 4, 8)))
    assert "matmul at test_strategy_files.py" in str(told[0].message)


def test_an_entry_whose_inputs_contradict_each_other_is_warned_of(tmp_path, recwarn):
    loaded(network())
    assert not recwarn
    content = json.loads(SAMPLE.read_text())
    entry = {"strategy": [[1, 4], [1, 1]], "axes": [[[], [[1, 4]]], [[], []]]}
    content["operators"]["a/matmul/0"] = entry
    (tmp_path / "s.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="s.json has for .* does not fit"):
        loaded(network(), tmp_path / "s.json")
