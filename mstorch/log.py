"""MindSpore's logger: Python's logger `mstorch`, at the level that `GLOG_v` names, or warnings."""

import logging as logging
import os

__all__ = ["critical", "debug", "error", "get_level", "get_log_config", "info", "warning"]

_LEVELS = {"0": "DEBUG", "1": "INFO", "2": "WARNING", "3": "ERROR", "4": "CRITICAL"}
_level = os.environ.get("GLOG_v") or "2"  # noqa: SIM112
if _level not in _LEVELS:
    raise ValueError(f"GLOG_v takes a level from 0 to 4, not {_level!r}.")

_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("[%(levelname)s] %(filename)s:%(lineno)d %(message)s"))
_logger = logging.getLogger("mstorch")
_logger.setLevel(_LEVELS[_level])
_logger.addHandler(_handler)
_logger.propagate = False

debug, info, warning = _logger.debug, _logger.info, _logger.warning
error, critical = _logger.error, _logger.critical


def get_level() -> str:
    """The level as `GLOG_v` spells it: from "0" for debugging to "4" for critical messages."""
    return str(max(_logger.level // 10 - 1, 0))


def get_log_config() -> dict[str, str]:
    """The level, and that messages go to standard error."""
    return {"GLOG_v": get_level(), "GLOG_logtostderr": "1"}
