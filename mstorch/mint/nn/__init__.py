"""torch's layers as Cells. They take torch's arguments, less `device` and the deprecated ones."""

from torch import nn as _torch

from ..._missing import explain_missing
from ...nn.cell import Cell as _Cell
from . import _bases, functional

__all__ = [
    "ELU", "GELU", "GLU", "SELU", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "BCELoss",
    "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "ConstantPad1d",
    "ConstantPad2d", "ConstantPad3d", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d",
    "CosineEmbeddingLoss", "CrossEntropyLoss", "Dropout", "Dropout2d", "Embedding", "Flatten",
    "Fold", "GroupNorm", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity",
    "KLDivLoss", "L1Loss", "LayerNorm", "Linear", "LogSigmoid", "LogSoftmax", "MSELoss",
    "MaxPool2d", "MaxUnpool2d", "Mish", "NLLLoss", "PReLU", "PixelShuffle", "ReLU", "ReLU6",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d",
    "ReplicationPad3d", "SiLU", "Sigmoid", "SmoothL1Loss", "SoftMarginLoss", "Softmax",
    "Softshrink", "SyncBatchNorm", "Tanh", "Threshold", "Unfold", "Upsample",
    "UpsamplingBilinear2d", "UpsamplingNearest2d", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
    "functional",
]  # fmt: skip


class AdaptiveAvgPool1d(_bases.Layer, _torch.AdaptiveAvgPool1d, _Cell):
    """`torch.nn.AdaptiveAvgPool1d`."""


class AdaptiveAvgPool2d(_bases.Layer, _torch.AdaptiveAvgPool2d, _Cell):
    """`torch.nn.AdaptiveAvgPool2d`."""


class AdaptiveAvgPool3d(_bases.Layer, _torch.AdaptiveAvgPool3d, _Cell):
    """`torch.nn.AdaptiveAvgPool3d`."""


class AdaptiveMaxPool1d(_bases.Layer, _torch.AdaptiveMaxPool1d, _Cell):
    """`torch.nn.AdaptiveMaxPool1d`."""


class AdaptiveMaxPool2d(_bases.Layer, _torch.AdaptiveMaxPool2d, _Cell):
    """`torch.nn.AdaptiveMaxPool2d`."""


class AvgPool1d(_bases.Layer, _torch.AvgPool1d, _Cell):
    """`torch.nn.AvgPool1d`."""


class AvgPool2d(_bases.Layer, _torch.AvgPool2d, _Cell):
    """`torch.nn.AvgPool2d`."""


class AvgPool3d(_bases.Layer, _torch.AvgPool3d, _Cell):
    """`torch.nn.AvgPool3d`."""


class BCELoss(_bases.Layer, _torch.BCELoss, _Cell):
    """`torch.nn.BCELoss`."""


class BCEWithLogitsLoss(_bases.Layer, _torch.BCEWithLogitsLoss, _Cell):
    """`torch.nn.BCEWithLogitsLoss`."""


class BatchNorm1d(_bases.Tracking, _torch.BatchNorm1d, _Cell):
    """`torch.nn.BatchNorm1d`."""


class BatchNorm2d(_bases.Tracking, _torch.BatchNorm2d, _Cell):
    """`torch.nn.BatchNorm2d`."""


class BatchNorm3d(_bases.Tracking, _torch.BatchNorm3d, _Cell):
    """`torch.nn.BatchNorm3d`."""


class ConstantPad1d(_bases.Layer, _torch.ConstantPad1d, _Cell):
    """`torch.nn.ConstantPad1d`."""


class ConstantPad2d(_bases.Layer, _torch.ConstantPad2d, _Cell):
    """`torch.nn.ConstantPad2d`."""


class ConstantPad3d(_bases.Layer, _torch.ConstantPad3d, _Cell):
    """`torch.nn.ConstantPad3d`."""


