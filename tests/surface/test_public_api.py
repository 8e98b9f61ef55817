"""The public API as editors, type checkers, `help` and pickle see it."""

import ast
import doctest
import importlib
import importlib.util
import inspect
import pickle
import pkgutil
import re
import subprocess
import sys
from functools import cached_property, partial
from pathlib import Path

import pytest

import mstorch as ms
from support import ROOT

MODULES = [
    ms,
    *(
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(ms.__path__, "mstorch.")
        if "._" not in found.name
    ),
]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "mstorch"


def exported():
    """Each public object once, under the first of its names."""
    found = {}
    for module in MODULES:
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            found.setdefault(id(value), (f"{module.__name__}.{name}", value))
    return dict(found.values())


def members():
    """The public methods and properties that mstorch defines on public classes and their bases."""
    classes = [value for value in exported().values() if inspect.isclass(value)]
    owners = dict.fromkeys(base for cls in classes for base in cls.__mro__ if is_ours(base))
    kinds = (property, cached_property, staticmethod, classmethod)
    return [
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if not name.startswith("_") and (inspect.isfunction(value) or isinstance(value, kinds))
    ]


def path_of(owner, name):
    return f"{owner.__module__}.{owner.__qualname__}.{name}"


def is_function_or_class(value):
    return callable(value) and (inspect.isroutine(value) or isinstance(value, (type, partial)))


def functions_and_classes():
    found = exported() | {path_of(owner, name): getattr(owner, name) for owner, name in members()}
    return {path: value for path, value in found.items() if is_function_or_class(value)}


def syntax_of(module):
    return ast.parse(Path(module.__file__).read_text("utf-8"))


def has_literal_all(module):
    tree = syntax_of(module)
    if len(tree.body) == 1 and module.__doc__:  # A package that only holds submodules.
        return True
    uses = [node for node in ast.walk(tree) if getattr(node, "id", None) == "__all__"]
    changes = [node for node in uses if isinstance(node.ctx, ast.Store)]
    lists = [
        node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and node.targets == changes
        if isinstance(node.value, ast.List)
    ]
    # The comparison also finds a list that was extended afterwards.
    return bool(lists) and [getattr(e, "value", None) for e in lists[0].elts] == module.__all__


def test_every_all_is_one_literal_list():
    assert [module.__name__ for module in MODULES if not has_literal_all(module)] == []


def test_a_package_lists_the_names_that_it_star_imports():
    unlisted = []
    for module in (module for module in MODULES if hasattr(module, "__path__")):
        for node in ast.walk(syntax_of(module)):
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                path = "." * node.level + (node.module or "")
                source = importlib.import_module(path, module.__package__)
                if source in MODULES:
                    names = sorted(set(source.__all__) - set(module.__all__))
                    unlisted += [f"{module.__name__}.{name}" for name in names]
    assert unlisted == []


def test_importing_the_package_loads_neither_torch_nor_the_engine():
    code = "import sys, mstorch._cli; assert not {'torch', 'mstorch._runtime'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def has_docstring(owner, name):
    """An override may rely on the docstring of a base, but not on one of torch's."""
    bases = [base for base in owner.__mro__ if is_ours(base) and name in vars(base)]
    return any(getattr(base, name).__doc__ for base in bases)


def has_own_docstring(value):
    """Dataclasses and named tuples are given their signature as one, which does not count."""
    return value.__doc__ and not re.fullmatch(rf"{value.__name__}\(.*\)", value.__doc__)


def test_everything_public_has_a_docstring():
    bare = [module.__name__ for module in MODULES if not module.__doc__]
    for path, value in exported().items():
        if is_ours(value) and is_function_or_class(value) and not has_own_docstring(value):
            bare.append(path)
    bare += [path_of(*member) for member in members() if not has_docstring(*member)]
    assert bare == []


def with_examples():
    """Each under its own name. Those of torch's classes are not ours to run."""
    found = functions_and_classes().values()
    return {v.__qualname__: v for v in found if is_ours(v) and ">>> " in (v.__doc__ or "")}


