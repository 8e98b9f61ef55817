"""The modes of the image transforms."""

from enum import Enum, IntEnum

__all__ = ["Border", "Inter", "SliceMode"]


class Inter(IntEnum):
    NEAREST = 0
    ANTIALIAS = 1
    BILINEAR = LINEAR = 2
    BICUBIC = CUBIC = 3
    AREA = 4
    PILCUBIC = 5


class Border(str, Enum):
    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"


class SliceMode(IntEnum):
    PAD = 0
    DROP = 1
