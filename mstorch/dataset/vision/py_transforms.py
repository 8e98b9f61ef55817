"""The path of these transforms in MindSpore 1.x, where two of them had other defaults."""

from collections.abc import Sequence

from . import transforms
from .transforms import *  # noqa: F403

__all__ = []
__all__ += transforms.__all__


class Decode(transforms.Decode):  # type: ignore[no-redef]
    def __init__(self) -> None:
        super().__init__(to_pil=True)


class Normalize(transforms.Normalize):  # type: ignore[no-redef]
    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(mean, std, is_hwc=False)
