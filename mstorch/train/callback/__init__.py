"""Callbacks: what `Model` calls before and after each run, epoch and step."""

from ..._missing import explain_missing
from ._base import Callback, RunContext
from ._base import _InternalCallbackParam as _InternalCallbackParam
from ._callback import CallbackManager, set_cur_net
from ._checkpoint import CheckpointConfig, ModelCheckpoint
from ._progress import FlopsUtilizationCollector, History, LambdaCallback, LossMonitor, TimeMonitor
from ._summary import SummaryCollector
from ._tuning import EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

__all__ = [
    "Callback",
    "CheckpointConfig",
    "EarlyStopping",
    "FlopsUtilizationCollector",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "LossMonitor",
    "ModelCheckpoint",
    "ReduceLROnPlateau",
    "RunContext",
    "SummaryCollector",
    "TimeMonitor",
]

_CallbackManager, _set_cur_net = CallbackManager, set_cur_net

explain_missing(__name__)
