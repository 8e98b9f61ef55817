"""Loading and training Hugging Face models with their weights sharded. It is the extra `hf`."""

from importlib.util import find_spec

if _absent := [name for name in ("transformers", "accelerate") if find_spec(name) is None]:
    raise ImportError(f"mstorch.hf needs {' and '.join(_absent)}: pip install {' '.join(_absent)}")

from ._accelerator import Accelerator
from ._load import from_pretrained
from ._trainer import Trainer

__all__ = ["Accelerator", "Trainer", "from_pretrained"]
