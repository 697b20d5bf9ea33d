"""Checks of arguments that several layers share."""

import inspect
import numbers
import reprlib
import types
from typing import Any

import numpy as np

from .errors import InputError
from .kinds import is_array, is_traced
from .lazy import jax


def show(value: Any) -> str:
    """A short description of what came, for an error message."""
    if is_array(value) and (is_traced(value) or value.size > 8):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    if is_array(value):
        return str(np.asarray(value).tolist())
    if isinstance(value, type):
        return f"the class `{value.__name__}`"
    return reprlib.repr(value)


def optional_count(name: str, value: Any, minimum: int) -> int | None:
    """`value` as a Python integer that is known while tracing, or `None`."""
    if value is None or (type(value) is int and value >= minimum):
        return value
    number = value.item() if is_array(value) and not is_traced(value) and value.shape == () else value
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or number < minimum:
        traced = " It sets the size of buffers, so it cannot be a traced value." if is_traced(value) else ""
        raise InputError(f"`{name}` must be None or an integer of at least {minimum}, but got {show(value)}.{traced}")
    return int(number)


def require_function(name: str, value: Any, *parameters: str) -> None:
    came = None
    if not callable(value):
        came = show(value)
    elif isinstance(value, types.FunctionType):
        code, defaults = value.__code__, len(value.__defaults__ or ())
        takes_enough = code.co_flags & inspect.CO_VARARGS or code.co_argcount >= len(parameters)
        if not takes_enough or code.co_argcount - defaults > len(parameters):
            came = f"a function of `({', '.join(code.co_varnames[: code.co_argcount])})`"
    if came:
        raise InputError(f"`{name}` must be a function of `({', '.join(parameters)})`, but got {came}.")


def require_instance(name: str, value: Any, kind: type, example: str) -> None:
    if kind in type(value).__mro__ or isinstance(value, kind):  # The first test is many times quicker.
        return
    if isinstance(value, type) and issubclass(value, kind):
        raise InputError(f"`{name}` must be an instance, but got {show(value)}. Write `{value.__name__}(...)`.")
    raise InputError(f"`{name}` must be an instance of `{kind.__name__}`, such as `{example}`, but got {show(value)}.")


def require_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"`{name}` must be True or False, but got {show(value)}.")
    return bool(value)


def listed(noun: str, numbers: Any) -> str:
    """Such as "equations 1, 4 and 5". A long list is cut short."""
    *first, last = [*map(str, numbers[:6]), *[f"{len(numbers) - 6:,} more"] * (len(numbers) > 6)]
    return f"{noun}s {', '.join(first)} and {last}" if first else f"{noun} {last}"


def flagged(name: str, flags: Any) -> str:
    """The first few of the flagged components of a pytree, as the user would index them."""
    names = [
        f"`{name}{jax.tree_util.keystr(path)}{index.tolist() or ''}`"
        for path, leaf in jax.tree.leaves_with_path(flags)
        for index in np.argwhere(leaf)[:4]
    ]
    return ", ".join(names[:3]) + " and more" * (len(names) > 3)
