"""Layers and containers."""

from . import activation, basic, container, conv, embedding, image, normalization, padding, pooling
from .activation import *  # noqa: F403
from .basic import *  # noqa: F403
from .container import *  # noqa: F403
from .conv import *  # noqa: F403
from .embedding import *  # noqa: F403
from .image import *  # noqa: F403
from .normalization import *  # noqa: F403
from .padding import *  # noqa: F403
from .pooling import *  # noqa: F403

__all__ = []
__all__ += activation.__all__
__all__ += basic.__all__
__all__ += container.__all__
__all__ += conv.__all__
__all__ += embedding.__all__
__all__ += image.__all__
__all__ += normalization.__all__
__all__ += padding.__all__
__all__ += pooling.__all__
