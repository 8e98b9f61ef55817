"""Operators on bounding boxes, and crops of images that may be sharded along any dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import accumulator, constant
from ..._runtime.dispatch import LocalContext, Operand, Rule, Sample, declare, example, require
from ..._sharding.layout import block_of
from ..._sharding.signature import Mismatch, Signature, parse
from ..arguments import place_of
from .windows import hollow

Taps = tuple[Tensor, Tensor]  # positions and weights, by box, result and tap


def _signature(text: str, tensors: tuple[Operand, ...], fixed: str, **new: Any) -> Signature:
    """The digits in `fixed` are factors that stay replicated, and have that size."""
    signature = parse(text, [t.shape for t in tensors], replicated=fixed, **new)
    for i, (part, tensor) in enumerate(zip(text.split("->")[0].split(","), tensors)):
        last = part.split()[-1]
        if last.isdigit() and tensor.shape[-1] != int(last):
            raise Mismatch(f"The last dimension of input {i} must have size {last}.")
    return signature


def _extents(boxes: Tensor) -> Tensor:
    """Widths and heights. A box includes the pixels at both of its ends."""
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise RuntimeError("a box is four numbers")
    return boxes[:, 2:] - boxes[:, :2] + 1


def overlaps(anchors: Tensor, truths: Tensor, union: bool) -> Tensor:
    """Each pair's common area, over their union or else over the truth's area."""
    total, other = _extents(truths).prod(1)[:, None], _extents(anchors).prod(1)
    low = torch.maximum(anchors[:, :2], truths[:, None, :2])
    high = torch.minimum(anchors[:, 2:], truths[:, None, 2:])
    common = (high - low + 1).clamp(min=0).prod(2)
    return common / ((total + other - common if union else total) + 1e-10)


def encode_boxes(anchors: Tensor, truths: Tensor, means: Any, deviations: Any) -> Tensor:
    """How far each truth's centre and size are from its anchor's."""
    if anchors.shape != truths.shape:
        raise RuntimeError("every anchor needs its truth")
    sizes, moves = _extents(anchors), truths - anchors
    shifts, scales = (moves[:, :2] + moves[:, 2:]) / 2 / sizes, (_extents(truths) / sizes).log()
    deltas = torch.cat([shifts, scales], 1)
    centre, spread = (constant(c, deltas.device, deltas.dtype) for c in (means, deviations))
    return (deltas - centre) / spread


def decode_boxes(
    anchors: Tensor, deltas: Tensor, means: Any, deviations: Any, image: Any, widest: float
) -> Tensor:
    """The inverse of `encode_boxes`, with log scales up to `widest` and corners in the image."""
    if anchors.shape != deltas.shape:
        raise RuntimeError("every anchor needs its deltas")
    corner = (image[1], image[0]) * 2
    centre, spread, last = (
        constant(c, deltas.device, deltas.dtype) for c in (means, deviations, corner)
    )
    deltas, sizes = deltas * spread + centre, _extents(anchors)
    middles = (anchors[:, :2] + anchors[:, 2:]) / 2 + sizes * deltas[:, :2]
    halves = (sizes * deltas[:, 2:].clamp(-widest, widest).exp() - 1) / 2
    return torch.cat([middles - halves, middles + halves], 1).clamp(min=0).minimum(last)


def suppress_boxes(boxes: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Greedy non-maximum suppression. Every box may depend on every other, so it has no rule."""
    boxes = boxes.detach()[boxes[:, 4].argsort(descending=True, stable=True)]
    low, high = boxes[:, :4].to(accumulator(boxes.dtype)).split(2, 1)
    common = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0).prod(-1)
    areas = (high - low).prod(-1)
    hides = (common / (areas[:, None] + areas - common) > threshold).triu(1)
    stays = hides.new_ones(len(boxes))
    # Each round decides at least the next box, and in practice a few rounds decide all.
    while not boxes.is_meta and not torch.equal(stays, then := ~hides[stays].any(0)):
        stays = then
    return boxes, torch.arange(len(boxes), dtype=torch.int32, device=boxes.device), stays


