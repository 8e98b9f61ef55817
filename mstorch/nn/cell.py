"""`Cell`: a torch Module with MindSpore's names. The outermost cell makes the root call."""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict
from collections.abc import Iterator, ValuesView
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from .._planning.auto_sharding import call_root, saving_plan
from .._runtime.base import map_tensors, package_of, tensors_in, user_line, with_tensors
from .._runtime.base.torch_private import has_forward_hooks, module_tables, running_wrapper
from .._runtime.capture import Captured
from .._runtime.data_parallel import refuse_wrapper
from .._runtime.pipeline import on_its_stage
from .._runtime.state import current, local, position
from .._runtime.step import options_of, recomputed, with_gradient
from .._runtime.tensor import dtensor, is_sharded
from ..common.parameter import UNNAMED, Parameter, ParameterTuple, checked_stage, released_name
from ..ops import Cast
from ..ops._sharded import Sharded
from ._kept_graphs import watch_graph
from ._names import check_guesses, name_child, prefix_names

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Cell"]

_NOTHING: dict[str, object] = {}
_WEIGHT_NAMES = ("weight", "bias", "gamma", "beta", "embedding_table")
_FLOAT_FLAGS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_RECOMPUTE_HINTS = {
    "early_stop",
    "mp_comm_recompute",
    "output_recompute",
    "parallel_optimizer_comm_recompute",
    "recompute_slice_activation",
    "use_reentrant",
}


