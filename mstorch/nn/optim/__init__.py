"""Optimizers with MindSpore's formulas. They step on each rank's shards, dense or sparse."""

from .ada_grad import Adagrad
from .adam import Adam
from .ftrl import FTRL
from .lazyadam import LazyAdam
from .momentum import Momentum
from .optimizer import Optimizer
from .proximal_ada_grad import ProximalAdagrad
from .sgd import SGD

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "LazyAdam", "Momentum", "Optimizer", "ProximalAdagrad"]