def valid_boxes(boxes: Tensor, image: Tensor) -> Tensor:
    """Whether each box lies in an image of this height, width and scale."""
    if boxes.shape[1:] != (4,) or image.shape != (3,):
        raise RuntimeError("a box is four numbers and an image three")
    limits = image[:2].flip(0) * image[2] - 1
    return ((boxes[:, :2] >= 0) & (boxes[:, 2:] <= limits)).all(1)


_BOXES = Sample("n 4", "unit")

declare(
    [overlaps],
    Rule(
        lambda a, b, _: _signature("n 4, m 4 -> m n", (a, b), "4"),
        [example(overlaps, _BOXES, Sample("m 4", "unit"), True)],
    ),
)
declare(
    [encode_boxes],
    Rule(
        lambda a, b, *_: _signature("n 4, n 4 -> n 4", (a, b), "4"),
        [example(encode_boxes, _BOXES, _BOXES, (0, 1, 0, 2), (1, 2, 3, 4))],
        ignores_floats=True,
    ),
)
declare(
    [decode_boxes],
    Rule(
        lambda a, b, *_: _signature("n 4, n 4 -> n 4", (a, b), "4"),
        [example(decode_boxes, _BOXES, _BOXES, (0, 1, 0, 0), (1, 2, 1, 1), (4, 3), 0.7)],
        ignores_floats=True,
    ),
)
declare(
    [valid_boxes],
    Rule(
        lambda a, b: _signature("n 4, 3 -> n", (a, b), "3 4"),
        [example(valid_boxes, _BOXES, Sample("3", "positive"))],
    ),
)


def _around(places: Tensor, length: int) -> Taps:
    """The two pixels between which each place lies."""
    places = places.clamp(0, length - 1)
    low = places.detach().floor()
    index = torch.stack([low, low + 1], -1).long().clamp(0, length - 1)
    return index, torch.stack([1 - (places - low), places - low], -1)


