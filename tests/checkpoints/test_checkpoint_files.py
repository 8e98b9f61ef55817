"""MindSpore's `.ckpt` and `.safetensors` files."""

import errno
import gc
import os
import pickle
import tracemalloc
import warnings
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import nn, ops
from mstorch._runtime.state import current
from mstorch.checkpoint import CheckpointError, _ckpt, _disk, _live, _stored
from mstorch.communication import get_rank
from mstorch.train.serialization import load_checkpoint, load_param_into_net, save_checkpoint
from support import SAMPLES, Fn, close, kinds, normal, on_ranks

FORMATS = pytest.mark.parametrize("format", ["ckpt", "safetensors"])
DTYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 bool complex64"


class Net(nn.Cell):
    def __init__(self, strategy=None, width=7):
        super().__init__()
        self.w = ms.Parameter(ms.common.initializer.initializer("normal", (5, width)))
        self.head = nn.Dense(width, 3)
        self.matmul = ops.MatMul().shard(strategy) if strategy else ops.MatMul()

    def construct(self, x):
        return self.head(self.matmul(x, self.w))


def built(strategy=None, seed=0, run=True):
    ms.set_seed(seed)
    net = Net(strategy)
    if run:
        net(ms.Tensor(normal(4, 5)))
    return net


def values(net):
    return [p.asnumpy() for p in net.get_parameters()]


@FORMATS
def test_every_type_and_shape_comes_back(tmp_path, format, monkeypatch):
    monkeypatch.setattr(_ckpt, "_MOST_BYTES", 10)
    monkeypatch.setattr(_stored, "BLOCK", 16)
    data = torch.tensor(normal(3, 4) * 9).abs()
    saved = {name: data.to(getattr(torch, name)) for name in DTYPES.split()}
    saved |= {"scalar": data[0, 0], "none": data[0, :0], "no rows": data[:0], "é.T": data.T}
    extra = {"epoch": 3, "lr": 0.5, "done": True, "note": "naïve", "blank": ""}
    save_checkpoint(saved, tmp_path / "a", append_dict=extra, format=format, crc_check=True)
    got = load_checkpoint(tmp_path / f"a.{format}", format=format, crc_check=True)
    for name, tensor in saved.items():
        assert got[name].name == name
        torch.testing.assert_close(got[name].to_local().detach(), tensor, rtol=0, atol=0)
    assert {k: got[k] if isinstance(got[k], str) else got[k].item() for k in extra} == extra
    assert [got[k].dtype for k in ("epoch", "lr", "done")] == [ms.int64, ms.float32, ms.bool_]


@FORMATS
def test_a_file_of_mindspore_is_read(format):
    got = load_checkpoint(SAMPLES / f"mindspore.{format}", crc_check=True)
    assert got["w"].asnumpy().tolist() == [[0, 1, 2], [3, 4, 5]] and got["w"].dtype == ms.float16
    assert got["epoch"].shape == () and got["epoch"].item() == 7


def test_a_ckpt_file_has_the_bytes_that_mindspore_writes(tmp_path):
    w = ms.Parameter(np.arange(6, dtype=np.float16).reshape(2, 3), "w")
    save_checkpoint([w], tmp_path / "a", append_dict={"epoch": 7, "note": "hi"}, crc_check=True)
    assert (tmp_path / "a.ckpt").read_bytes() == (SAMPLES / "mindspore.ckpt").read_bytes()


@FORMATS
def test_a_damaged_file_does_not_stay_open(tmp_path, monkeypatch, format):
    """Only so many files are held open, and garbage would take the place of those in use."""
    path = tmp_path / f"a.{format}"
    save_checkpoint({"w": torch.tensor(normal(2, 3))}, path)
    path.write_bytes(path.read_bytes()[:-3])
    monkeypatch.setattr(_disk, "_open", weakref.WeakSet())
    gc.disable()
    try:
        with suppress(CheckpointError):
            load_checkpoint(path)
            pytest.fail("it was read")
        assert not _disk._open
    finally:
        gc.enable()


