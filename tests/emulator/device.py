"""Importing this makes `.cuda()` work. The first import compiles kernels.cpp, for a minute."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

from emulator.graphs import CUDAGraph

GPUS = int(os.environ.get("EMULATED_GPUS", 8))
_PROPERTIES = SimpleNamespace(
    total_memory=2**36, major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120
)


def _built():
    source, root = Path(__file__).with_name("kernels.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{root} {torch.__version__}".encode()).hexdigest()
    path = source.with_name("__pycache__") / f"kernels_{key[:12]}.so"
    path.parent.mkdir(exist_ok=True)
    with source.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", source]
            command += [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
            partial = path.with_suffix(".part")
            subprocess.run([*command, "-ltorch_cpu", "-lc10", "-o", partial], check=True)
            partial.replace(path)
    return ctypes.PyDLL(path)


library = _built()
library.allocated.restype = library.most_allocated.restype = ctypes.c_long
_stderr = os.dup(2)  # torch warns that kernels are overridden.
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
library.install(
    GPUS,
    b" where masked_fill_ fill_ index_fill_ _index_put_impl_ floor_divide floor_divide_ lt_ le_"
    b" gt_ ge_ eq_ ne_ ",  # Beside the pointwise operators, these take a 0-d CPU tensor.
    b" _local_scalar_dense nonzero masked_select _unique _unique2 unique_dim unique_consecutive"
    b" bincount equal _coalesce ",  # The host waits for these.
    # CUDA has a kernel for each of these, where the CPU composes others.
    b" copy_ convolution convolution_backward split_with_sizes_copy record_stream ",
)


def _histc(x, *args):
    """CUDA's also takes integers."""
    values = x if x.is_floating_point() else x.double()
    return torch.histc(values, *args, out=values.new_empty(0)).to(x.dtype)


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("histc", _histc, "CUDA")
os.dup2(_stderr, 2)


def _set_device(device):
    before = library.current_device()
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 0:
        library.set_device(index)
    return before


class _Stream(torch.Stream):
    """Kernels run at once, so one stream stands for all."""

    def __new__(cls, device=None):
        return super().__new__(cls, "cuda")

    def wait_stream(self, other):
        pass


_generator = torch.Generator()
library.set_generator(ctypes.c_void_p(_generator._cdata))

for _name, _value in {
    "_lazy_init": lambda: None,
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "_initialized": True,
    "device_count": lambda: GPUS,
    "current_device": lambda: library.current_device(),
    "set_device": _set_device,
    "_exchange_device": _set_device,
    "_maybe_exchange_device": _set_device,
    "synchronize": lambda device=None: None,
    "empty_cache": lambda: None,
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": lambda: False,
    "manual_seed_all": lambda seed: _generator.manual_seed(seed ^ 1),
    "get_device_capability": lambda device=None: (9, 0),
    "get_device_properties": lambda device=None: _PROPERTIES,
    "get_device_name": lambda device=None: "the CUDA emulator",
    "memory_allocated": lambda device=None: library.allocated(),
    "max_memory_allocated": lambda device=None: library.most_allocated(),
    "reset_peak_memory_stats": lambda device=None: library.reset_peak(),
    "set_sync_debug_mode": lambda mode: library.refuse_syncs(mode == "error"),
    "CUDAGraph": CUDAGraph,
    "graph_pool_handle": lambda: (0, 0),
    "Stream": _Stream,
    "current_stream": _Stream,
    "stream": lambda stream: nullcontext(),
    "get_rng_state": lambda device=None: _generator.get_state(),
    "set_rng_state": lambda state, device=None: _generator.set_state(state),
}.items():
    setattr(torch.cuda, _name, _value)


def _through_a_tensor(name):
    """Storages have no kernels of their own here."""
    own = getattr(torch.UntypedStorage, name)

    def method(self, **options):
        if self.device.type != "cuda" and torch.device(options.get("device", "cpu")).type != "cuda":
            return own(self, **options)
        with torch._C.DisableTorchFunction():
            data = torch.empty(0, dtype=torch.uint8, device=self.device).set_(self)
            return getattr(data, name)(**options).untyped_storage()

    return method


for _name in ("clone", "cpu", "to"):
    setattr(torch.UntypedStorage, _name, _through_a_tensor(_name))
