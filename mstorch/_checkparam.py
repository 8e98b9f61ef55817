"""MindSpore's private checks of arguments, which real programs import.

Each returns the value. Version 1 has them in the classes `Validator` and `Rel`, and version 2 in
the module, so here all three are the module.
"""

from __future__ import annotations

import inspect
import math
import operator
import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial, wraps
from numbers import Integral
from typing import Any, TypeVar

from ._missing import explain_missing
from ._runtime.base import user_line

T = TypeVar("T")
Kinds = Any  # a class, or several in a list or tuple

EQ, NE, LT, LE, GT, GE, INC_NEITHER, INC_LEFT, INC_RIGHT, INC_BOTH, IN, NOT_IN = range(1, 13)
_RELATIONS: dict[int, tuple[str, Callable[[Any, Any], bool]]] = {
    EQ: ("==", operator.eq),
    NE: ("!=", operator.ne),
    LT: ("<", operator.lt),
    LE: ("<=", operator.le),
    GT: (">", operator.gt),
    GE: (">=", operator.ge),
    IN: ("in", lambda value, values: value in values),
    NOT_IN: ("not in", lambda value, values: value not in values),
}
_SIGNS = {"positive": GT, "negative": LT, "non_positive": LE, "non_negative": GE}
_ENDS = {INC_NEITHER: (GT, LT), INC_LEFT: (GE, LT), INC_RIGHT: (GT, LE), INC_BOTH: (GE, LE)}

Validator = Rel = sys.modules[__name__]


def _complaint(name: str | None, owner: str | None, wanted: str, value: object) -> str:
    where = f"{owner} at {user_line()}" if owner else f"At {user_line()}"
    return f"{where}: {name or 'the value'} must be {wanted}, not {value!r}."


def _listed(kinds: Kinds) -> tuple[Any, ...]:
    return tuple(kinds) if isinstance(kinds, Iterable) and not isinstance(kinds, type) else (kinds,)


def check(
    arg_name: str | None,
    arg_value: T,
    value_name: str,
    value: object,
    rel: int = EQ,
    prim_name: str | None = None,
    excp_cls: type[Exception] = ValueError,
) -> T:
    sign, holds = _RELATIONS[rel]
    if not holds(arg_value, value):
        wanted = " ".join(filter(None, (sign, value_name, str(value))))
        raise excp_cls(_complaint(arg_name, prim_name, wanted, arg_value))
    return arg_value


def check_number(arg_name: str, arg_value: T, value: object, rel: int, prim_name: str) -> T:
    return check(arg_name, arg_value, "", value, rel, prim_name)


def check_value_type(
    arg_name: str | None, arg_value: T, valid_types: Kinds, prim_name: str | None = None
) -> T:
    kinds = _listed(valid_types)
    if not isinstance(arg_value, kinds) or (isinstance(arg_value, bool) and bool not in kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(_complaint(arg_name, prim_name, wanted, arg_value))
    return arg_value


def check_isinstance(arg_name: str, arg_value: T, classes: Kinds) -> T:
    if not isinstance(arg_value, classes):
        raise ValueError(_complaint(arg_name, None, f"an instance of {classes}", arg_value))
    return arg_value


def check_type_name(arg_name: str, arg_type: T, valid_types: Kinds, prim_name: str | None) -> T:
    return check(arg_name, arg_type, "", _listed(valid_types), IN, prim_name, TypeError)


check_subclass = check_tensor_dtype_valid = check_type_name


def check_string(
    arg_value: str,
    valid_values: Collection[str],
    arg_name: str | None = None,
    prim_name: str | None = None,
) -> str:
    return check(arg_name, arg_value, "", valid_values, IN, prim_name)


def check_bool(arg_value: T, arg_name: str | None = None, prim_name: str | None = None) -> T:
    return check_value_type(arg_name, arg_value, bool, prim_name)


def check_is_number(
    arg_value: Any, arg_type: type, arg_name: str | None = None, prim_name: str | None = None
) -> Any:
    check_value_type(arg_name, arg_value, Integral if arg_type is int else arg_type, prim_name)
    if not math.isfinite(arg_value):
        raise ValueError(_complaint(arg_name, prim_name, "finite", arg_value))
    return arg_value


def _compared(
    kind: type,
    arg_value: T,
    value: float,
    rel: int,
    arg_name: str | None = None,
    prim_name: str | None = None,
) -> T:
    check_is_number(arg_value, kind, arg_name, prim_name)
    return check(arg_name, arg_value, "", value, rel, prim_name)


def _in_range(
    kind: type,
    arg_value: T,
    lower_limit: float,
    upper_limit: float,
    rel: int,
    arg_name: str | None = None,
    prim_name: str | None = None,
) -> T:
    for limit, side in zip((lower_limit, upper_limit), _ENDS[rel]):
        _compared(kind, arg_value, limit, side, arg_name, prim_name)
    return arg_value


def _signed(
    kind: type, rel: int, arg_value: T, arg_name: str | None = None, prim_name: str | None = None
) -> T:
    return _compared(kind, arg_value, 0, rel, arg_name, prim_name)


def _typed(
    kind: type, arg_value: T, arg_name: str | None = None, prim_name: str | None = None
) -> T:
    return check_is_number(arg_value, kind, arg_name, prim_name)


for _kind in (int, float):
    globals()[f"check_{_kind.__name__}"] = partial(_compared, _kind)
    globals()[f"check_{_kind.__name__}_range"] = partial(_in_range, _kind)
    globals()[f"check_is_{_kind.__name__}"] = partial(_typed, _kind)
    for _sign, _rel in _SIGNS.items():
        globals()[f"check_{_sign}_{_kind.__name__}"] = partial(_signed, _kind, _rel)


def args_type_check(*type_args: Kinds, **type_kwargs: Kinds) -> Callable[[Any], Any]:
    """A decorator: each argument that has a type here must be of it, or None."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        signature = inspect.signature(function)

        def by_name(*args: object, **kwargs: object) -> dict[str, Any]:
            return {**signature.bind_partial(*args).arguments, **kwargs}

        kinds = by_name(*type_args, **type_kwargs)

        @wraps(function)
        def checked(*args: object, **kwargs: object) -> T:
            for name, value in by_name(*args, **kwargs).items():
                if value is not None and not isinstance(value, kinds.get(name, object)):
                    raise TypeError(_complaint(name, function.__name__, str(kinds[name]), value))
            return function(*args, **kwargs)

        return checked

    return decorate


explain_missing(__name__)
