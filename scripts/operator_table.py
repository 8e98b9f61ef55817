"""Prints docs/operators.md from the sharding rules: `python scripts/operator_table.py`."""

# ruff: noqa: E501  The rows of a Markdown table cannot be wrapped.

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import torch

from mstorch import nn, ops
from mstorch._runtime.dispatch import REWRITES, RULES, Example, Rule, Sample
from mstorch.ops import auto_generate

INTRODUCTION = """# Operators

`python scripts/operator_table.py > docs/operators.md` writes this page from the sharding rules.

A rule belongs to a function, so a primitive, its functional form, the Tensor method and torch's own
function share one. Each row shows a rule's signature on one of its examples:

- Dimensions with one letter are sharded together, any number of ways. `-` is a dimension that stays
  replicated: a strategy must give it 1, and an input that arrives sharded there is redistributed.
- A sharded letter that the result lacks leaves a partial sum, which its first consumer takes.
- Where a letter under "Exchanges on" is sharded, the operator communicates by itself: it combines
  maxima or statistics, or fetches halos or rows.

Any other function gathers its inputs and runs replicated. So does a call in which nothing may stay
sharded, such as sorting a vector. `explain` marks both, and `strict=True` refuses them.
"""


BATCHED = """## Batch dimensions

These operators of torch share one rule. Their batch dimensions stay sharded, and torch's own kernel
runs on each shard. The dimensions that they work on, and their weights, are replicated. Where a
kernel checks values, as `inv` does for a singular matrix, every rank raises its error.

`randn_like`, `normal_` and torch's other draws in a tensor's shape give torch's own numbers. Each
rank draws the global tensor for a moment, and keeps its shard. The dropout between recurrent layers
is drawn in that way, so on a GPU its masks are not cuDNN's.
"""


FLASH = """## FlashAttentionScore

`ops.FlashAttentionScore` and `ops.flash_attention_score` compute
`softmax(scale_value * (query @ key.T + real_shift)) @ value` with torch's fused attention, in any
floating type. The shift is scaled too, which is what mindformers expects. MindSpore has the
operator only for Ascend, so the tests compare with this formula and not with its kernel.

| Argument | Meaning |
| --- | --- |
| `input_layout` | `BSH`, `SBH`, `BNSD`, `BSND`, or with `actual_seq_qlen` and `actual_seq_kvlen` `TND` and `TH`. Keys may have fewer heads than queries, and values another depth. |
| `attn_mask` | Nonzero hides a key. A query that sees no key gives zeros. |
| `sparse_mode` 0, 1 | The mask; in mode 0 also the band of `pre_tokens` and `next_tokens`. With no mask, mode 0 hides nothing. |
| `sparse_mode` 2, 3, 4 | Causal from the first key, causal from the last, and the band from the last. The mask must be given, and is not read. |
| `sparse_mode` 5 | The mask, and causal from the last key outside each row's `prefix` |
| `keep_prob` | Dropout by the bits of `drop_mask`, or without one by position. It keeps the scores for backward. |

The queries' entry of a strategy decides, and may shard the batch, the heads and the sequence. The
other entries need only their number of dimensions. Each rank gets all the keys of its rows, and
the fewest key heads that serve its query heads. Only a plain causal or unmasked call is free of a
mask of queries by keys. The first two results are computed when they are read.

These raise: `padding_mask`; modes 6 to 8; a `real_shift` of only the last 1,024 rows; ring
attention with no mask, which reorders the sequence; `actual_seq_qlen` in other layouts; and in `TND`
and `TH` a shift, a `drop_mask` or a mask in mode 0, 1 or 5. `inner_precise` has no effect.
"""


def is_entry(rule: Rule) -> bool:
    return ".batched." in rule.family


def entries() -> Iterator[str]:
    """A paragraph for each table of operators with batch dimensions."""
    for family in sorted({rule.family for rule in RULES.values() if is_entry(rule)}):
        summary = (importlib.import_module(family).__doc__ or "").splitlines()[0]
        declared = names(function for function, rule in RULES.items() if rule.family == family)
        yield textwrap.fill(f"- {summary} {code(declared)}", 100, subsequent_indent="  ")


def filled(value: Any) -> Any:
    """An example's argument, with an empty tensor for each sample."""
    if isinstance(value, Sample):
        return torch.empty(
            [int(d) if d.isdigit() else 8 for d in value.dims.split()], device="meta"
        )
    return type(value)(map(filled, value)) if isinstance(value, (list, tuple)) else value


