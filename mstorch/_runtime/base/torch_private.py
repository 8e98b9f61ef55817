"""Every private name of torch that mstorch uses, by subject, each with its reason."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from itertools import product
from types import FrameType, FunctionType, GeneratorType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from .frames import frames
from .pytree import Args, Function, Kwargs

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# torch's stubs leave out or misdescribe much of this module.
_C: Any = torch._C


# Dispatch, modes and transforms

# Engine code must see a tensor as its local shard, under neither the subclass nor the mode.
no_dispatch = _C.DisableTorchFunction
with_dispatch = _C._EnableTorchFunction  # inside `no_dispatch`
no_python_kernels = _C._DisableTorchDispatch
dispatch_is_off = torch._C._is_torch_function_all_disabled
# As a class's `__torch_function__`, it makes results plain tensors at no cost, as for Parameter.
plain_torch_function = _C._disabled_torch_function_impl
# The public test takes one device type, and refuses meta.
autocast_enabled = torch._C._is_any_autocast_enabled
no_autocast = _C._DisableAutocast  # on every device, and far cheaper than `torch.autocast`
# Whether a transform of torch.func is running.
in_transform = _C._are_functorch_transforms_active
_function_mode_at = _C._get_function_stack_at


def acts_as_plain(kind: type[Tensor]) -> bool:
    """Whether a class leaves all operators to torch, as Parameter does."""
    has_kernels = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return kind is Tensor or (kind.__torch_function__ is plain_torch_function and not has_kernels)


def has_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


class QuietMode(TorchDispatchMode):
    """A mode for one thread. torch's own sets flags for the process, and imports torch.compile."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> QuietMode:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        _C._pop_torch_dispatch_stack(None)

    @classmethod
    def is_innermost(cls) -> bool:
        depth = _C._len_torch_dispatch_stack()
        return depth > 0 and type(_C._get_dispatch_stack_at(depth - 1)) is cls


class KernelsSeeShards(TorchDispatchMode):
    """Many meta kernels are written in Python, and would dispatch like the user's code."""

    def __torch_dispatch__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with no_dispatch():
            return func(*args, **(kwargs or {}))


@contextmanager
def without_function_modes(kind: type) -> Iterator[None]:
    """Take the innermost function modes off for a while, as far as they are of this class."""
    taken = []
    while (n := _C._len_torch_function_stack()) and isinstance(_function_mode_at(n - 1), kind):
        taken.append(_C._pop_torch_function_stack())
    try:
        yield
    finally:
        for mode in reversed(taken):
            _C._push_on_torch_function_stack(mode)


def leave_function_modes(_: object) -> None:
    """As a node's pre-hook, it spares that node their cost. Autograd restores them for the next."""
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()


def outside_transforms() -> AbstractContextManager[object]:
    """Code inside runs as if no transform of torch.func were running."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def is_transform_code(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._functorch")


# Tensors, their memory and generators

# Unlike `as_subclass`, it makes no view.
detached_as = Tensor._make_subclass
# Also works in inference mode, where views have no `_base`.
shares_storage = _C._is_alias_of
# A generator's state begins with its seed. torch keeps this format, since checkpoints hold it.
SEED_BYTES = 8


def root_of(tensor: Tensor) -> Tensor:
    """The tensor to which autograd takes a view's gradient."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """How often it has been written. Hooks on saved tensors switch autograd's own check off."""
    return 0 if tensor.is_inference() else tensor._version


def is_only_user_of_memory(tensor: Tensor) -> bool:
    """No view, alias or array shares it. The storage's Python object counts as a user too."""
    if tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and _C._storage_Use_Count(storage._cdata) == 2