def _sampled(images: Tensor, origin: Any, ids: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """This rank's term of each crop: the taps that fall into its part of the images.

    Both have channels last, and `origin` is where that part begins.
    """
    (ys, y_weights), (xs, x_weights) = rows, columns
    shape = (len(ids), ys.shape[1], xs.shape[1], images.shape[3])
    if not images.numel() or 0 in shape:
        return hollow(shape, y_weights.dtype, images, y_weights, x_weights)
    wanted = ids[:, None, None, None, None], ys[..., None, None], xs[:, None, None]
    index, here = [], ids.new_ones((), dtype=torch.bool)
    for at, start, length in zip(wanted, origin, images.shape):
        here = here & (at >= start) & (at < start + length)
        index.append((at - start).clamp(0, length - 1))
    picked = images[tuple(index)].to(y_weights.dtype).where(here[..., None], 0)
    weights = y_weights[..., None, None] * x_weights[:, None, None]
    return (picked * weights[..., None]).sum((2, 4))


def _global_extent(ctx: LocalContext | None, images: Tensor, ids: Tensor) -> tuple[Any, Any]:
    """The shape of all the images, and where this rank's part begins. Checks the ids."""
    box, shape = place_of(ctx, images)
    rank = ctx.rank if ctx and ctx.axes(["r"]) else None
    valid = (ids >= 0) & (ids < shape[0])
    require(rank, ids, valid, f"is not one of the {shape[0]} images.", sync=False)
    return shape, [span.start for span in box]


def _roi_align(
    ctx: LocalContext | None, features: Tensor, rois: Tensor, size: Any, scale: float, *options: int
) -> Tensor:
    (samples, end), ids = options, rois[:, 0].long()
    if features.ndim != 4 or rois.shape[1:] != (5,):
        raise RuntimeError("a region is an image's number and four coordinates")
    shape, origin = _global_extent(ctx, features, ids)
    corners, taps = rois.detach().to(accumulator(features.dtype)), []
    for column, count, length in zip((2, 1), size, shape[2:]):
        start = corners[:, column, None] * scale
        extent = (corners[:, column + 2, None] + end) * scale - start
        steps = torch.arange(count * samples, device=rois.device, dtype=start.dtype) + 0.5
        places = start + (extent if end else extent.clamp(min=1)) * steps / (count * samples)
        index, weights = _around(places, length)
        weights = weights * ((places >= -1) & (places <= length))[..., None] / samples
        taps.append([t.reshape(len(ids), count, 2 * samples) for t in (index, weights)])
    out = _sampled(features.movedim(1, -1), (origin[0], *origin[2:]), ids, *taps)  # type: ignore[arg-type]
    return out.movedim(-1, 1).to(features.dtype).contiguous()


def roi_align(features: Tensor, rois: Tensor, size: Any, scale: float, *options: int) -> Tensor:
    """The options are the samples along each side of a bin, and what is added to a region's end."""
    return _roi_align(None, features, rois, size, scale, *options)


def _crop_taps(low: Tensor, high: Tensor, count: int, length: int, method: str) -> Any:
    """The taps along one side, and whether each result lies inside the image."""
    steps = torch.arange(count, device=low.device, dtype=low.dtype)
    if method == "bilinear_v2":  # Whole pixels are cropped, and then resized.
        first = (low * length).trunc()
        extent = ((high * length).trunc() - first + 1).clamp(min=1)
        within = ((steps + 0.5) * extent / count - 0.5).clamp(min=0).minimum(extent - 1)
        return _around(first + within, length), torch.ones_like(within, dtype=torch.bool)
    shares = steps / (count - 1) if count > 1 else steps + 0.5
    places = (low * (1 - shares) + high * shares) * (length - 1)
    inside = (places >= 0) & (places <= length - 1)
    index, weights = _around((places + 0.5).floor() if method == "nearest" else places, length)
    return (index, weights * inside[..., None]), inside


def _crop_and_resize(
    ctx: LocalContext | None, images: Tensor, boxes: Tensor, ids: Tensor, size: Any, *options: Any
) -> Tensor:
    method, outside = options
    if images.ndim != 4 or boxes.shape != (*ids.shape, 4):
        raise RuntimeError("every box is four numbers, and needs its image's number")
    shape, origin = _global_extent(ctx, images, ids)
    dtype = torch.float64 if images.dtype == torch.float64 else torch.float32
    top, left, bottom, right = boxes.to(dtype)[:, :, None].unbind(1)
    rows, in_y = _crop_taps(top, bottom, size[0], shape[1], method)
    columns, in_x = _crop_taps(left, right, size[1], shape[2], method)
    out = _sampled(images, origin, ids.long(), rows, columns)
    if ctx and block_of(ctx.layouts.outputs[0].partial, ctx.rank.index):
        outside = 0.0  # One term of the sum supplies it.
    return out.where((in_y[:, :, None] & in_x[:, None])[..., None], outside)


def crop_and_resize(images: Tensor, boxes: Tensor, ids: Tensor, size: Any, *options: Any) -> Tensor:
    """The options are the method, and the value outside the image."""
    return _crop_and_resize(None, images, boxes, ids, size, *options)


declare(
    [roi_align],
    Rule(
        lambda x, rois, size, *_: _signature(
            "n c h w, r 5 -> r c y x", (x, rois), "5", y=size[0], x=size[1]
        ),
        [example(roi_align, Sample("2 c h w"), Sample("r 5", "weights"), (2, 3), 2.0, 2, 1)],
        _roi_align,
        always_local=True,
        ignores_floats=True,
    ),
)
declare(
    [crop_and_resize],
    Rule(
        lambda x, boxes, ids, size, *_: _signature(
            "n h w c, r 4, r -> r y x c", (x, boxes, ids), "4", y=size[0], x=size[1]
        ),
        [
            example(
                crop_and_resize,
                Sample("n h w 2"),
                Sample("r 4", "positive"),
                Sample("r", "index n"),
                (3, 2),
                "bilinear",
                0.5,
            )
        ],
        _crop_and_resize,
        always_local=True,
        ignores_floats=True,
    ),
)
