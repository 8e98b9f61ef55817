"""A private module of MindSpore's that real programs import."""

from .common.lazy_inline import lazy_inline

cell_attr_register = lazy_inline
