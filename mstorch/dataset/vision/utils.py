"""The modes of the image transforms."""

from enum import Enum, IntEnum

__all__ = ["Border", "ImageBatchFormat", "Inter", "SliceMode"]


class Inter(IntEnum):
    """How a resize interpolates. ANTIALIAS and PILCUBIC need Pillow."""

    NEAREST = 0
    ANTIALIAS = 1
    BILINEAR = LINEAR = 2
    BICUBIC = CUBIC = 3
    AREA = 4
    PILCUBIC = 5


class Border(str, Enum):
    """What padding is filled with. The modes are those of `numpy.pad`."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"


class SliceMode(IntEnum):
    """Whether SlicePatches pads an image that does not divide evenly, or drops the remainder."""

    PAD = 0
    DROP = 1


class ImageBatchFormat(IntEnum):
    """Whether a batch of images has its channels last or first."""

    NHWC = 0
    NCHW = 1
