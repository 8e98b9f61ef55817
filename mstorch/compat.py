"""Running programs that import `mindspore`."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from ._importers import noting_importers
from ._launchers import seat
from ._missing import describe

__all__ = ["install"]

_ALIAS, _REAL = "mindspore", "mstorch"


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != _ALIAS:
            return None
        if not find_spec(_real_name(fullname)):
            message = f"No module named {fullname!r}. {describe(fullname)}"
            raise ModuleNotFoundError(message, name=fullname)
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        # The import returns what stands in sys.modules: the very module, so no class is doubled.
        real = _real_name(module.__name__)
        sys.modules[module.__name__] = import_module(real)
        # Importing a submodule anew would hide a function of its name, such as `parallel.shard`.
        for name, inner in list(sys.modules.items()):
            if name.startswith(f"{real}."):
                sys.modules.setdefault(_ALIAS + name.removeprefix(_REAL), inner)


def _real_name(alias: str) -> str:
    return _REAL + alias.removeprefix(_ALIAS)


def install() -> None:
    """Make `import mindspore` and its submodules resolve to mstorch in this process.

    Under a launcher it also sets `RANK_ID`, `RANK_SIZE`, `DEVICE_ID` and msrun's other variables.
    """
    loaded = sys.modules.get(_ALIAS)
    if loaded is not None and loaded is not sys.modules[_REAL]:
        raise RuntimeError(
            "MindSpore is imported already. Call mstorch.compat.install() before that."
        )
    if found := seat():
        os.environ.update(found.as_msrun())
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        builtins.__import__ = noting_importers(builtins.__import__)
