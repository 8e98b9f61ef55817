"""Where MindSpore 2 defines its operators. Programs import those that `ops` does not export."""

from .._paths import offer_operators
from .gen_ops_prim import *  # noqa: F403

offer_operators(__name__)
