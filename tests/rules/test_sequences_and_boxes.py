"""The operators of detectors and sequence models, on sharded batches, against plain formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import Parameter, Tensor, ops
from mstorch.ops.operations.debug_ops import noted_values
from support import Fn, close, cut, leaf, matches, normal, same_as_one_device

STEPS, STATE, CELL = normal(5, 4, 3), normal(1, 4, 2), normal(1, 4, 2, seed=1)


def everywhere(run, want):
    matches(run, want, 1, mode="stand_alone")
    matches(run, want, 2)


def weights_of(layer):
    with torch.no_grad():
        for i, weight in enumerate(layer.parameters()):
            weight.copy_(torch.from_numpy(normal(*weight.shape, seed=i)))
    return [weight.detach().numpy() for weight in layer.parameters()]


def test_lstm_with_a_flat_weight():
    layer = torch.nn.LSTM(3, 2, 2, bidirectional=True)
    flat = np.concatenate([w.ravel() for w in sorted(weights_of(layer), key=lambda w: -w.ndim)])
    h, c = normal(4, 4, 2), normal(4, 4, 2, seed=1)
    out, state = layer(leaf(STEPS), (leaf(h), leaf(c)))
    lstm = ops.LSTM(3, 2, 2, True, True, 0.0)
    everywhere(lambda: lstm(cut(STEPS, 1, 2, 1), *map(Tensor, (h, c, flat)))[:3], [out, *state])
    with pytest.raises(ValueError, match=f"needs {len(flat)} weights"):
        lstm(*map(Tensor, (STEPS, h, c, flat[1:])))


def test_dynamic_rnn_and_gru():
    lstm, gru = torch.nn.LSTM(3, 2), torch.nn.GRU(3, 2)
    w_ih, w_hh, b_ih, b_hh = weights_of(lstm)
    order, forget = [0, 1, 4, 5, 2, 3, 6, 7], np.float32([0, 0, 1, 1, 0, 0, 0, 0])
    w, b = np.concatenate([w_ih, w_hh], 1)[order].T, (b_ih + b_hh - forget)[order]
    of_gru = [weight.T for weight in weights_of(gru)]

    def run():
        x, h = cut(STEPS, 1, 2, 1), Tensor(STATE)
        y, _, c, *_ = ops.DynamicRNN(forget_bias=1.0)(
            x, Tensor(w), Tensor(b), None, h, Tensor(CELL)
        )
        return y, c[-1:], ops.DynamicGRUV2()(x, *map(Tensor, of_gru), None, h[0])[0]

    y, (_, c) = lstm(leaf(STEPS), (leaf(STATE), leaf(CELL)))
    everywhere(run, [y, c, gru(leaf(STEPS), leaf(STATE))[0]])
    with pytest.raises(NotImplementedError, match="only cell_clip=-1"):
        ops.DynamicRNN(cell_clip=3.0)


def test_ctc_loss_with_padded_labels():
    labels, lengths = np.int32([[0, 0], [1, 2], [1, 0], [2, 2]]), np.int32([5, 2, 4, 3])
    places, factors = np.argwhere(np.ones((4, 2))), normal(4)

    def loss_of(x, lengths=lengths, **options):
        return ops.CTCLoss(**options)(x, Tensor(places), Tensor(labels.ravel()), Tensor(lengths))

    def run():
        x = cut(STEPS, 1, 2, 1)
        return *loss_of(x), ms.grad(lambda x: (loss_of(x)[0] * Tensor(factors)).sum())(x)

    x = leaf(STEPS)
    sizes = map(torch.tensor, (labels, lengths, [2, 1, 2, 0]))
    loss = F.ctc_loss(x.log_softmax(-1), *sizes, blank=2, reduction="none")
    (grad,) = torch.autograd.grad(loss.sum(), x)
    everywhere(run, [loss, grad, grad.numpy() * factors[:, None]])
    short = np.int32([5, 2, 1, 3])
    loss, grad = loss_of(Tensor(STEPS), short, ignore_longer_outputs_than_inputs=True)
    assert loss[2] == 0 == abs(grad[:, 2]).sum()
    with pytest.raises(ValueError, match="more labels than steps"):
        loss_of(Tensor(STEPS), short)


def test_reverse_sequence():
    lengths, want = [2, 5, 0, 3], STEPS.copy()
    for row, n in enumerate(lengths):
        want[:n, row] = STEPS[:n, row][::-1]
    everywhere(lambda: ops.ReverseSequence(0, 1)(cut(STEPS, 1, 2, 1), Tensor(lengths)), want)
    everywhere(lambda: cut(STEPS, 2, 1, 1).reverse_sequence(lengths, 0, 1), want)


CORNERS = abs(normal(12, 2)) * 4
BOXES = np.concatenate([CORNERS, CORNERS + 3 + abs(normal(12, 2, seed=1)), normal(12, 1)], 1)


def test_suppression_is_greedy_by_score():
    def overlap(a, b):
        common = (np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        return common / (sum((box[2:4] - box[:2]).prod() for box in (a, b)) - common)

    boxes, stays = BOXES[np.argsort(-BOXES[:, 4])], []
    for box in boxes:
        stays.append(all(overlap(box, other) <= 0.2 for other, s in zip(boxes, stays) if s))
    assert 2 < sum(stays) < 10
    everywhere(
        lambda: ops.NMSWithMask(0.2)(cut(BOXES, 2, 1)), [boxes, np.arange(12), np.array(stays)]
    )


def test_decoding_undoes_encoding_within_the_image():
    def run():
        anchors, scaling = cut(BOXES[:, :4], 2, 1), ((0.0, 0.1, 0.0, 0.2), (0.5, 0.5, 2.0, 2.0))
        deltas = ops.BoundingBoxEncode(*scaling)(anchors, Tensor(BOXES[::-1, :4].copy()))
        return ops.bounding_box_decode(anchors, deltas, (7, 9), *scaling)

    everywhere(run, np.minimum(BOXES[::-1, :4], [9, 7, 9, 7]))


PICTURES = normal(2, 8, 4, 6)


def test_blocks_and_pooling_indices():
    def run():
        x = cut(PICTURES, 2, 1, 1, 1)
        spread = ops.DepthToSpace(2)(x)
        values, indices = ops.MaxPoolWithArgmax(3, 1, "same")(x)
        close(x.reshape(2, -1).gather_elements(1, indices.reshape(2, -1)), values.reshape(2, -1))
        return spread[:, :, 1::2, ::2], ops.SpaceToDepth(2)(spread), values

    everywhere(run, [PICTURES[:, 4:6], PICTURES, F.max_pool2d(leaf(PICTURES), 3, 1, 1)])


def test_deformable_convolution_moves_and_weights_its_taps():
    weight, factors = normal(4, 4, 2, 3), normal(2, 1, 3, 4)
    shifts = np.full((2, 12, 3, 4), 0.5, np.float32), np.full((2, 12, 3, 4), -1, np.float32)
    offsets = Tensor(np.concatenate([*shifts, np.tile(factors, (1, 12, 1, 1))], 1))

    def run():
        options = {"groups": 2, "deformable_groups": 2}
        geometry = (2, 3), (1, 1, 1, 1), (0, 0, 0, 0)
        x = cut(PICTURES, 2, 1, 1, 1)
        return ops.deformable_conv2d(x, Tensor(weight), offsets, *geometry, **options)

    padded = F.pad(leaf(PICTURES), (0, 1, 1, -1))
    moved = (padded[..., 1:] + padded[..., :-1]) / 2
    everywhere(run, F.conv2d(moved, leaf(weight), groups=2) * leaf(factors))


def test_small_functions():
    def run():
        s, u, v = ops.svd(cut(STEPS, 2, 1, 1))
        dot = ops.batch_dot(cut(PICTURES, 2, 1, 1, 1), Tensor(normal(2, 3, 4)), (2, 2))
        return (u * s[:, None]) @ v.mT, dot, ops.DiagPart()(cut(normal(2, 3, 2, 3), 2, 1, 1, 1))

    dot = np.einsum("nchw,nkh->ncwk", PICTURES, normal(2, 3, 4))
    everywhere(run, [STEPS, dot, np.einsum("ijij->ij", normal(2, 3, 2, 3))])
    assert sorted(ops.Randperm(5)(Tensor([3])).tolist()) == [-1, -1, 0, 1, 2]
    assert ops.ScalarCast()(2.7, ms.int32) == 2
    cast = ops.mixed_precision_cast(ms.float16, (Tensor(STEPS), Tensor([1])))
    assert [t.dtype for t in cast] == [ms.float16, ms.int64]
    assert isinstance(ms.float16, ms.dtype.Float) and not isinstance(ms.int8, ms.dtype.Float)


@pytest.mark.parametrize("norm", [None, 0.0, 2.0])
def test_float32_state_beside_a_half_precision_weight_stays_wide(norm):
    weight, grad = normal(4).astype(np.float16), (normal(4, seed=1) * 1e-4).astype(np.float16)
    w, m, v = (Parameter(x, "p") for x in (weight, np.zeros(4, "f"), np.zeros(4, "f")))
    args = w, m, v, 0.1, 0.9, 0.95, 1e-8, 0.5, Tensor(grad)
    ops.AdamWeightDecay()(*args) if norm is None else ops.FusedCastAdamWeightDecay()(*args, norm)
    g = grad.astype("f") / (norm or 1)
    assert (w.dtype, v.dtype) == (ms.float16, ms.float32)
    close(v, 0.05 * g * g, atol=0)
    close(w, weight - 0.1 * (0.1 * g / (np.sqrt(0.05 * g * g) + 1e-8) + 0.5 * weight), 2e-3)


def test_adam_that_returns_its_step():
    def state():
        return Parameter(normal(4), "m"), Parameter(normal(4) ** 2, "v")

    w, rest = (
        Parameter(normal(4, seed=1), "w"),
        (0.8, 0.9, 0.1, 0.9, 0.99, 1e-6, Tensor(STEPS[0, :, 0])),
    )
    close(w + ops.AdamNoUpdateParam()(*state(), *rest), ops.Adam()(w, *state(), *rest)[0])


def test_summary_operators_note_whole_values():
    def run():
        Fn(lambda _, x: ops.TensorSummary()("x", cut(x, 1, 2, 1) * 2))(Tensor(STEPS))
        ((kind, name, value),) = noted_values()
        assert (kind, name, noted_values()) == ("tensor", "x", [])
        return value

    same_as_one_device(run, 2)
