"""Limits on the engine's source, which keep it typed and readable."""

import ast
import re
from collections import Counter

from radon.complexity import cc_visit

from support import ROOT

ENGINE = sorted((ROOT / "mstorch" / "_runtime").rglob("*.py"))
ROOMS = {path.parent.name for path in ENGINE} - {"_runtime"}
CACHED_CALL = {"dispatch", "execute"}  # docs/architecture.md has the measurement


def test_the_engine_seldom_says_any():
    assert sum(len(re.findall(r"\bAny\b", path.read_text())) for path in ENGINE) <= 102


def test_only_the_cached_call_has_over_15_branches():
    paths = ENGINE + sorted((ROOT / "mstorch" / "_sharding").glob("*.py"))
    blocks = [block for path in paths for block in cc_visit(path.read_text())]
    assert {b.name for b in blocks if b.letter != "C" and b.complexity > 15} == CACHED_CALL


def test_no_two_classes_of_the_engine_have_one_name():
    tops = (node for path in ENGINE for node in ast.parse(path.read_text()).body)
    names = Counter(node.name.lstrip("_") for node in tops if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_rules_communicate_only_through_their_context():
    for path in (ROOT / "mstorch" / "_rules").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        assert not {getattr(node, "attr", "") for node in nodes} & {"transport", "mesh"}, path


def test_rooms_are_entered_through_their_init():
    for path in (ROOT / "mstorch").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                parts = [*path.parts[: -node.level], *(node.module or "").split(".")]
                inner = parts[parts.index("_runtime") + 1 :] if "_runtime" in parts else []
                is_own = inner[:1] == [path.parent.name] and path in ENGINE
                if inner[1:] and inner[0] in ROOMS and not is_own:
                    offered = (ROOT / "mstorch/_runtime" / inner[0] / "__init__.py").read_text()
                    assert re.search(rf"from \. import .*\b{inner[1]}\b", offered), (path, inner)
