"""A private module of MindSpore's that real programs import."""

from .common._decorators import lazy_inline

cell_attr_register = lazy_inline
