"""Another path to the operators."""

from .._paths import offer_operators
from .gen_ops_prim import *  # noqa: F403

offer_operators(__name__)
