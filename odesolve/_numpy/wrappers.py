"""Stand-ins that take part in arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

from .values import COMPARISONS, OPERATORS, UNARY, Recording, StandIn

_UFUNCS = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in (OPERATORS | COMPARISONS | UNARY).items()}


class Operand(StandIn):
    """Each of its operators is a call of `_operate`, with the function of `operator` and all the operands."""

    __slots__ = ()

    def _operate(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        raise NotImplementedError


class Wrapper(Operand):
    """An array of another kind than NumPy's plain one, made of ours. Its operators are ufuncs."""

    __slots__ = ()
    _recording: Recording

    def _operate(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        return self._in_ufunc(self._recording, _UFUNCS[fn], "__call__", operands, {})

    def _like(self) -> Any:
        """Some object of the type that it stands in for."""
        return self._original

    def __array_function__(self, fn: Any, _: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self._in_function(self._recording, fn, args, options)


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: Wrapper, other: Any) -> Any:
        return self._in_ufunc(self._recording, OPERATORS[name], "__call__", (self, other), {"out": (self,)})

    return method


def _add_operators() -> None:
    for name in OPERATORS | COMPARISONS | UNARY:
        fn = getattr(operator, f"__{name}__")
        setattr(Operand, f"__{name}__", lambda self, *other, fn=fn: self._operate(fn, (self, *other)))
        if name in OPERATORS:
            setattr(Operand, f"__r{name}__", lambda self, other, fn=fn: self._operate(fn, (other, self)))
            setattr(Wrapper, f"__i{name}__", _in_place(name))


_add_operators()
