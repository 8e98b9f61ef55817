"""One flat Python function for each part of a tape.

A tensor in fixed memory is a constant of the function. Any other is a variable, and its views are
taken when they are first needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from types import CodeType

import torch
from torch import Tensor, UntypedStorage

from ..base import Function
from ..comm import relaying
from . import cuda_graphs
from .hosts import Diverged, call_within, changed_answer, require_form
from .pool import Life, Places
from .rewriting import Work
from .tape import (
    Entry,
    Expected,
    Origin,
    Same,
    Sketch,
    Symbol,
    Tagged,
    View,
    leaves_of,
    mapped,
    view_in,
)


def _retyped(root: Tensor, view: View, shift: int) -> Tensor:
    """`shift` is the byte of the root's storage from which the view's offset counts."""
    return view.of(root.untyped_storage(), shift)


_HELPERS = {
    "as_strided": torch.as_strided,
    "blank": torch.empty_strided,
    "detach": torch.detach,
    "retyped": _retyped,
    "within": call_within,
    "require_form": require_form,
    "changed_answer": changed_answer,
    "Diverged": Diverged,
    "relaying": relaying,
}


class Program:
    """`run(argument, grad, seed, carried)` returns results, gradients and what it carries."""

    def __init__(self, work: Work, lives: dict[int, Life], places: Places, part: int) -> None:
        writer = _SourceWriter(work, lives, places, part)
        source = "\n    ".join(["def run(argument, grad, seed, carried):", *writer.lines])
        self.code: CodeType = compile("\n".join([*writer.definitions, source]), "<replay>", "exec")
        self.has_graphs = bool(writer.definitions)
        self.constants, self.places = writer.constants, places
        memories = work.tape.memories
        self.storages = {
            n: memories[n].value if n in work.folded else memories[n].storage for n in lives
        }

    def bind(self, pool: UntypedStorage, start: int) -> Function:
        """The function, with its temporaries in `pool` from byte `start`. Dispatch must be off."""
        made: dict[View, Tensor] = {}

        def real(item: object) -> object:
            if isinstance(item, Tagged):
                return item.put_on(self._tensor(item.view, pool, start))
            if isinstance(item, View):
                if item not in made:
                    made[item] = self._tensor(item, pool, start)
                return made[item]
            if isinstance(item, Sketch):
                return torch.empty_strided(
                    item.shape, item.strides, dtype=item.dtype, device="meta"
                )
            return item.value if isinstance(item, Same) else item

        with torch.inference_mode(False):
            names: dict[str, object] = {
                f"c{i}": mapped(real, c) for i, c in enumerate(self.constants)
            }
        names |= _HELPERS | {"__name__": __name__}
        names["graph"] = cuda_graphs.Graphs() if self.has_graphs else None
        exec(self.code, names)
        run = names.pop("run")
        assert callable(run)
        return run

    def _tensor(self, view: View, pool: UntypedStorage, start: int) -> Tensor:
        if (storage := self.storages[view.memory]) is not None:
            return view.of(storage)
        return view.of(pool, start + self.places.starts[view.memory])


class _SourceWriter:
    def __init__(self, work: Work, lives: dict[int, Life], places: Places, part: int) -> None:
        self.work, self.lives, self.places = work, lives, places
        self.lines: list[str] = []
        self.constants: list[object] = []
        self.variables: dict[int, dict[object, str]] = {}  # for a memory: of its root and its views
        self.symbols: dict[Symbol, int] = {}  # the number of the last entry that uses each
        self.split = split = len(work.parts[0])
        for number, entry in enumerate(work.entries):
            used = (item for item in leaves_of((entry.args, entry.kwargs)))
            at = number + (number >= split)
            self.symbols |= {item: at for item in used if isinstance(item, Symbol)}
        self.dying = defaultdict[int, list[object]](list)
        for item, last in (*((n, life.last) for n, life in lives.items()), *self.symbols.items()):
            self.dying[last].append(item)
        if part:
            self._take_carried()
        self.definitions: list[str] = []  # of the functions that become CUDA graphs
        numbered = enumerate(work.parts[part], part * (split + 1))
        for joins, run in groupby(numbered, lambda pair: self._joins_graph(pair[1])):
            start, pairs = len(self.lines), list(run)
            for number, entry in pairs:
                self._entry(entry, number)
                self._free(number)
            if joins and len(pairs) >= cuda_graphs.SHORTEST:
                name, body = f"g{pairs[0][0]}", self.lines[start:]
                self.definitions.append("\n    ".join([f"@graph\ndef {name}():", *body]))
                self.lines[start:] = [f"{name}()"]
        self._end(part)

    def _is_fixed(self, memory: int) -> bool:
        is_lasting = self.work.tape.memories[memory].storage is not None
        return is_lasting or memory in self.work.folded or memory in self.places.starts

    def _joins_graph(self, entry: Entry) -> bool:
        if not (self.work.in_graphs and cuda_graphs.may_join(entry, self.work.tape.memories)):
            return False
        return all(self._is_fixed(self.work.placed(view).memory) for view in entry.views)

    def _carried(self) -> list[str]:
        """What the backward pass needs of the call."""
        memories = (n for n, life in self.lives.items() if life.first <= self.split < life.last)
        made = {entry.result for entry in self.work.parts[0] if isinstance(entry.result, Symbol)}
        symbols = (s for s, last in self.symbols.items() if s in made and last > self.split)
        return [f"m{n}" for n in memories if not self._is_fixed(n)] + [
            f"s{symbol.number}" for symbol in symbols
        ]

    def _take_carried(self) -> None:
        names = self._carried()
        self.lines += [f"[{', '.join(names)}] = carried", "carried.clear()"]
        for number in (int(name[1:]) for name in names if name[0] == "m"):
            self.variables[number] = {self.work.tape.memories[number].first: f"m{number}"}

    def _constant(self, value: object) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def _root(self, number: int) -> dict[object, str]:
        if number not in self.variables:
            memory = self.work.tape.memories[number]
            first, name = memory.first, f"m{number}"
            if memory.source:
                self.lines.append(f"{name} = {memory.source[0]}[{memory.source[1]}]")
            else:
                options = f"dtype={self._constant(first.dtype)}, "
                options += f"device={self._constant(memory.device)}"
                self.lines.append(f"{name} = blank({first.shape}, {first.strides}, {options})")
            self.variables[number] = {first: name}
        return self.variables[number]

    def _variable(self, view: View) -> str:
        known, memory = self._root(view.memory), self.work.tape.memories[view.memory]
        if view not in known:
            first, root = memory.first, f"m{view.memory}"
            start = "0"  # of the offsets, in the root's elements
            if memory.origin is Origin.GIVEN or first.offset:
                start = f"{root}.storage_offset() - {first.offset}"
            if view.dtype == first.dtype:
                call = f"as_strided({root}, {view.shape}, {view.strides}, {start} + {view.offset})"
            else:
                shift = f"({start}) * {first.dtype.itemsize}"
                call = f"retyped({root}, {self._constant(Same(view, id(view)))}, {shift})"
            known[view] = f"{root}_{len(known)}"
            self.lines.append(f"{known[view]} = {call}")
        return known[view]

    def _placed(self, item: object) -> object:
        if isinstance(item, Tagged):
            return Tagged(self.work.placed(item.view), item.kind, item.attributes)
        return self.work.placed(item) if isinstance(item, View) else item

    def _varies(self, item: object) -> bool:
        view = view_in(item)
        return not self._is_fixed(view.memory) if view else isinstance(item, Symbol)

    def _text(self, value: object) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        if not any(map(self._varies, leaves_of(value))):
            return self._constant(value)
        if isinstance(value, Symbol):
            return f"s{value.number}"
        if isinstance(value, (View, Tagged)):
            return self._fresh(value) if isinstance(value, Tagged) else self._variable(value)
        if isinstance(value, dict):
            pairs = (f"{self._constant(key)}: {self._text(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        assert isinstance(value, (tuple, list))
        items = "".join(f"{self._text(item)}, " for item in value)
        if hasattr(value, "_fields"):
            return f"{self._constant(type(value))}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def _fresh(self, item: View | Tagged) -> str:
        """A tensor object of its own, which Python may keep and change."""
        view = item.view if isinstance(item, Tagged) else item
        is_constant = self.work.tape.memories[view.memory].origin is Origin.CONSTANT
        text = f"{self._text(view)}.clone()" if is_constant else f"detach({self._text(view)})"
        return f"{self._constant(item.put_on)}({text})" if isinstance(item, Tagged) else text

    def _call(self, entry: Entry) -> tuple[str, bool]:
        """The text, and whether the call makes its result."""
        func, kwargs, makes = entry.quick or entry.func, entry.kwargs, True
        if entry.into and entry.makes:
            memory = entry.makes[0].memory
            if memory in self.work.homes or memory in self.places.starts:
                func, kwargs, makes = entry.into[0], {**kwargs, entry.into[1]: entry.result}, False
        words = [self._text(mapped(self._placed, arg)) for arg in entry.args]
        words += [f"{key}={self._text(mapped(self._placed, v))}" for key, v in kwargs.items()]
        if entry.context:
            words[:0] = self._constant(entry.context), self._constant(func)
        return f"{'within' if entry.context else self._constant(func)}({', '.join(words)})", makes

    def _entry(self, entry: Entry, number: int) -> None:
        (call, makes), result = self._call(entry), entry.result
        if isinstance(result, Expected):
            problem = "Diverged" if number < self.work.trial else "changed_answer"
            differs = f"{call} != {self._constant(Same(result.value, 0))}"
            self.lines.append(f"if {differs}: raise {problem}({entry.line!r})")
        elif isinstance(result, Symbol) and result in self.symbols:
            self.lines.append(f"s{result.number} = {call}")
        elif makes and entry.makes:
            self._bind(entry, call)
        else:
            self.lines.append(call)
        if number + 1 == self.work.trial:
            self.lines.append("relaying.relay.end_trial()")

    def _bind(self, entry: Entry, call: str) -> None:
        is_one = isinstance(entry.result, View)
        self.lines += [] if is_one else [f"r = {call}"]
        for path, view in _paths(entry.result, call if is_one else "r"):
            if view in entry.makes and view.memory in self.places.starts:
                self.lines.append(f"{self._text(view)}.copy_({path})")
            elif view in entry.makes and view.memory not in self.variables:
                self.lines.append(f"m{view.memory} = {path}")
                self.variables[view.memory] = {view: f"m{view.memory}"}
                if getattr(entry.func, "namespace", "aten") != "aten":
                    form = f"{view.shape}, {view.strides}, {entry.line!r}"
                    self.lines.append(f"require_form(m{view.memory}, {form})")
        self.lines += [] if is_one else ["del r"]

    def _free(self, number: int) -> None:
        names: list[str] = []
        for item in self.dying[number]:
            if isinstance(item, Symbol):
                names.append(f"s{item.number}")
            elif isinstance(item, int):
                names += self.variables.pop(item, {}).values()
        self.lines += [f"del {', '.join(names)}"] if names else []

    def _end(self, part: int) -> None:
        tape = self.work.tape
        grads = [] if part else [*tape.grads.values()]
        lists = [
            [self._fresh(item) if item else "None" for item in items]
            for items in (tape.parts[part].results, grads)
        ]
        lists.append(self._carried() if tape.parts[part + 1 :] else [])
        for number in (int(name[1:]) for name in lists[-1] if name[0] == "m"):
            self._root(number)
        self.lines.append("return " + ", ".join(f"[{', '.join(texts)}]" for texts in lists))


def _paths(value: object, path: str) -> Iterator[tuple[str, View]]:
    if isinstance(value, View):
        yield path, value
    elif isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, f"{path}[{key!r}]")
