"""Where MindSpore keeps the cost model's options."""

from .algo_parameter_config import (
    get_cost_model_context,
    reset_cost_model_context,
    set_cost_model_context,
)

__all__ = ["get_cost_model_context", "reset_cost_model_context", "set_cost_model_context"]


def _set_multi_subgraphs(multi_subgraph: bool = True) -> None:
    """Accepted and without effect: the search covers each call as a whole."""


def _set_rp_matmul_mem_coef(coef: float) -> None:
    """Accepted and without effect: the search counts memory in bytes, against a limit."""
