"""The public names of `ops` and `mint`: what editors, pickle and `inspect` see of them."""

import ast
import importlib
import inspect
import pickle
import pkgutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import mint, ops

MODULES = [
    module
    for package in (ops, mint)
    for module in (
        package,
        *(
            importlib.import_module(found.name)
            for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        ),
    )
    if "__all__" in vars(module)
]
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if inspect.isroutine(value := getattr(module, name)) or inspect.isclass(value)
}
OURS = {path: value for path, value in PUBLIC.items() if value.__module__.startswith("mstorch")}


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) + 0.5


def ours(value):
    return ms.Tensor(value) if isinstance(value, torch.Tensor) else value


def assert_same(actual, expected):
    if isinstance(expected, tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    else:
        assert actual.dtype == expected.dtype
        assert tuple(actual.shape) == tuple(expected.shape)
        np.testing.assert_allclose(actual.asnumpy(), expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_all_is_one_literal_list(module):
    (value,) = (
        node.value
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, (ast.Assign, ast.AugAssign)) and ast.unparse(node).startswith("__all__")
    )
    assert ast.literal_eval(value) == module.__all__
    assert len(set(module.__all__)) == len(module.__all__)


def test_every_name_of_a_family_is_exported_by_ops():
    for module in MODULES:
        if module.__name__.startswith("mstorch.ops.operations."):
            assert set(module.__all__) <= set(ops.operations.__all__), module.__name__
        if module.__name__.startswith("mstorch.ops.") and "auto_generate" not in module.__name__:
            missing = [n for n in module.__all__ if vars(ops).get(n) is not getattr(module, n)]
            assert not missing, module.__name__
            assert set(module.__all__) <= set(ops.__all__), module.__name__


def test_functions_and_classes_pickle_by_reference():
    assert len(OURS) > 800
    assert [path for path, f in PUBLIC.items() if pickle.loads(pickle.dumps(f)) is not f] == []


def test_each_name_is_defined_by_a_statement_of_its_module():
    defined = {
        (module, node.name)
        for module in {value.__module__ for value in OURS.values()}
        for node in ast.parse(inspect.getsource(importlib.import_module(module))).body
        if isinstance(node, (ast.FunctionDef, ast.ClassDef))
    }
    for path, value in OURS.items():
        assert value.__name__ == value.__qualname__, path
        assert (value.__module__, value.__name__) in defined, path


def test_everything_public_has_a_docstring():
    for path, value in OURS.items():
        assert value.__doc__, path
        for name in vars(value) if inspect.isclass(value) else ():
            member = getattr(value, name)
            if not name.startswith("_") and (callable(member) or isinstance(member, property)):
                assert inspect.getdoc(member), f"{path}.{name}"


def test_functions_name_their_parameters():
    variadic = {
        f.__name__
        for f in OURS.values()
        if inspect.isfunction(f) and {"args", "kwargs"} & set(inspect.signature(f).parameters)
    }
    assert variadic == {"randint", "randint_like"}  # mint's, whose `low` may be left out


@pytest.mark.parametrize(
    "function, names",
    [
        (ops.mul, "input other"),
        (ops.sqrt, "x input"),
        (ops.lerp, "input end weight"),
        (ops.reduce_sum, "x axis"),
        (ops.scatter_add, "input_x indices updates use_locking"),
        (ops.conv2d, "input weight bias stride pad_mode padding dilation groups"),
        (ops.std, "input axis ddof keepdims"),
        (mint.full, "size fill_value dtype options"),
    ],
)
def test_signatures(function, names):
    assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("kind", [ops.Add, ops.BesselK1e, ops.ScatterNdMax, ops.FastGelu])
def test_a_primitive_pickles_with_its_strategy(kind):
    copy = pickle.loads(pickle.dumps(kind().shard(((2, 1),))))
    assert (type(copy), copy.name, copy.in_strategy) == (kind, kind.__name__, ((2, 1),))


X, Y = random(3, 4) * 5, random(4)
INDEX = torch.tensor([[3, 0], [1, 1], [2, 0]])
SPELLINGS = [
    ("floor_div", "x|input y|other", (X, Y), torch.floor_divide(X, Y)),
    ("floor_mod", "x|input y|other", (X, Y), torch.remainder(X, Y)),
    ("sqrt", "x|input", (X,), X.sqrt()),
    ("identity", "x|input_x", (X,), X),
    ("transpose", "input dims|input_perm", (X, (1, 0)), X.T),
    ("tile", "input dims|multiples", (X, (2, 3)), X.tile(2, 3)),
    ("slice", "input_x|input begin size", (X, (1, 2), (2, 1)), X[1:3, 2:3]),
    ("gather_elements", "input|x dim index", (X, 1, INDEX), X.gather(1, INDEX)),
    ("repeat_interleave", "input repeats axis|dim", (X, 2, 1), X.repeat_interleave(2, 1)),
    ("sub", "input other", (X, Y), X - Y),
    ("ldexp", "x other", (X, Y), torch.ldexp(X, Y)),
]


@pytest.mark.parametrize("name, spelling, args, expected", SPELLINGS, ids=[s[0] for s in SPELLINGS])
def test_every_spelling_of_a_call(name, spelling, args, expected):
    args = [ours(arg) for arg in args]
    for release in (0, -1):
        names = [both.split("|")[release] for both in spelling.split()]
        for count in range(len(args) + 1):
            keywords = dict(reversed(list(zip(names, args))[count:]))
            assert_same(getattr(ops, name)(*args[:count], **keywords), expected)


def test_an_argument_with_two_names_needs_exactly_one():
    x = ours(X)
    assert ops.dtype(x=x) == ops.dtype(input_x=x) == ms.float32
    for call in (ops.sqrt, lambda: ops.sqrt(x, input=x), lambda: ops.slice(input=x, size=(1, 1))):
        with pytest.raises(TypeError, match=r"test_generated_names.py:\d+ needs exactly one value"):
            call()


def test_optional_arguments_reach_the_primitive(capsys):
    x = ours(X)
    assert_same(ops.round(x, 1), X.round(decimals=1))
    assert_same(ops.reduce_max(x), X.max())
    assert_same(ops.zeros((2, 3)), torch.zeros(2, 3))
    assert_same(ops.scalar_to_tensor(2), torch.tensor(2.0))
    assert_same(ops.silu(x, True), F.silu(X))
    assert_same(x, F.silu(X))
    ops.print_("a", 2)
    assert capsys.readouterr().out == "a\n2\n"


def test_mint_wrappers_agree_with_torch():
    ids, image = torch.tensor([2, 2, 0, 5, 5, 2]), random(2, 3, 7, 7)
    both = {"return_inverse": True, "return_counts": True}
    assert_same(mint.unique(ours(ids), True, True, True), torch.unique(ids, **both))
    assert_same(mint.unique_consecutive(ours(ids), **both), torch.unique_consecutive(ids, **both))
    assert_same(mint.full(size=(2,), fill_value=7), torch.full((2,), 7))
    assert_same(mint.ones(2, 3, dtype=ms.int32), torch.ones(2, 3, dtype=torch.int32))
    assert_same(mint.zeros(size=(2, 3)), torch.zeros(2, 3))
    assert_same(mint.eye(2, m=3), torch.eye(2, 3))
    for name, x, args in [
        ("max_pool2d", image, (2, 2, 0, 1, True)),
        ("max_pool2d", image, (3, 2, 1, 1, False, True)),
        ("adaptive_max_pool1d", image[0], (3, True)),
        ("adaptive_max_pool2d", image, ((3, 2),)),
    ]:
        assert_same(getattr(mint.nn.functional, name)(ours(x), *args), getattr(F, name)(x, *args))
