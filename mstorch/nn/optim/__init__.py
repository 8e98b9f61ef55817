"""Optimizers with MindSpore's formulas. They step on each rank's shards, dense or sparse."""

from .adagrad import FTRL, Adagrad, ProximalAdagrad
from .adam import Adam, LazyAdam
from .optimizer import Optimizer
from .sgd import SGD, Momentum

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "LazyAdam", "Momentum", "Optimizer", "ProximalAdagrad"]