@FORMATS
def test_damage_is_named(tmp_path, format):
    path = tmp_path / f"a.{format}"
    save_checkpoint({"w": torch.tensor(normal(2, 3))}, path)
    good = path.read_bytes()
    for size in range(len(good)):
        path.write_bytes(good[:size])
        with pytest.raises(CheckpointError, match=path.name):
            load_checkpoint(path)
    for at in range(len(good) - 24):
        for byte in (0, 1, 8, 0x2D, 0xFF):
            path.write_bytes(good[:at] + bytes([byte]) + good[at + 1 :])
            try:
                (got,) = load_checkpoint(path).values()
            except CheckpointError as error:
                assert path.name in str(error)
            else:
                close(got, normal(2, 3))
    save_checkpoint({"w": torch.tensor(normal(20, 30))}, path, crc_check=True)
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="CRC"):
        load_checkpoint(path, crc_check=True)


@FORMATS
def test_false_lengths_and_pickles_do_nothing(tmp_path, format):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    header = b'{"w":{"dtype":"U8","shape":[4000000000],"data_offsets":[0,4000000000]}}'
    files = [pickle.dumps(Marks()), b"\n\xff\xff\xff\xff\x0fabc", b"\0\0\0\5\0\0\0\0{}"]
    tracemalloc.start()
    for data in [*files, len(header).to_bytes(8, "little") + header]:
        (tmp_path / f"a.{format}").write_bytes(data)
        with pytest.raises(CheckpointError, match="truncated or corrupt"):
            load_checkpoint(tmp_path / f"a.{format}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and not (tmp_path / "ran").exists()


def test_names_prefixes_and_types(tmp_path):
    source, path = built(), tmp_path / "a.ckpt"
    save_checkpoint(source, path, choice_func=lambda name: name != "head.bias")
    assert list(load_checkpoint(path, specify_prefix="head")) == ["head.weight"]
    assert list(load_checkpoint(path, filter_prefix=["head"])) == ["w"]
    net, given = built(seed=1), load_checkpoint(path)
    with pytest.warns(UserWarning, match="head.bias"):
        assert load_param_into_net(net, {**given, "x": "y"}) == (["head.bias"], ["x"])
    close(values(net)[:2], values(source)[:2], 0, 0)
    wide = {f"model.{k}": v.double() for k, v in built(seed=2).parameters_dict().items()}
    with pytest.warns(UserWarning, match="prefix 'model.'"):
        assert load_param_into_net(net, wide)[0] == []
    for bad, strict in ((net.head.bias.double(), True), (ms.Tensor(normal(4)), False)):
        with pytest.raises(RuntimeError, match=r"head\.bias .*test_checkpoint_files.py"):
            load_param_into_net(net, {**given, "head.bias": bad}, strict)
    close(values(net), values(built(seed=2)), 0, 0)
    with pytest.raises(NotImplementedError, match="encrypted"):
        save_checkpoint(net, path, enc_key=b"k" * 16)


def test_a_plain_module_keeps_its_buffers(tmp_path):
    nets = [torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)) for _ in "ab"]
    nets[0](torch.tensor(normal(5, 3)))
    save_checkpoint(nets[0], tmp_path / "a.safetensors")
    load_checkpoint(tmp_path / "a.safetensors", nets[1])
    torch.testing.assert_close(nets[1].state_dict(), nets[0].state_dict())


@FORMATS
@pytest.mark.parametrize("run", [True, False])
def test_sharded_nets_save_and_load_global_values(tmp_path, format, run):
    path = tmp_path / f"a.{format}"
    on_ranks(lambda: save_checkpoint(built(((1, 4), (4, 1))), path), 4)
    assert os.listdir(tmp_path) == [path.name]

    def load():
        net = built(((1, 1), (1, 3)), 1, run)
        load_checkpoint(path, net)
        return net(ms.Tensor(normal(4, 5))), values(net)

    for got in on_ranks(load, 3):
        close(got, [built()(ms.Tensor(normal(4, 5))), values(built())])


