"""MindSpore's per-operator parallelism for PyTorch.

The public names are those in a module's `__all__`, where its path has no leading underscore.
Everything else may change in any release.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ._missing import explain_missing

if TYPE_CHECKING:
    from ._names import *  # noqa: F403

__version__ = "0.1.0"

# MindSpore repeats the names of these modules at its top.
_REPEATED = ("_names", "common", "common.dtype", "parallel", "train", "amp")


def _on_first_use(name: str) -> Any:
    """Nothing is loaded before it is needed, which spares the launcher the whole engine."""
    if name == "__all__":
        return import_module("._names", __name__).__all__
    if name.isidentifier() and find_spec(f".{name}", __name__):
        return import_module(f".{name}", __name__)
    modules = (import_module(f".{path}", __name__) for path in _REPEATED)
    return next((getattr(module, name) for module in modules if name in module.__all__), None)


def __dir__() -> list[str]:
    return sorted({*globals(), *_on_first_use("__all__")})


explain_missing(__name__, _on_first_use)
