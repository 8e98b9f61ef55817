"""Where MindSpore keeps the cost model's options."""

from .algo_parameter_config import (
    get_cost_model_context,
    reset_cost_model_context,
    set_cost_model_context,
)

__all__ = ["get_cost_model_context", "reset_cost_model_context", "set_cost_model_context"]