ENTRY_POINTS = """parallelize explain record verify simulate local_map shard reshard Primitive.shard
    Cell.shard Layout AutoParallel Model set_auto_parallel_context init save load from_pretrained
    full_state_dict data_shard capture""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_entry_point_documents_each_argument(name):
    value = with_examples()[name]
    arguments = inspect.signature(value).parameters.keys() - {"self", "options"}
    assert arguments <= set(re.findall(r"^ +(\w+): ", value.__doc__, re.M))


@pytest.mark.parametrize("name", with_examples())
def test_a_docstrings_example_runs(name, monkeypatch):
    monkeypatch.setattr(ms.communication.GlobalComm, "INITED", ms.communication.GlobalComm.INITED)
    example = doctest.DocTestParser().get_doctest(with_examples()[name].__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_functions_and_classes_have_their_own_names():
    names = {
        path: getattr(value, "__qualname__", "<none>") + getattr(value, "__name__", "<none>")
        for path, value in functions_and_classes().items()
    }
    assert [path for path, name in names.items() if "<" in name] == []


def survives_pickling(value):
    try:
        copy = pickle.loads(pickle.dumps(value))
    except (pickle.PicklingError, AttributeError):
        return False
    return copy == value if inspect.ismethod(value) else copy is value


def test_functions_and_classes_pickle():
    values = functions_and_classes() | {"+": ms.Tensor.__add__, "+=": ms.Tensor.__iadd__}
    assert [path for path, value in values.items() if not survives_pickling(value)] == []


TYPES = {
    "nn.Dense": r"def \(in_channels: .*\) -> mstorch\.nn\.[\w.]+\.Dense",
    "ops.MatMul": r"def \(transpose_a: .*\) -> mstorch\.ops\.[\w.]+\.MatMul",
    "ops.add": r"(Overload\()?def \(input: .*Tensor.*\) -> .*",
    "ms.Model": r"def \(network: torch\..*\) -> mstorch\.train\.model\.Model",
    "ms.checkpoint.save": r"Overload\(def \(folder: .*PathLike.*, net: torch\..*Future.*\)",
    "ms.parallel.load_checkpoint": r"def \(ckpt_file_name: .*\) -> .*",
    "ms.Tensor([1.0])": r"mstorch\.common\.tensor\.Tensor",
    "ms.Parameter(ms.Tensor([1.0]))": r"mstorch\.common\.parameter\.Parameter",
    "ms.Tensor([1.0]).sum(axis=0, keepdims=True)": r".*mstorch\.common\.tensor\.Tensor.*",
    "(2 * ms.Tensor([1.0]))[0].reshape(1).asnumpy()": r".*numpy\.ndarray.*",
}
TYPOS = ["nn.Dnese", "ops.MatMull", "ms.Modle", "ms.parallel.reshrad", "ms.Tensor([1.0]).asnumyp"]


def uses_mypy(test):
    return pytest.mark.slow(pytest.mark.xdist_group("mypy")(test))


@pytest.fixture(scope="module")
def mypy_says(tmp_path_factory):
    """mypy's notes and errors on a user's script, as (line of the script, kind, message)."""
    if importlib.util.find_spec("mypy") is None:
        pytest.skip("mypy is not installed")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    lines = [
        "def readme() -> None:",  # Its `nn` is torch's.
        *(f"    {line}" for line in example.splitlines()),
        "import mstorch as ms",
        "from mstorch import nn, ops",
        *(f"reveal_type({expression})" for expression in TYPES),
        *TYPOS,
        *(f"ms.{name}" for name in ms.__all__),
    ]
    script = tmp_path_factory.mktemp("user") / "users_script.py"
    script.write_text("\n".join(lines) + "\n", "utf-8")
    # From the root, mypy finds the package, the project's settings and its cache.
    command = [sys.executable, "-m", "mypy", "--no-color-output", str(script)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = re.findall(r"users_script\.py:(\d+): (error|note): (.*)", done.stdout)
    assert found, done.stdout + done.stderr
    return [(lines[int(number) - 1], kind, message) for number, kind, message in found]


@uses_mypy
@pytest.mark.parametrize("expression", TYPES)
def test_mypy_sees_the_type(mypy_says, expression):
    (message,) = [text for line, _, text in mypy_says if line == f"reveal_type({expression})"]
    assert re.fullmatch(f'Revealed type is "{TYPES[expression]}"', message)


@uses_mypy
@pytest.mark.parametrize("typo", TYPOS)
def test_mypy_flags_a_typo(mypy_says, typo):
    assert any(line == typo and "has no attribute" in text for line, _, text in mypy_says)


@uses_mypy
def test_mypy_accepts_the_readme_example_and_every_top_level_name(mypy_says):
    errors = [(line, text) for line, kind, text in mypy_says if kind == "error"]
    assert [(line, text) for line, text in errors if line not in TYPOS] == []
