"""Names that real programs use beside the documented API."""

import json
import logging
import sys
import types

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, log, nn, ops, train
from mstorch._missing import explain_missing
from mstorch.common import initializer
from mstorch.dataset import vision
from mstorch.parallel import _utils
from mstorch.parallel._auto_parallel_context import auto_parallel_context
from mstorch.profiler import Profiler
from mstorch.train.train_thor import ConvertNetUtils
from support import close, cut, leaf, matches, normal, on_ranks

X = normal(4, 5, 3)


@pytest.mark.parametrize(
    ("name", "options"), [("LSTM", {}), ("GRU", {}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"})]
)
@pytest.mark.parametrize("lengths", [None, [2, 4, 1, 3]])
@pytest.mark.parametrize("first", [False, True])
def test_recurrent_layers_are_torch_s_under_the_same_names(name, options, lengths, first):
    options = {"num_layers": 2, "batch_first": first, "bidirectional": first, **options}
    plain, given = (
        getattr(torch.nn, name)(3, 2, bias=first, **options),
        X if first else X.swapaxes(0, 1),
    )
    x, rnn = leaf(given), torch.nn.utils.rnn
    out, state = plain(rnn.pack_padded_sequence(x, lengths, first, False) if lengths else x)
    out = rnn.pad_packed_sequence(out, first, total_length=5)[0] if lengths else out
    out.sin().sum().backward()

    def run():
        net = getattr(nn, name)(3, 2, has_bias=first, **options).set_train()
        net.load_state_dict(plain.state_dict())
        rows = cut(given, 1 + first, 2 - first, 1)
        got, last = net(rows, None, lengths and Tensor(lengths))
        got.sin().sum().backward()
        return got, last, [getattr(net, key).grad for key, _ in plain.named_parameters()]

    matches(run, [out, state, [weight.grad for weight in plain.parameters()]], 2)


def test_small_layers():
    images, b = normal(2, 3, 4, 5), normal(6, 3)
    resized = torch.nn.functional.interpolate(torch.tensor(images), (8, 10), mode="bilinear")
    close(nn.ResizeBilinear(True)(Tensor(images), scale_factor=2), resized)
    close(nn.MatMul(transpose_x2=True)(Tensor(X), Tensor(b)), X @ b.T)
    close(nn.wrap.cell_wrapper._VirtualDatasetCell(nn.MatMul())(Tensor(X), Tensor(b.T)), X @ b.T)
    close(ops.tuple_to_array(ops.functional.make_range(3)), np.arange(3))


@pytest.mark.parametrize("value", [2.0, np.inf, np.nan])
def test_float_status_sees_every_shard(value):
    x = X.copy()
    x[3, 1, 1] = value
    matches(lambda: ops.FloatStatus()(cut(x, 2, 1, 1)), np.float32([value != 2]), 2)


@pytest.mark.parametrize("use", [ConvertNetUtils, ms.train.FlopsUtilizationCollector, nn.thor])
def test_a_name_that_only_imports_raises_when_it_is_used(use):
    with pytest.raises(NotImplementedError, match=r"at test_program_names\.py:\d+"):
        use()


def test_the_context_by_its_private_names():
    context = auto_parallel_context()
    assert not context.get_device_num_is_set() and not _utils._is_in_auto_parallel_mode()
    context.set_device_num(8), context.set_parallel_mode("auto_parallel")
    context.set_all_reduce_fusion_split_indices([3, 7], "hccl_world_groupsum1")
    assert context.get_device_num_is_set() and _utils._is_in_auto_parallel_mode()
    assert (_utils._get_device_num(), context.get_all_reduce_fusion_config()) == (8, [3, 7])
    with pytest.raises(AttributeError, match="get_nothing is not implemented"):
        context.get_nothing()


def test_an_initializer_of_the_user_s_with_mindspore_s_helpers():
    class Own(initializer.Initializer):
        def _initialize(self, arr):
            fan = initializer._calculate_correct_fan(arr.shape, "fan_out")
            initializer._assignment(arr, X * initializer._calculate_gain("relu") / fan)

    close(initializer.initializer(Own(), X.shape), X * 2**0.5 / 12)


def test_the_logger_names_the_caller_and_hides_information(monkeypatch):
    records = []
    monkeypatch.setattr(logging.getLogger("mstorch").handlers[0], "emit", records.append)
    log.info("hidden"), log.warning("%d steps", 3)
    assert [(r.filename, r.getMessage()) for r in records] == [("test_program_names.py", "3 steps")]
    assert log.get_level() == "2"


def test_the_profiler_records_between_start_and_analyse(tmp_path):
    with pytest.warns(UserWarning, match="ignores is_detail"):
        profiler = Profiler(tmp_path, start_profile=False, is_detail=True)
    Tensor(X).sin()
    profiler.start()
    Tensor(X).cos()
    profiler.analyse()
    events = json.loads((tmp_path / "profiler" / "rank_0_0.json").read_text())["traceEvents"]
    assert {"aten::sin", "aten::cos"} & {event["name"] for event in events} == {"aten::cos"}


def read_back(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return events.EventAccumulator(str(folder)).Reload()


def test_tensorboard_reads_a_summary_of_sharded_values(tmp_path):
    pytest.importorskip("tensorboard")

    def run():
        with ms.SummaryRecord(tmp_path / str(ms.communication.get_rank())) as record:
            record.add_value("scalar", "sum", cut(X, 2, 1, 1).sum())
            record.add_value("tensor", "x", cut(X, 2, 1, 1))
            record.add_value("image", "picture", Tensor(abs(X[:, None])))
            record.record(7)
            with pytest.raises(ValueError, match=r"x of shape \(4, 5, 3\) is no scalar"):
                record.add_value("scalar", "x", Tensor(X))

    on_ranks(run, 2)
    found = read_back(tmp_path / "1")
    assert [(e.step, e.value) for e in found.Scalars("sum")] == [(7, pytest.approx(X.sum(), 1e-4))]
    assert found.Histograms("x")[0].histogram_value.num == X.size and found.Images("picture")


def test_the_collector_records_losses_and_metrics(tmp_path):
    pytest.importorskip("tensorboard")
    net, losses = nn.Dense(3, 3), []
    model = ms.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params()), {"mae"})
    note = train.LambdaCallback(
        on_train_step_end=lambda run: losses.append(float(run.original_args().net_outputs))
    )
    data, collector = [(x, -x) for x in X], ms.SummaryCollector(tmp_path, collect_freq=3)
    model.train(2, data, [collector, note])
    metrics = model.eval(data, collector)
    found = read_back(tmp_path)
    assert [(e.step, e.value) for e in found.Scalars("loss/auto")] == [
        (step, pytest.approx(losses[step - 1])) for step in (1, 3, 6)
    ]
    assert found.Scalars("eval/mae")[0].value == pytest.approx(metrics["mae"])


IMAGE = np.random.default_rng(0).integers(20, 200, (6, 8, 3)).astype(np.uint8)
GREY = np.repeat(IMAGE @ [[0.299], [0.587], [0.114]], 3, 2)
LOW, HIGH = IMAGE.min((0, 1)), IMAGE.max((0, 1))
AT_MOST = (IMAGE[:, :, None, None] >= IMAGE).sum((2, 3)) - (IMAGE == LOW).sum((0, 1))


@pytest.mark.parametrize(
    ("transform", "want"),
    [
        (vision.Invert(), 255 - IMAGE),
        (vision.AutoContrast(), (IMAGE - LOW) * 255.0 / (HIGH - LOW)),
        (vision.Equalize(), AT_MOST * 255 / AT_MOST.max((0, 1))),
        (vision.RandomGrayscale(1), GREY),
        (vision.RandomGrayscale(0), IMAGE),
        (vision.RandomColor((0.25, 0.25)), 0.75 * GREY + 0.25 * IMAGE),
        (vision.RandomSharpness((1, 1)), IMAGE),
        (vision.RandomPosterize(3), IMAGE & 0b11100000),
        (vision.RandomRotation((90, 90), expand=True), np.rot90(IMAGE)),
    ],
)
def test_transforms_through_pillow(transform, want):
    pytest.importorskip("PIL")
    close(transform(IMAGE), want, 0, 1.5)
    with pytest.raises(ValueError, match="image of uint8"):
        transform(IMAGE / 255)


def test_private_checks_of_arguments():
    check = ms._checkparam
    assert check.Validator.check_float_range(0.0, 0.0, 1.0, check.Rel.INC_LEFT, "p") == 0
    assert check.check_positive_int(np.int64(2)) == check.check_number("n", 2, 0, check.GT, "F")
    typed = check.args_type_check(n=int, size=int)(lambda n, **others: n)
    assert typed(None, size=1, other="") is None
    for error, call in [
        (ValueError, lambda: check.check_float_range(1.0, 0.0, 1.0, check.INC_LEFT)),
        (ValueError, lambda: check.check_positive_float(np.inf)),
        (ValueError, lambda: check.check_non_negative_int(-1)),
        (ValueError, lambda: check.check_string("c", ["a", "b"])),
        (TypeError, lambda: check.check_positive_int(True)),
        (TypeError, lambda: check.check_value_type("x", 1, [float, str])),
        (TypeError, lambda: check.check_subclass("dtype", ms.bool_, ms.number_type, "F")),
        (TypeError, lambda: typed("1")),
        (TypeError, lambda: typed(1, size="1")),
    ]:
        with pytest.raises(error, match=r"test_program_names\.py:\d+"):
            call()


def test_dir_lists_the_names_that_load_on_first_use():
    module = types.ModuleType("lazy")
    module.__all__ = ["Late"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "lazy", module)
        explain_missing("lazy", lambda name: 1)
    assert "Late" in dir(module)


def test_functions_that_only_import_raise_when_they_are_called():
    ms.set_ps_context(enable_ps=False)
    for call in (ms.export, ms.connect_network_with_dataset, ms.set_ps_context):
        with pytest.raises(NotImplementedError, match=r"test_program_names\.py:\d+"):
            call(enable_ps=True)