class Conv1d(_bases.Weighted, _torch.Conv1d, _Cell):
    """`torch.nn.Conv1d`."""


class Conv2d(_bases.Weighted, _torch.Conv2d, _Cell):
    """`torch.nn.Conv2d`."""


class Conv3d(_bases.Weighted, _torch.Conv3d, _Cell):
    """`torch.nn.Conv3d`."""


class ConvTranspose2d(_bases.Weighted, _torch.ConvTranspose2d, _Cell):
    """`torch.nn.ConvTranspose2d`."""


class CosineEmbeddingLoss(_bases.Layer, _torch.CosineEmbeddingLoss, _Cell):
    """`torch.nn.CosineEmbeddingLoss`."""


class CrossEntropyLoss(_bases.Labelled, _torch.CrossEntropyLoss, _Cell):
    """`torch.nn.CrossEntropyLoss`."""


class Dropout(_bases.Layer, _torch.Dropout, _Cell):
    """`torch.nn.Dropout`."""


class Dropout2d(_bases.Layer, _torch.Dropout2d, _Cell):
    """`torch.nn.Dropout2d`."""


class ELU(_bases.Layer, _torch.ELU, _Cell):
    """`torch.nn.ELU`."""


class Embedding(_bases.Table, _torch.Embedding, _Cell):
    """`torch.nn.Embedding`."""


class Flatten(_bases.Layer, _torch.Flatten, _Cell):
    """`torch.nn.Flatten`."""


class Fold(_bases.Layer, _torch.Fold, _Cell):
    """`torch.nn.Fold`."""


class GELU(_bases.Layer, _torch.GELU, _Cell):
    """`torch.nn.GELU`."""


class GLU(_bases.Layer, _torch.GLU, _Cell):
    """`torch.nn.GLU`."""


class GroupNorm(_bases.Layer, _torch.GroupNorm, _Cell):
    """`torch.nn.GroupNorm`."""


class Hardshrink(_bases.Layer, _torch.Hardshrink, _Cell):
    """`torch.nn.Hardshrink`."""


class Hardsigmoid(_bases.Layer, _torch.Hardsigmoid, _Cell):
    """`torch.nn.Hardsigmoid`."""


class Hardswish(_bases.Layer, _torch.Hardswish, _Cell):
    """`torch.nn.Hardswish`."""


class Hardtanh(_bases.Layer, _torch.Hardtanh, _Cell):
    """`torch.nn.Hardtanh`."""


class Identity(_bases.Layer, _torch.Identity, _Cell):
    """`torch.nn.Identity`."""


class KLDivLoss(_bases.Layer, _torch.KLDivLoss, _Cell):
    """`torch.nn.KLDivLoss`."""


class L1Loss(_bases.Layer, _torch.L1Loss, _Cell):
    """`torch.nn.L1Loss`."""


class LayerNorm(_bases.Layer, _torch.LayerNorm, _Cell):
    """`torch.nn.LayerNorm`."""


class Linear(_bases.WithInits, _torch.Linear, _Cell):
    """`torch.nn.Linear`, which also takes `weight_init` and `bias_init`."""


class LogSigmoid(_bases.Layer, _torch.LogSigmoid, _Cell):
    """`torch.nn.LogSigmoid`."""


class LogSoftmax(_bases.Layer, _torch.LogSoftmax, _Cell):
    """`torch.nn.LogSoftmax`."""


class MSELoss(_bases.Layer, _torch.MSELoss, _Cell):
    """`torch.nn.MSELoss`."""


class MaxPool2d(_bases.Layer, _torch.MaxPool2d, _Cell):
    """`torch.nn.MaxPool2d`."""


class MaxUnpool2d(_bases.Layer, _torch.MaxUnpool2d, _Cell):
    """`torch.nn.MaxUnpool2d`."""


class Mish(_bases.Layer, _torch.Mish, _Cell):
    """`torch.nn.Mish`."""