def described(rule: Rule, example: Example) -> tuple[str, str]:
    """The signature on an example, and the letters that the rule's own code combines."""
    args, kwargs = filled(example.args), {k: filled(v) for k, v in example.kwargs.items()}
    signature = rule.bind(args, kwargs)
    if signature is None:
        return "", ""
    letters: dict[str | None, str] = {None: "-"}

    def tensor(dims: Any) -> str:
        names = (letters.setdefault(d.factor, chr(ord("a") + len(letters) - 1)) for d in dims)
        return "".join(names) or "()"

    sides = [", ".join(map(tensor, side)) for side in (signature.inputs, signature.outputs)]
    return " -> ".join(sides), " ".join(
        sorted(letters[f] for f in signature.custom if f in letters)
    )


def names(functions: Iterable[Any]) -> list[str]:
    found = (getattr(function, "__name__", "").strip("_") for function in functions)
    found = (re.sub("^(linalg|fft|special)_", r"\1.", name) for name in found)
    return sorted({name for name in found if name.replace(".", "").isidentifier()})


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def operators_in(method: Any) -> Iterator[Any]:
    """The functions that a method's source gives to `_run`, or takes from a family of rules."""
    for run, path in re.findall(r"(_run\(\s*)?\b([a-zA-Z][\w.]*)", inspect.getsource(method)):
        first, *rest = path.split(".")
        found = reduce(lambda a, b: getattr(a, b, None), rest, method.__globals__.get(first))
        if callable(found) and (run or "._rules." in str(getattr(found, "__module__", ""))):
            yield found


def primitives() -> dict[Rule, list[str]]:
    """The primitives that run each rule: those whose class names one of its functions."""
    found = defaultdict(list)
    for name in sorted(set(ops.operations.__all__)):
        kind = getattr(ops, name)
        if not (isinstance(kind, type) and issubclass(kind, ops.Primitive)):
            continue
        members = [m for base in kind.__mro__ for m in vars(base).values()]
        functions = [m.__func__ for m in members if isinstance(m, staticmethod)]
        for method in filter(inspect.isfunction, members):
            functions += operators_in(method)
        for rule in {RULES[function] for function in functions if function in RULES}:
            found[rule].append(name)
    return found


def families() -> dict[str, list[str]]:
    """The rows of the table, by the module that declares their rules."""
    functions = defaultdict(list)
    for function, rule in RULES.items():
        # A rule without examples is another spelling of one that has some.
        if rule.examples and not is_entry(rule):
            functions[rule].append(function)
    rows, users = defaultdict(list), primitives()
    for rule, declared in functions.items():
        forms = (described(rule, example) for example in rule.examples)
        signature, custom = max(forms, key=lambda form: (bool(form[1]), len(form[0])))
        shown = f"`{signature}`" if signature else ""
        cells = code(users[rule]), code(names(declared)), shown, custom
        rows[rule.family].append(f"| {' | '.join(cells)} |")
    return rows


def is_operator(function: Any) -> bool:
    """torch's collectives have rewrites too, which only refuse sharded tensors."""
    return not re.search("distributed|c10d|dtensor", str(getattr(function, "__module__", "")))


def page() -> str:
    parts = [INTRODUCTION]
    for family, rows in sorted(families().items()):
        summary = (importlib.import_module(family).__doc__ or "").splitlines()[0]
        title = family.rpartition(".")[2].replace("_", " ").capitalize()
        header = "| Primitives | Functions | Signature | Exchanges on |\n| --- | --- | --- | --- |"
        parts.append("\n".join([f"## {title}\n\n{summary}\n\n{header}", *sorted(rows), ""]))
    parts.append("\n".join([BATCHED, *entries(), ""]))
    parts.append(FLASH)
    lists = {
        "Composed from the rules above": names(filter(is_operator, REWRITES)),
        "Primitives in `ops`": sorted(set(ops.operations.__all__)),
        "Functions in `ops`": sorted(set(ops.functional.__all__)),
        "Further primitives in `ops.auto_generate`": sorted(auto_generate.__all__),
        "Names in `nn`": sorted(nn.__all__),
    }
    for title, words in lists.items():
        parts.append(f"## {title}\n\n{textwrap.fill(code(words), 100)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