def test_a_rank_reads_only_its_shard_even_if_the_file_is_replaced(tmp_path, monkeypatch):
    table, path, read = normal(1024, 512), tmp_path / "a.ckpt", []
    assert table.nbytes >= _live._WORTH_DEFERRING
    save_checkpoint({"w": table}, path)
    read_into = _disk.FileReader.read_into
    monkeypatch.setattr(_disk, "_open", weakref.WeakSet())  # Earlier tests' files count to a limit.

    def counted(source, out, start):
        read.append(len(out))
        read_into(source, out, start)

    def run():
        lazy = ms.Parameter(ms.common.initializer.initializer("normal", table.shape))
        net = Fn(lambda self: ops.Neg().shard(((4, 1),))(self.w), w=lazy)
        load_checkpoint(path, net)
        current().transport.all_gather_object("all have opened it")
        save_checkpoint({"w": table[:1]}, path)
        net()
        return net.w

    monkeypatch.setattr(_disk.FileReader, "read_into", counted)
    for got in on_ranks(run, 4):
        close(got, table, 0, 0)
    assert sum(read) < 1.01 * table.nbytes


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "data_parallel"])
def test_what_only_rank_0_loads_is_compared_like_any_value(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(_live, "_WORTH_DEFERRING", 0)
    save_checkpoint(built(), tmp_path / "a.ckpt")

    def run():
        net = built(seed=1, run=False)
        if get_rank() == 0:
            load_checkpoint(tmp_path / "a.ckpt", net)
        nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.0))(ms.Tensor(normal(4, 5)))
        return values(net)

    options = {"parameter_broadcast": True, "dataset_strategy": "data_parallel"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*full_batch")
        close(on_ranks(run, 2, mode, **options), [values(built())] * 2, 0, 0)


def test_one_rank_may_save_what_is_not_sharded(tmp_path):
    def run():
        net = built(run=False)
        with ms.record() as plan:
            if get_rank() == 0:
                save_checkpoint(net, tmp_path / "a.ckpt")
        return kinds(plan)

    assert on_ranks(run, 2, "data_parallel") == on_ranks(run, 2) == [[], []]
    close(list(load_checkpoint(tmp_path / "a.ckpt").values()), values(built()), 0, 0)


def test_a_full_disk_fails_on_all_ranks_and_keeps_the_old_file(tmp_path, monkeypatch):
    save_checkpoint(built(seed=1), tmp_path / "a.ckpt")

    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    def run():
        with pytest.raises((OSError, CheckpointError), match="No space"):
            save_checkpoint(built(((1, 2), (2, 1))), tmp_path / "a.ckpt")

    monkeypatch.setattr(_ckpt, "write", full)
    on_ranks(run, 2)
    assert os.listdir(tmp_path) == ["a.ckpt"]
    close(list(load_checkpoint(tmp_path / "a.ckpt").values()), values(built(seed=1)), 0, 0)


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_the_newer_float8_types_of_safetensors(tmp_path, name):
    library, path = pytest.importorskip("safetensors.torch"), tmp_path / "a.safetensors"
    values = torch.tensor(normal(3, 4)).abs().to(getattr(torch, name))
    library.save_file({"w": values}, path)
    loaded = load_checkpoint(path, format="safetensors")
    assert loaded["w"].dtype == values.dtype
    close(loaded["w"].float(), values.float(), 0, 0)
    save_checkpoint(loaded, path, format="safetensors")
    close(library.load_file(path)["w"].float(), values.float(), 0, 0)


def test_int4_loads_as_its_bytes_and_an_unknown_type_is_not_called_corrupt(tmp_path):
    path, packed = tmp_path / "a.ckpt", torch.tensor(normal(3, 4) * 40).to(torch.int8)
    save_checkpoint({"q": packed}, path)
    path.write_bytes(path.read_bytes().replace(b"Int8", b"Int4"))  # as MindSpore 2.10 writes it
    close(load_checkpoint(path)["q"], packed, 0, 0)
    path.write_bytes(path.read_bytes().replace(b"Int4", b"Int3"))
    with pytest.raises(CheckpointError, match="holds q as 'Int3', a type that mstorch cannot read"):
        load_checkpoint(path)


def test_a_ckpt_that_mindspore_could_not_read_is_named(tmp_path):
    with pytest.warns(UserWarning, match="complex tensor z.*MindSpore does not"):
        save_checkpoint({"z": torch.randn(3, dtype=torch.complex64)}, tmp_path / "a.ckpt")