class NLLLoss(_bases.Labelled, _torch.NLLLoss, _Cell):
    """`torch.nn.NLLLoss`."""


class PReLU(_bases.Sloped, _torch.PReLU, _Cell):
    """`torch.nn.PReLU`."""


class PixelShuffle(_bases.Layer, _torch.PixelShuffle, _Cell):
    """`torch.nn.PixelShuffle`."""


class ReLU(_bases.Layer, _torch.ReLU, _Cell):
    """`torch.nn.ReLU`."""


class ReLU6(_bases.Layer, _torch.ReLU6, _Cell):
    """`torch.nn.ReLU6`."""


class ReflectionPad1d(_bases.Layer, _torch.ReflectionPad1d, _Cell):
    """`torch.nn.ReflectionPad1d`."""


class ReflectionPad2d(_bases.Layer, _torch.ReflectionPad2d, _Cell):
    """`torch.nn.ReflectionPad2d`."""


class ReflectionPad3d(_bases.Layer, _torch.ReflectionPad3d, _Cell):
    """`torch.nn.ReflectionPad3d`."""


class ReplicationPad1d(_bases.Layer, _torch.ReplicationPad1d, _Cell):
    """`torch.nn.ReplicationPad1d`."""


class ReplicationPad2d(_bases.Layer, _torch.ReplicationPad2d, _Cell):
    """`torch.nn.ReplicationPad2d`."""


class ReplicationPad3d(_bases.Layer, _torch.ReplicationPad3d, _Cell):
    """`torch.nn.ReplicationPad3d`."""


class SELU(_bases.Layer, _torch.SELU, _Cell):
    """`torch.nn.SELU`."""


class SiLU(_bases.Layer, _torch.SiLU, _Cell):
    """`torch.nn.SiLU`."""


class Sigmoid(_bases.Layer, _torch.Sigmoid, _Cell):
    """`torch.nn.Sigmoid`."""


class SmoothL1Loss(_bases.Layer, _torch.SmoothL1Loss, _Cell):
    """`torch.nn.SmoothL1Loss`."""


class SoftMarginLoss(_bases.Layer, _torch.SoftMarginLoss, _Cell):
    """`torch.nn.SoftMarginLoss`."""


class Softmax(_bases.Layer, _torch.Softmax, _Cell):
    """`torch.nn.Softmax`."""


class Softshrink(_bases.Layer, _torch.Softshrink, _Cell):
    """`torch.nn.Softshrink`."""


class SyncBatchNorm(_bases.Synchronised, _torch.BatchNorm1d, _Cell):
    """Batch normalisation over the batches of all ranks, or of the group `process_group`."""


class Tanh(_bases.Layer, _torch.Tanh, _Cell):
    """`torch.nn.Tanh`."""


class Threshold(_bases.Layer, _torch.Threshold, _Cell):
    """`torch.nn.Threshold`."""


class Unfold(_bases.Layer, _torch.Unfold, _Cell):
    """`torch.nn.Unfold`."""


class Upsample(_bases.Layer, _torch.Upsample, _Cell):
    """`torch.nn.Upsample`."""


class UpsamplingBilinear2d(_bases.Layer, _torch.UpsamplingBilinear2d, _Cell):
    """`torch.nn.UpsamplingBilinear2d`."""


class UpsamplingNearest2d(_bases.Layer, _torch.UpsamplingNearest2d, _Cell):
    """`torch.nn.UpsamplingNearest2d`."""


class ZeroPad1d(_bases.Layer, _torch.ZeroPad1d, _Cell):
    """`torch.nn.ZeroPad1d`."""


class ZeroPad2d(_bases.Layer, _torch.ZeroPad2d, _Cell):
    """`torch.nn.ZeroPad2d`."""


class ZeroPad3d(_bases.Layer, _torch.ZeroPad3d, _Cell):
    """`torch.nn.ZeroPad3d`."""


explain_missing(__name__)