def has_other_users(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor still lies in it."""
    return _C._storage_Use_Count(storage._cdata) > 1


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether its storage, type, sizes, strides and offset say all about its value."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    is_special = tensor.is_quantized or Tensor.is_nested.__get__(tensor)  # type: ignore[attr-defined]
    is_wrapped = _C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout is torch.strided and not (is_lazy or is_special or is_wrapped)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The public accessors merge repeated rows, and weight decay counts them."""
    return tensor._indices(), tensor._values()


def intercept_data_assignment(check: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Call `check(tensor, value)` before each `tensor.data = value`, while the result is kept.

    The setter asks only the class of `tensor`. But it then calls this operator on both.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    own, library = composite_kernel(operator), torch.library.Library("aten", "IMPL")
    assert own

    def kernel(tensor: Tensor, value: Tensor) -> bool:
        check(tensor, value)
        with no_dispatch():
            return own(tensor, value)

    never_compile(kernel)
    for key in ("AutogradCPU", "AutogradCUDA", "BackendSelect"):  # The last is for inference mode.
        library.impl(operator, kernel, key)
    return library


def generator_identity(generator: torch.Generator) -> int:
    """A kernel is given a new Python object each time."""
    return generator._cdata  # type: ignore[attr-defined]


# Kernels and their schemas

# `F.grouped_mm` only passes its arguments on, so this is what a tensor's class is asked about.
grouped_mm = getattr(torch, "_grouped_mm", None)
# The public optimizers wrap these in a per-parameter loop, and have torch's formulas.
fused_sgd, fused_adam = torch._fused_sgd_, torch._fused_adam_
# GradScaler's kernel, which must find an overflow on any rank.
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
# Checks a condition on a GPU without waiting for it.
assert_async = torch._assert_async
copy_list: Function = torch._foreach_copy_
Overload = torch._ops.OpOverload  # what a dispatch mode is given; it has no public name


def foreach_op(name: str) -> Function:
    """One kernel launch for a list of tensors."""
    return getattr(torch, f"_foreach_{name}")


def list_kernels(prefix: str) -> dict[str, Function]:
    """The `_foreach_` or `_fused_` kernels by name: torch.optim calls them on our tensors."""
    return {n.removeprefix(prefix): getattr(torch, n) for n in dir(torch) if n.startswith(prefix)}


def offer_list_kernels(*kinds: type[Tensor]) -> None:
    """Clipping and torch.optim choose `foreach` only for listed classes. DTensor does this too."""
    from torch.optim.optimizer import _foreach_supported_types as optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as clipping

    for listed in (optimizers, clipping):
        listed.extend([kind for kind in kinds if kind not in listed])


def schema_of(overload: Overload) -> torch.FunctionSchema:
    return overload._schema


def schemas_of(func: Function, name: str) -> list[tuple[torch.FunctionSchema, list[torch.Tag]]]:
    """The schemas and tags of a registered operator, or of the ATen operator of this name."""
    if isinstance(func, torch._ops.OpOverload):
        return [(func._schema, func.tags)]
    packet = func if isinstance(func, torch._ops.OpOverloadPacket) else None
    if packet is None and name.isidentifier() and not name.startswith("__"):
        packet = getattr(torch.ops.aten, name, None)
    is_operator = isinstance(packet, torch._ops.OpOverloadPacket)
    overloads = (
        [getattr(packet, each) for each in packet.overloads()] if packet and is_operator else []
    )
    return [(overload._schema, overload.tags) for overload in overloads]


def returns_one_tensor(kernel: Function) -> bool:
    return [str(r.type) for schema, _ in schemas_of(kernel, "") for r in schema.returns] == [
        "Tensor"
    ]


def argument_types(overload: Overload) -> dict[str, str]:
    """An ATen operator describes its arguments only in its schema."""
    return {argument.name: str(argument.type) for argument in overload._schema.arguments}


def overload_parameters(name: str) -> list[list[tuple[str, str]]]:
    """The names and types of each overload's parameters. Built-in functions have no signature."""
    schemas = _C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    found = [[(a.name, str(a.type)) for a in s.arguments if not a.is_out] for s in schemas]
    return [overload for overload in found if any("Tensor" in kind for _, kind in overload)]


def composite_kernel(overload: Overload) -> Function | None:
    """The C++ that makes an operator of others. `decompose` would prefer a slow one in Python."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    is_composite = _C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)
    return partial(overload._op_dk, key) if is_composite else None


def direct_call(overload: Overload) -> Function:
    """The overload without its wrapper in Python."""
    return overload._op


def bindings_of(overload: Overload) -> list[Function]:
    """torch's own functions of this name. They parse arguments in a third of an overload's time."""
    homes = _C._VariableFunctions, _C._nn, _C.TensorBase, _C._linalg, _C._special
    found = (getattr(home, overload.overloadpacket.__name__, None) for home in homes)
    return [function for function in found if callable(function) and overload.namespace == "aten"]


# Autograd

# Forward-mode gradients are off only inside an autograd.Function, and in inference mode.
forward_grad_enabled = torch._C._is_fwd_grad_enabled
# Autograd numbers its nodes as it makes them, which tells whether a cast is older than a write.
next_node_number = torch.autograd._get_sequence_nr
# The attributes that hold a tensor's hooks.
TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction


def in_custom_function() -> bool:
    return not (forward_grad_enabled() or torch.is_inference_mode_enabled())


def newest_function() -> str:
    """The name of the Function that is being applied. This is slow, and only for a message."""
    for node in gc.get_objects():
        if issubclass(type(node), torch.autograd.function.BackwardCFunction):
            with suppress(RuntimeError):  # Its graph may be gone.
                if node._sequence_nr() == next_node_number() - 1:
                    return node._forward_cls.__name__
    return ""


def quick_apply(function: type[torch.autograd.Function]) -> Function:
    """`Function.apply` without the wrapper for torch.func, which costs as much as the rest."""
    return super(_FUNCTION_BASE, function).apply


def intercept_functions(handler: Function) -> None:
    """Make every Function's `apply` call `handler(its class, torch's apply, args, kwargs)`.

    Functions do not ask their tensors' class, and torch has no hook on them. Up to 2.13 their
    `apply` is Python that calls the base class's, so even one that was looked up before gets here.
    """

    def apply(kind: type[torch.autograd.Function], /, *args: object, **kwargs: object) -> object:
        return handler(kind, quick_apply(kind), args, kwargs)

    is_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    owner: Any = _FUNCTION_BASE if is_python else torch.autograd.Function
    owner.apply = classmethod(apply)


def run_engine(
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Tensor],
    accumulate: bool,
) -> Sequence[Tensor | None]:
    """The public entry points dispatch, and so would switch the mode off for all of backward.

    A GPU's nodes run on the calling thread too, which has the step context and the user's frames.
    """
    on_gpu = torch.cuda.is_initialized()
    with torch.autograd.set_multithreading_enabled(False) if on_gpu else nullcontext():
        arguments = tuple(seeds), retain_graph, create_graph, tuple(inputs), True, accumulate
        return torch.autograd.graph._engine_run_backward(tuple(outputs), *arguments) or ()


def in_backward() -> bool:
    """Whether autograd's engine is running on this thread, whoever has started it."""
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return _C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends, as DDP and FSDP do."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def node_number(node: Node) -> int:
    return node._sequence_nr()


def notes_of(node: Node) -> dict[str, object]:
    """A dict that lives as long as the node. torch's stubs take it for a method."""
    return node.metadata  # type: ignore[return-value]


def is_collective_node(node: Node) -> bool:
    """Whether it is a collective of mstorch or of torch, whose backward is its adjoint."""
    home = getattr(getattr(node, "_forward_cls", None), "__module__", "")
    return home.startswith(("mstorch._runtime", "torch.distributed")) or "c10d" in node.name()


def will_run(node: Node | None) -> bool:
    """Whether this backward pass needs a node; `needs_input_grad` is about any pass."""
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for a leaf that autograd.grad was asked about.
        return True


def will_accumulate(node: Node) -> bool | None:
    """Whether this pass adds to a leaf's `.grad`; None if `autograd.grad` was asked about it."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:
        return None


def has_hooks(leaf: Tensor) -> bool:
    """Hooks must see a gradient, so it may not bypass autograd."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def tensor_hooks(tensor: Tensor) -> dict[int, Function]:
    """Its hooks, by their handles' ids. Autograd reads this very dict, so one can be replaced."""
    return tensor._backward_hooks or {}


def hook_tables(leaf: Tensor) -> list[dict[int, Function]]:
    """Those of its hooks that run before its gradient is stored, and after."""
    return [table for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table]


def has_multi_grad_hook(tensor: Tensor) -> bool:
    """Such a hook has noted the tensor's accumulator. Only its name tells it from others."""
    names = (getattr(hook, "__qualname__", "") for hook in tensor_hooks(tensor).values())
    return any(name.startswith("register_multi_grad_hook.") for name in names)


def saved_tensors_hooks() -> tuple[Function, Function] | None:
    """The innermost pair, which a new pair would hide."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


# Activation checkpoints

_CHECKPOINT_GLOBALS = vars(checkpoint)


def in_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint is running its function, for the first time or again."""
    hooks = saved_tensors_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == checkpoint.__name__


def in_reentrant_checkpoint() -> bool:
    """Whether the other kind is running its function for the first time."""
    return any(frame.f_code is checkpoint.CheckpointFunction.forward.__code__ for frame in frames())


def is_checkpoint_code(frame: FrameType) -> bool:
    return frame.f_globals is _CHECKPOINT_GLOBALS


def checkpoint_record(frame: FrameType) -> object:
    """The object that one checkpoint keeps from forward to backward, if its frame holds that."""
    values = list(frame.f_locals.values())
    for value in values:
        if isinstance(value, (checkpoint._CheckpointFrame, torch.autograd.function.FunctionCtx)):
            return value
        if isinstance(value, GeneratorType) and value.gi_frame:
            values += value.gi_frame.f_locals.values()
    return None


def intercept_recomputation(wrap: Callable[[Function, Args], Function]) -> None:
    """Make non-reentrant checkpoints recompute with `wrap(what they would call, their inputs)`.

    How they save their inputs differs between releases, but all make this record beside `args`.
    """
    record: Any = checkpoint._CheckpointFrame
    make = record.__init__

    def __init__(self: object, recompute: Function, *args: object, **kwargs: object) -> None:
        make(self, wrap(recompute, sys._getframe(1).f_locals.get("args", ())), *args, **kwargs)

    record.__init__ = __init__


# Modules and optimizers

# Every call of a Module passes through this code, whatever its `forward` is.
MODULE_CALL = torch.nn.Module._call_impl.__code__
# A Module calls this method only if it has a hook from the deprecated `register_backward_hook`.
OLD_BACKWARD_HOOK_CHECK = "_maybe_warn_non_full_backward_hook"
# GradScaler reads its flag of overflow here, and has no hook around that.
SCALED_STEP = "_maybe_opt_step"
# The attributes that hold the hooks of a Module, and of an optimizer.
MODULE_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """A module's parameters, buffers and children; the iterators hide repeats and None."""
    return module._parameters, module._buffers, module._modules


def replace_tables(module: torch.nn.Module, parameters: object, buffers: object) -> None:
    """A module looks its tensors up in these dicts, and offers no other hook on that."""
    vars(module).update(_parameters=parameters, _buffers=buffers)


def replace_children(module: torch.nn.Module, children: dict[str, Any]) -> None:
    """A shallow copy of a module shares this dict, so assigning a child would change both."""
    vars(module).update(_modules=children)


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The names of the buffers that are no part of its state_dict."""
    return module._non_persistent_buffers_set


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """A module with hooks must really be called."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def global_module_hooks() -> list[dict[int, Function]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Function]:
    home = sys.modules["torch.optim.optimizer"]
    own = (getattr(optimizer, name, {}) for name in _STEP_HOOKS)
    tables = *own, home._global_optimizer_pre_hooks, home._global_optimizer_post_hooks
    return [hook for table in tables for hook in table.values()]


def is_module_call(function: object) -> bool:
    """Whether it runs a module's hooks and whatever its `forward` is at that time."""
    names = "__call__", "_call_impl", "_wrapped_call_impl"
    return isinstance(function, torch.nn.Module) or getattr(function, "__name__", "") in names


def divert_calls(module: torch.nn.Module, wrap: Callable[..., Function]) -> None:
    """As `Module.compile` does: calls go to `wrap(module, torch's own)`. Copies forget it."""
    if module._compiled_call_impl is None:
        module._compiled_call_impl = lambda *a, **k: wrap(module, module._call_impl)(*a, **k)


# torch.compile

_WRAPPER = "compile_wrapper"


def never_compile(*functions: Function, recursive: bool = True) -> None:
    """Keep torch.compile out of these and all that they call. `compiler.disable` imports dynamo."""
    dynamo = _C._dynamo.eval_frame
    callees = dynamo._FrameAction.SKIP if recursive else dynamo._FrameAction.DEFAULT
    skip = dynamo._FrameExecStrategy(dynamo._FrameAction.SKIP, callees)
    for function in functions:
        vars(function)["_torchdynamo_disable"] = True
        dynamo.set_code_exec_strategy(function.__code__, skip)


def hide_from_compiler(kinds: Iterable[type]) -> None:
    """torch.compile, once imported, would take a shard of these classes for the global tensor."""
    if config := sys.modules.get("torch._dynamo.config"):
        config.nontraceable_tensor_subclasses.update(kinds)


class CompileOptions:
    """The backend and options of one `torch.compile`."""

    def __init__(self, context: Any) -> None:
        self.fullgraph: bool = context.fullgraph
        self.compile: Function = partial(_Dynamo.wrap, context)
        layer = context.callback
        while layer and not hasattr(layer, "_recompile_limit"):
            layer = getattr(layer, "_torchdynamo_orig_backend", None)
        self.own_limit: int | None = getattr(layer, "_recompile_limit", None)

    def limit(self) -> int:
        return self.own_limit or torch._dynamo.config.recompile_limit

    def is_forced_eager(self) -> bool:
        """`set_stance` has no getter."""
        return torch._dynamo.eval_frame._stance.stance == "force_eager"

    def count_as_compiled(self) -> None:
        """From 2.12 on, `fullgraph` raises if no frame was compiled, as in a dry run."""
        count = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
        if self.fullgraph and count and count(-1) >= 0:
            count(1)


class _Dynamo:
    """Importing dynamo takes seconds, so it is changed when something else has imported it."""

    wrap: Function  # torch's own way from a context and a function to a compiled function

    def __init__(self, entry: Callable[[Function, CompileOptions], Function]) -> None:
        self.entry = entry

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch._dynamo":
            return None
        spec: Any = PathFinder.find_spec(name, torch.__path__)
        load = spec.loader.exec_module

        def load_and_change(module: object) -> None:
            load(module)
            self.change()

        spec.loader.exec_module = load_and_change
        return spec

    def change(self) -> None:
        frames = sys.modules["torch._dynamo.eval_frame"]
        _Dynamo.wrap = wrap = frames._TorchDynamoContext.__call__
        code = next(c for c in wrap.__code__.co_consts if getattr(c, "co_name", "") == _WRAPPER)

        def adopted(wrapper: Any) -> object:
            if type(wrapper) is FunctionType and wrapper.__code__ is code:
                cells = dict(zip(code.co_freevars, wrapper.__closure__ or ()))
                context, fn = cells["self"].cell_contents, cells["fn"]
                if isinstance(context, frames.OptimizeContext) and not context.export:
                    fn.cell_contents = self.entry(fn.cell_contents, CompileOptions(context))
            return wrapper

        frames._TorchDynamoContext.__call__ = lambda context, fn: adopted(wrap(context, fn))
        for wrapper in gc.get_referrers(code):
            adopted(wrapper)


def intercept_compiled_calls(
    entry: Callable[[Function, CompileOptions], Function], around_checkpoint: Function
) -> None:
    """Make all results of `torch.compile`, old and new, call `entry(fn, options)` in place of `fn`.

    torch has no hook between the wrapper, which knows the backend, and the function. Checkpoints
    call `around_checkpoint(torch's, *args)`. Call this once.
    """
    if "torch._dynamo" in sys.modules:
        importlib.import_module("torch._dynamo")  # Another thread may be in the middle of that.
        _Dynamo(entry).change()
    else:
        sys.meta_path.insert(0, _Dynamo(entry))
    # `checkpoint` is imported by name, but looks up what it is to call in this attribute.
    if inner := getattr(checkpoint.checkpoint, "__wrapped__", None):
        vars(inner)["__dynamo_disable"] = partial(around_checkpoint, inner)


# torch.distributed

# The functions in which torch's parallel wrappers first meet a module, by file and name.
_WRAPPERS = {
    "torch.nn.parallel.distributed": ("__init__", "forward"),
    "torch.nn.parallel.replicate": ("replicate",),
    "torch.distributed.fsdp.fully_sharded_data_parallel": ("__init__", "forward"),
    "torch.distributed.tensor.parallel.api": ("parallelize_module",),
    "torch.distributed._composable.contract": ("wrapper",),
}
_WRAPPING = {name for names in _WRAPPERS.values() for name in names}


def running_wrapper() -> str | None:
    """The name of the one among DDP, FSDP and their kin that is on the stack."""
    for frame in frames():
        name = frame.f_code.co_name
        if name in _WRAPPING and name in _WRAPPERS.get(frame.f_globals.get("__name__", ""), ()):
            if "self" in frame.f_locals:
                return type(frame.f_locals["self"]).__name__
            if (name := getattr(frame.f_locals.get("func"), "__name__", name)) != "checkpoint":
                return name
    return None


def is_wrapped(module: torch.nn.Module) -> bool:
    """Whether it is a DDP or FSDP module. `fully_shard` gives a module a new base class."""
    homes = *_WRAPPERS, "torch.distributed.fsdp", "torch.distributed._composable"
    return any(kind.__module__.startswith(homes) for kind in type(module).__mro__)


def is_collective_code(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"


def collective_operators() -> Iterator[Function]:
    """What the functional collectives call, with or without naming an overload."""
    spaces = "_c10d_functional", "_c10d_functional_autograd"
    names = """all_reduce all_reduce_coalesced all_gather_into_tensor all_gather_into_tensor_out
        all_gather_into_tensor_coalesced reduce_scatter_tensor reduce_scatter_tensor_out
        reduce_scatter_tensor_coalesced all_to_all_single broadcast isend irecv batch_p2p_ops
        all_reduce_ all_reduce_coalesced_ broadcast_"""
    for space, name in product(spaces, names.split()):
        if packet := getattr(getattr(torch.ops, space), name, None):
            yield from (packet, packet.default)


def unconnected_mesh(device_type: str, ranks: Tensor, rank: int) -> DeviceMesh:
    """A DeviceMesh that only describes ranks; the public constructor opens process groups."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh(device_type, ranks, _init_backend=False, _rank=rank)


def named_group(name: str, ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    """A process group that only its members open.

    `new_group` derives a name from how many groups a process has made, and with `device_id` it
    needs every rank for the split. Neither works once sub-meshes run different programs.
    """
    c10d: Any = dist.distributed_c10d
    default = c10d._get_default_group()
    backend, store = c10d._world.pg_map[default]
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        facts = len(ranks), ranks.index(default.rank()), ranks, backend, store, name
        group, _ = c10d._new_process_group_helper(*facts, timeout=timeout)
    finally:
        default.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    return group


def unregistered_gloo(name: str, rank: int, world: int, timeout: timedelta) -> dist.ProcessGroup:
    """A gloo group that `destroy_process_group` leaves alone."""
    gloo: Any = dist.ProcessGroupGloo
    return gloo(job_store(name), rank, world, timeout)


def loopback_gloo(store: dist.Store, rank: int, world: int) -> dist.ProcessGroup:
    """A gloo group outside torch's registry, which holds one rank for each process."""
    gloo = _C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
    return gloo(store, rank, world, options)


def job_store(name: str) -> dist.Store:
    """A part of the process group's store, which torch does not offer."""
    return dist.PrefixStore(name, dist.distributed_c10d._get_default_store())


def pipeline_order(
    name: str, stages: int, rounds: int, parts: int
) -> list[list[tuple[str, int, int]]]:
    """For each stage, the kind, chunk and micro-batch of its actions under a schedule of torch's.

    A schedule computes them when it is made, and asks of its stages only how many there are.
    """
    from torch.distributed import pipelining

    facts = {"num_stages": stages * rounds, "group_size": stages, "group_rank": 0, "submod": None}
    chunks = [SimpleNamespace(stage_index=i * stages, **facts) for i in range(rounds)]
    rows = getattr(pipelining, name)(chunks, parts).pipeline_order.values()
    return [
        [(a.computation_type.value, a.stage_index, a.microbatch_index) for a in row if a]
        for row in rows
    ]


def record_place(file: str, offset: int, length: int) -> object:
    """Where DCP's reader finds a record. Only its writer makes these, and that is not atomic."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


# The profiler

# torch.profiler has no public test for whether it is running.
is_profiling = torch.autograd._profiler_enabled


def profiler_range(name: str) -> AbstractContextManager[object]:
    """Unlike `record_function`, it is no operator that a mode would see."""
    if not is_profiling():  # A range that began before the profiler could not end under it.
        return nullcontext()
    # The trace's writer leaves quotes unescaped.
    return _C._profiler._RecordFunctionFast(name.replace('"', "'"))