class Cell(torch.nn.Module):
    """A network, or a part of one. Define `construct`, and optionally `bprop` for its gradient.

    A cell starts out not training. With `auto_prefix`, assigning a child renames the child's
    parameters to their attribute paths.

    MindSpore divides the gradient that enters a loss by the number of ranks that repeat the loss.
    Its library's losses undo that: their `bprop` multiplies by an attribute `repeat_loss`. So a
    cell that has one gets its `dout` divided by it, and the result is one device's gradient.
    """

    _compute_dtype: torch.dtype | None = None
    _prefix = ""  # of its parameters' names
    _is_cell = True  # so that tensors' methods have MindSpore's meanings in it
    _casting = False
    _outermost = False
    _is_never_root = False  # Its inputs, such as gradients, must not be sharded like a batch.
    _has_bprop = False
    _recomputes = False
    _stage: int | None = None
    _sharded: Sharded | None = None
    _captured: Captured | None = None
    # Members that MindSpore gives every cell. A class attribute would hide a child of its name.
    _defaults: ClassVar[dict[str, object]] = {
        "cast": Cast(),
        "phase": "train",
        "pipeline_segment": 0,
        "param_prefix": "",
    }

    def __init__(self, auto_prefix: bool = True, flags: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.training = self.requires_grad = False
        self._auto_prefix = auto_prefix
        self._flags: dict[str, Any] = {}
        self.parameter_layout_dict: dict[str, tuple[Any, ...]] = {}
        self.add_flags(**flags or {})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._has_bprop = hasattr(cls, "bprop")

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs from the inputs. Subclasses define it, and a call runs it."""
        raise TypeError(f"{type(self).__name__}, called at {user_line()}, defines no construct.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rank = local.rank
        if rank.step is not None:
            if not self._outermost:
                if self._captured:
                    self._captured.note_inner_call()
                return super().__call__(*args, **kwargs)
            # A checkpoint around the outermost cell runs it again during backward.
            if not rank.step.backward:
                self._outermost = False
                return super().__call__(*args, **kwargs)
        elif not self._outermost:
            if self._is_never_root:
                return super().__call__(*args, **kwargs)
            self._outermost = True
        if rank.context.settings.get("save_graphs"):
            with saving_plan(rank, self):
                return (self._captured or self._call_as_root)(*args, **kwargs)
        result = (self._captured or self._call_as_root)(*args, **kwargs)
        if not self.training and rank.step is None:
            watch_graph(rank, self, result)
        return result

    def _call_as_root(self, *args: Any, **kwargs: Any) -> Any:
        return call_root(self, super().__call__, args, kwargs, not self.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run `construct` with the cell's casts, layouts, `bprop` and recomputation applied."""
        plain = self._compute_dtype is None and not self._has_bprop
        if plain and self._stage is None and not (self._sharded or self._recomputes):
            return self.construct(*args, **kwargs)
        run = self.construct if plain else self._construct_cast
        if self._sharded:
            run = partial(self._sharded.call, run)
        if self._recomputes:
            run = partial(recomputed, self, run)
        is_unit = self._has_bprop or self._recomputes  # A pipeline cannot take such a cell apart.
        if self._stage is not None or (is_unit and local.rank.router):
            return on_its_stage(self, run, args, kwargs)
        return run(*args, **kwargs)

    @property
    def pipeline_stage(self) -> int:
        """The stage that computes this cell. Without one, its operators follow their inputs."""
        return self._stage or 0

    @pipeline_stage.setter
    def pipeline_stage(self, stage: int) -> None:
        self._stage = checked_stage(stage)

    def _only_constructs(self) -> bool:
        """Whether a call runs only `construct`, with no layouts, `bprop` or hooks around it."""
        return not (self._sharded or self._has_bprop or has_forward_hooks(self))

    def _construct_cast(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(self._cast, (args, kwargs))
        before, self._casting = self._casting, self._compute_dtype is not None
        try:
            if self._has_bprop and torch.is_grad_enabled():
                return self._construct_with_bprop(args, kwargs)
            return self.construct(*args, **kwargs)
        finally:
            self._casting = before

    def _cast(self, tensor: Any) -> Any:
        dtype = self._compute_dtype
        return tensor.to(dtype) if dtype and tensor.dtype.is_floating_point else tensor

    def _construct_with_bprop(self, args: Any, kwargs: dict[str, Any]) -> Any:
        for name, value in kwargs.items():
            if any(tensor.requires_grad for tensor in tensors_in(value)):
                raise TypeError(
                    f"{type(self).__name__}, called at {user_line()}, has a bprop, which gives no "
                    f"gradient to the keyword argument {name}. Pass it by position, or detach it."
                )
        with torch.no_grad():
            result = self.construct(*args, **kwargs)
        weights, count = self.trainable_params(), len(tensors_in(args))
        # Keep only the structure: the tensors would form a reference cycle with the graph.
        arguments, outputs = (map_tensors(lambda _: _HOLE, value) for value in (args, result))

        def bprop(inputs: list[Any], results: list[Any], grads: list[Any]) -> list[Any]:
            out, dout = with_tensors(outputs, results), with_tensors(outputs, grads)
            if (repeats := vars(self).get("repeat_loss", 1)) != 1:
                dout = map_tensors(lambda grad: grad / repeats, dout)
            answer = self.bprop(*with_tensors(arguments, inputs), out, dout, **kwargs)
            by_weight = {}
            if isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict):
                answer, by_weight = answer[0], {id(k): v for k, v in answer[1].items()}
            return _by_input(self, arguments, answer, count) + [
                by_weight.get(id(w)) for w in weights
            ]

        return with_tensors(
            outputs, with_gradient([*tensors_in(args), *weights], tensors_in(result), bprop)
        )

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__  # Every layer reads its weights here, so they spare torch's method.
        value = own["_parameters"].get(name) if "_parameters" in own else None
        if value is None:
            if (child := own.get("_modules", _NOTHING).get(name)) is not None:
                return child
            try:
                value = super().__getattr__(name)
            except AttributeError:
                # torch asks whether a name is free before it registers a member.
                if name not in self._defaults or package_of(sys._getframe(1)) == "torch":
                    raise
                return self._default(name)
        if not (self._casting and isinstance(value, torch.nn.Parameter)):
            return value
        # Any other parameter without a gradient may be a statistic, which is written to.
        return self._cast(value) if value.requires_grad or name in _WEIGHT_NAMES else value

    def _default(self, name: str) -> object:
        """The cell's own copy, since a program may give the operator a strategy."""
        return vars(self).setdefault(name, copy.deepcopy(self._defaults[name]))

    def __setattr__(self, name: str, value: Any) -> None:
        parameters = vars(self).get("_parameters", {})
        if isinstance(value, Parameter) and value.name == UNNAMED:
            value.name = name
        elif isinstance(value, Cell) and value._sharded and value in self.children():
            vars(self)[name] = value  # What `shard` returned: another name, not another child.
            return
        elif isinstance(value, torch.nn.Module) and vars(self).get("_auto_prefix"):
            name_child(self, value, f"{name}.")
        elif (
            isinstance(value, (tuple, list))
            and value
            and all(isinstance(p, Parameter) for p in value)
        ):
            self._register_all(name, value)
        elif isinstance(parameters.get(name), Parameter) and _is_value(value):
            parameters[name].set_data(value)
            return
        super().__setattr__(name, value)
        if isinstance(value, (Parameter, torch.nn.Module)):
            check_guesses(self)

    def _register_all(self, attribute: str, items: Any) -> None:
        table = module_tables(self)[0]
        for i, item in enumerate(items):
            if item.name == UNNAMED:
                item.name = f"{attribute}.{i}"
            taken = table.get(item.name, item) is not item or item.name in vars(self)
            table[f"{attribute}.{i}" if taken else item.name] = item

    def insert_param_to_cell(
        self, param_name: str, param: Parameter, check_name_contain_dot: bool = True
    ) -> None:
        """Set a parameter as the attribute `param_name`. The last argument has no effect."""
        setattr(self, param_name, param)

    def insert_child_to_cell(self, child_name: str, child_cell: torch.nn.Module) -> None:
        """Add a child under this name. Unlike an assignment, it renames no parameters."""
        self.add_module(child_name, child_cell)

    def update_parameters_name(self, prefix: str = "", recurse: bool = True) -> None:
        """Name each parameter by `prefix` and its attribute path."""
        prefix_names(self, prefix, recurse)

    def parameters_and_names(
        self, name_prefix: str = "", expand: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Each parameter once, with its attribute path.

        Once a single process has compiled it for one rank of a pipeline, only that stage's.
        """
        elsewhere = vars(self).get("_on_other_stages", ()) if current().config.stages > 1 else ()
        pairs = self.named_parameters(name_prefix, expand)
        return (pair for pair in pairs if getattr(pair[1], "name", None) not in elsewhere)

    def get_parameters(self, expand: bool = True) -> Iterator[Any]:
        """Each parameter once, including those of all descendants unless `expand` is false."""
        return (parameter for _, parameter in self.named_parameters(recurse=expand))

    def trainable_params(self, recurse: bool = True) -> list[Any]:
        """The parameters that require a gradient."""
        return [p for p in self.get_parameters(recurse) if p.requires_grad]

    def untrainable_params(self, recurse: bool = True) -> list[Any]:
        """The parameters that require no gradient, such as moving statistics."""
        return [p for p in self.get_parameters(recurse) if not p.requires_grad]

    def parameters_dict(self, recurse: bool = True) -> OrderedDict[str, Any]:
        """The parameters by name. Two with one name are an error."""
        pairs: list[tuple[str, Any]] = list(self.named_parameters(recurse=recurse))
        ParameterTuple(parameter for _, parameter in pairs)
        return OrderedDict((parameter.name or path, parameter) for path, parameter in pairs)

    def check_names(self) -> None:
        """Raise if two parameters have one name."""
        ParameterTuple(self.get_parameters())

    def check_names_and_refresh_name(self) -> None:
        """If two parameters have one name, name all by their paths."""
        names = [parameter.name for parameter in self.get_parameters()]
        if len(set(names)) < len(names):
            self.update_parameters_name()

    def update_cell_prefix(self) -> None:
        """Set each descendant's `param_prefix` to its path from this cell."""
        for path, cell in self.cells_and_names():
            vars(cell)["param_prefix"] = path

    def init_parameters_data(self, auto_parallel_mode: bool = False) -> None:
        """Accepted and without effect: each parameter is initialized when it is first used."""

    @property
    def _cells(self) -> dict[str, Any]:
        """MindSpore's name for the table of children."""
        return module_tables(self)[2]

    @property
    def _params(self) -> dict[str, Any]:
        """MindSpore's name for the table of the cell's own parameters."""
        return module_tables(self)[0]

    def _get_attr_from_cell(self, network: object) -> None:
        """Wrappers call this to take over the compiler's options, of which there are none."""

    def cells(self) -> ValuesView[Any]:
        """The direct children."""
        return self.name_cells().values()

    def name_cells(self) -> OrderedDict[str, Any]:
        """The direct children, by attribute name."""
        return OrderedDict(self.named_children())

    def cells_and_names(
        self, cells: Any = None, name_prefix: str = ""
    ) -> Iterator[tuple[str, Any]]:
        """This cell and its descendants with their paths, skipping those in the set `cells`."""
        return self.named_modules(cells, name_prefix)

    def set_train(self, mode: bool = True) -> Self:
        """Switch this cell and its descendants to training, or to evaluation. Returns the cell."""
        return self.train(mode)

    def set_grad(self, requires_grad: bool = True) -> Self:
        """Sets a flag that nothing reads: gradients are recorded whenever they are needed."""
        self.requires_grad = requires_grad
        return self

    def set_auto_parallel(self) -> None:
        """Accepted and without effect: the context decides."""

    def to_float(self, dst_type: torch.dtype) -> Self:
        """Compute in this type: inputs and weights are cast on use, and stored as before."""
        if dst_type not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"to_float at {user_line()} takes float16, bfloat16 or float32.")
        for module in self.modules():
            if isinstance(module, Cell):
                module._compute_dtype = dst_type
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Plan for these inputs without computing, and fill `parameter_layout_dict`."""
        from .._planning.explanation import compile_net

        compile_net(self, args, kwargs)

    def compile_and_run(self, *args: Any, **kwargs: Any) -> Any:
        """The same as calling the cell."""
        return self(*args, **kwargs)

    def shard(self, in_strategy: Any, out_strategy: Any = None, parameter_plan: Any = None) -> Self:
        """Fix the layouts of the inputs, the outputs and the named parameters. Returns the cell.

        Args:
            in_strategy: For each input, into how many blocks each dimension is split, or a
                `Layout`, or None to leave it as it is.
            out_strategy: The same for each output.
            parameter_plan: Maps names of parameters to such entries.

        Example:
            >>> import mstorch as ms
            >>> ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
            >>> def rank():
            ...     dense = ms.nn.Dense(4, 6).shard((None,), parameter_plan={"weight": (2, 1)})
            ...     dense(ms.ops.ones((8, 4)))
            ...     return dense.weight.sharding
            >>> print(ms.simulate(rank, 2)[0])
            [6/2, 4]
        """
        self._sharded = Sharded.of(self, in_strategy, out_strategy, parameter_plan)
        return self

    def recompute(self, *, mode: bool = True, **hints: Any) -> Self:
        """Run again in backward, with the same dropout masks, in place of keeping activations."""
        if unknown := set(hints) - _RECOMPUTE_HINTS:
            raise ValueError(f"recompute at {user_line()} has no option {sorted(unknown)[0]!r}.")
        self._recomputes = mode
        return self

    def set_comm_fusion(self, fusion_type: int, recurse: bool = True) -> Self:
        """Accepted and without effect: gradients are bucketed by size."""
        return self

    def set_data_parallel(self) -> None:
        """Accepted and without effect: operators without a strategy keep the batch sharded."""

    def set_jit_config(self, jit_config: Any) -> None:
        """Accepted and without effect: nothing is compiled."""

    def set_inputs(self, *inputs: Any, **kwargs: Any) -> None:
        """Store example inputs for `get_inputs`. They do not limit the shapes that can run."""
        vars(self)["_declared_inputs"] = (*inputs, *kwargs.values())

    def get_inputs(self) -> Any:
        """What was given to `set_inputs`, or None."""
        return vars(self).get("_declared_inputs")

    def add_flags(self, **flags: Any) -> Self:
        """Set attributes that `get_flags` reports. `fp16`, `bf16` and `fp32` act as `to_float`."""
        self._flags.update(flags)
        vars(self).update(flags)
        for name, dtype in _FLOAT_FLAGS.items():
            if flags.get(name):
                self._compute_dtype = dtype
        return self

    def add_flags_recursive(self, **flags: Any) -> Self:
        """Apply `add_flags` to this cell and all its descendants. Returns the cell."""
        for module in self.modules():
            if isinstance(module, Cell):
                module.add_flags(**flags)
        return self

    def get_flags(self) -> dict[str, Any]:
        """The flags that `add_flags` has set, by name."""
        return self._flags

    @cached_property
    def cls_name(self) -> str:
        """The name of the cell's class."""
        return type(self).__name__

    def get_sub_cell(self, target: str) -> Any:
        """The descendant at a dotted path, such as "encoder.0.dense"."""
        return self.get_submodule(target)

    def extend_repr(self) -> str:
        """The text that `repr` shows after the class name. Override it to show a cell's options."""
        return ""

    def extra_repr(self) -> str:
        """torch's name for `extend_repr`."""
        return self.extend_repr()

    def named_modules(self, memo: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in torch. DDP and FSDP begin with this, and are refused around the global view."""
        if (wrapper := running_wrapper()) and position(rank := current())[1] > 1:
            weights = module_tables(self)[0].values()
            if rank.config.global_view or options_of(self) or any(map(is_sharded, weights)):
                refuse_wrapper(wrapper)
        return super().named_modules(memo, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Accept the dotted names of a ParameterTuple, which torch takes for missing children."""
        for key, parameter in module_tables(self)[0].items():  # An optimizer's keys are names.
            released = prefix + released_name(parameter, key)
            if prefix + key not in state_dict and released in state_dict:
                state_dict[prefix + key] = state_dict.pop(released)
        state_dict.update(dtensor.adopt_stored(current(), state_dict))
        super()._load_from_state_dict(state_dict, prefix, *args)
        own, unexpected = {prefix + name for name in module_tables(self)[0]}, args[3]
        unexpected[:] = [key for key in unexpected if key not in own]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Tensors with a layout are saved as DTensors that share their memory, where possible."""
        before, rank = len(destination), current()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in [] if keep_vars else list(destination)[before:]:
            destination[key] = dtensor.saved(rank, destination[key])


_HOLE = torch.empty(0)


def _is_value(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, int, float)) and not isinstance(
        value, torch.nn.Parameter
    )


def _by_input(cell: Cell, args: tuple[Any, ...], answer: Any, count: int) -> list[Any]:
    """A gradient or None for each tensor among `args`, from what `bprop` returned."""
    answers = list(answer) if isinstance(answer, (tuple, list)) else [answer]
    if len(answers) == len(args):
        pairs: list[tuple[Any, Any]] = [
            (tensors_in(arg), tensors_in(grad)) for arg, grad in zip(args, answers)
        ]
        answers = [g for tensors, grads in pairs if tensors for g in grads or [None] * len(tensors)]
    if len(answers) != count:
        raise TypeError(
            f"{type(cell).__name__}.bprop, reached from {user_line()}, must return a gradient for "
            f"each of the {len(args)} inputs, not {len(answers)}."
        )
    return answers
