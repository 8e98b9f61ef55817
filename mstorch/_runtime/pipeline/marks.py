"""Making a plain torch Module's call a unit. A Cell has this built in."""

from typing import Any

from torch.nn import Module

from ..base import Function
from ..compiling import as_wanted
from .call import on_its_stage
from .weights import STAGE

_IS_UNIT = "_is_unit"


class OnItsStage:
    """Replaces a module's `forward`."""

    compiles_as_wanted = True

    def __init__(self, module: Module, forward: Function) -> None:
        self.module, self.__wrapped__ = module, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return on_its_stage(self.module, as_wanted(self.module, self.__wrapped__), args, kwargs)


def make_unit(module: Module, stage: int | None) -> None:
    """With no stage, it runs where its inputs are."""
    own = vars(module)
    if stage is not None:
        own[STAGE] = stage
    if not (own.get(_IS_UNIT) or getattr(module, "_is_cell", False)):
        own[_IS_UNIT], own["forward"] = True, OnItsStage(module, module.forward)
