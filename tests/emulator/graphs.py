"""CUDA graphs. As on a GPU, capturing runs nothing, and a replay uses the same addresses."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

replays = []  # the number of kernels in each graph that has been replayed


def _tensors(value):
    return [item for item in tree_leaves(value) if isinstance(item, torch.Tensor)]


def _on(device):
    return lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)


class CUDAGraph(TorchDispatchMode):
    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.kernels = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, func._schema
        assert all(t.is_cuda for t in _tensors((args, kwargs))), f"{func} reads the host's memory"
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} waits for the GPU"
        if func.is_view:
            return func(*args, **kwargs)
        given = dict(zip((arg.name for arg in schema.arguments), args), **kwargs)
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        if written and all(result.alias_info for result in schema.returns):
            self.kernels.append((func, args, kwargs, None))
            return given[written[0]] if schema.returns else None
        sketch = tree_map_only(torch.Tensor, _on("meta"), (args, kwargs))
        options = {**sketch[1], "device": "meta"} if "device" in kwargs else sketch[1]
        result = tree_map_only(torch.Tensor, _on("cuda"), func(*sketch[0], **options))
        self.kernels.append((func, args, kwargs, result))
        return result

    def replay(self):
        replays.append(len(self.kernels))
        for func, args, kwargs, places in self.kernels:
            result = func(*args, **kwargs)
            for place, value in zip(_tensors(places), _tensors(result)):
                place.copy_(value)
