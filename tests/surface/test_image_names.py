"""Image transforms and small layers, against MindSpore 2.10's values, NumPy and torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
import mstorch.dataset as ds
from mstorch import nn
from mstorch.dataset import vision
from support import Fn, close, cut, matches, normal, same_as_one_device, whole

pytest.importorskip("PIL")

IMAGE = np.random.default_rng(0).integers(0, 256, (21, 31, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("transform", "places"),
    [
        (vision.RandomAffine((90, 90)), [(10, 21), (20, 15)]),
        (vision.RandomAffine(0, (0.1, 0.1, 0.2, 0.2)), [(8, 18), (14, 28)]),
        (vision.RandomAffine(0, shear=(30, 30)), [(4, 18), (10, 25)]),
        (vision.RandomAffine((20, 20), shear=(10, 10, 25, 25)), [(4, 18), (9, 26)]),
        (vision.Rotate(90), [(10, 9), (0, 15)]),
    ],
)
def test_two_dots_go_where_mindspore_puts_them(transform, places):
    image = np.zeros((21, 31, 3), np.uint8)
    image[4, 15], image[10, 25] = 200, 100
    assert [transform(image)[place][0] for place in places] == [200, 100]


def test_pointwise_changes_and_a_blur():
    inside = (IMAGE >= 50) & (IMAGE <= 90)
    close(vision.Solarize((50, 90))(IMAGE), np.where(inside, 255 - IMAGE, IMAGE))
    close(vision.RandomSolarize((77, 77))(IMAGE), np.where(IMAGE >= 77, 255 - IMAGE, IMAGE))
    close(vision.Posterize(3)(IMAGE), IMAGE & 224)
    close(vision.AdjustBrightness(0.7)(IMAGE), IMAGE * 0.7, atol=1)
    close(vision.Grayscale()(IMAGE), IMAGE @ [0.299, 0.587, 0.114], atol=1)
    never, always = (vision.Invert(), 0.0), (vision.RandomInvert(1.0), 1.0)
    close(vision.RandomSelectSubpolicy([[never, always]])(IMAGE), 255 - IMAGE)
    bell, padded = np.exp([-0.5, 0, -0.5]), np.pad(IMAGE, [(0, 0), (1, 1), (0, 0)], "reflect")
    want = sum(w * padded[:, i : i + 31] for i, w in enumerate(bell / bell.sum()))
    close(vision.GaussianBlur((3, 1), 1.0)(IMAGE), want, atol=0.51)


def test_erasing_fills_one_box():
    image = normal(3, 20, 30)
    erased = vision.RandomErasing(1.0, (0.2, 0.2), (1.2, 1.2), (1, 2, 3))(image)
    changed = erased != image
    assert changed.sum() == 3 * 10 * 12 and set(erased[2][changed[2]]) == {3}


@pytest.mark.parametrize(
    "mix", [vision.MixUpBatch(), vision.CutMixBatch(vision.ImageBatchFormat.NCHW)]
)
def test_a_mixed_label_has_the_shares_of_its_image(mix):
    ds.config.set_seed(3)
    levels, labels = normal(6), np.eye(6, dtype=np.int32)
    images = np.broadcast_to(levels[:, None, None, None], (6, 3, 8, 9))
    data = ds.NumpySlicesDataset((images, labels), ["x", "y"]).batch(6).map(mix, ["x", "y"])
    ((x, y),) = data.create_tuple_iterator(output_numpy=True)
    close(x.mean((1, 2, 3)), y @ levels)
    assert (y.max(1) < 1).any()


def test_padded_rows_and_batches():
    rows = ds.GeneratorDataset([np.arange(1, n) for n in (2, 4)], "x", shuffle=False)
    rows += ds.PaddedDataset([{"x": np.array([7, 8])}])
    close(
        next(iter(rows.padded_batch(3, pad_info={})))[0],
        np.array([[1, 0, 0], [1, 2, 3], [7, 8, 0]]),
    )
    batches = rows.batch(3, pad_info={"x": ([2], 9)})
    close(next(iter(batches))[0], np.array([[1, 9], [1, 2], [7, 8]]))
    assert isinstance(batches, ds.BatchDataset) and isinstance(batches.repeat(2), ds.RepeatDataset)


def uniform(*shape):
    return ms.Tensor(np.random.default_rng(shape).random(shape).astype(np.float32))


def test_image_measures_are_mindspores():
    x, small = uniform(2, 3, 15, 16), uniform(2, 3, 5, 6)
    close(nn.SSIM()(x, x**2), np.array([0.891296, 0.911603]))
    close(nn.PSNR(2.0)(small, small**2), np.array([20.234812, 20.723215]))


def test_windows_crops_and_shuffles():
    x = normal(2, 6, 7, 8)
    padded = F.pad(torch.tensor(x), (0, 1, 1, 1))
    want = F.unfold(padded, (3, 2), (1, 2), 0, (2, 3)).view(2, 6, 6, 4, 3).transpose(1, 2)
    unfold = nn.Unfold([1, 3, 2, 1], [1, 2, 3, 1], [1, 1, 2, 1], "same")
    close(unfold(ms.Tensor(x)), want.flatten(1, 2))
    close(nn.CentralCrop(0.5)(ms.Tensor(x)), x[..., 1:6, 2:6])
    close(nn.ChannelShuffle(2)(ms.Tensor(x)), x[:, [0, 3, 1, 4, 2, 5]])
    close(nn.Moments((0, 2))(ms.Tensor(x)), [x.mean((0, 2)), x.var((0, 2))])


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_a_recurrent_cell_is_torchs(name):
    ours, theirs = getattr(nn, name)(3, 4), getattr(torch.nn, name)(3, 4)
    theirs.load_state_dict({p.name: torch.tensor(whole(p)) for p in ours.get_parameters()})

    def step(cell, tensor):
        state = tensor(normal(2, 4)), tensor(normal(2, 4, seed=1))
        return cell(tensor(normal(2, 3)), state if name == "LSTMCell" else state[0])

    close(step(ours, ms.Tensor), step(theirs, torch.tensor))


@pytest.mark.parametrize("options", [{"batch_first": True}, {"kdim": 3, "add_bias_kv": True}])
def test_attention_is_torchs_on_sharded_inputs_too(options):
    theirs = torch.nn.MultiheadAttention(8, 2, **options)
    inputs = normal(4, 4, 8), normal(4, 4, options.get("kdim", 8), seed=1), normal(4, 4, 8, seed=2)
    mask = np.triu(np.ones((4, 4), bool), 1)

    def run():
        ours = nn.MultiheadAttention(8, 2, **options)
        for weight in ours.get_parameters():
            weight.set_data(ms.Tensor(whole(theirs.get_parameter(weight.name))))
        return ours(*(cut(x, 2, 1, 1) for x in inputs), attn_mask=ms.Tensor(mask))

    matches(run, theirs(*map(torch.tensor, inputs), attn_mask=torch.tensor(mask)), 2)


def test_the_layers_take_sharded_inputs():
    def construct(self, x):
        y = self.shuffle(self.block(cut(x, 2, 1, 1, 1)))
        z = self.head(self.unfold(y).mean((2, 3)))
        return self.ssim(y, y**2).sum() + self.cell(z, z).sum()

    def run():
        ms.set_seed(1)
        net = Fn(
            construct,
            block=nn.Conv2dBnAct(3, 4, 3, has_bn=True, activation="leakyrelu"),
            head=nn.DenseBnAct(16, 5, has_bn=True, activation="tanh"),
            shuffle=nn.ChannelShuffle(2),
            unfold=nn.Unfold([1, 2, 2, 1], [1, 1, 1, 1], [1, 1, 1, 1]),
            ssim=nn.SSIM(filter_size=3),
            cell=nn.GRUCell(5, 5),
        )
        return ms.value_and_grad(net)(ms.Tensor(normal(6, 3, 5, 5)))

    same_as_one_device(run, 2)
