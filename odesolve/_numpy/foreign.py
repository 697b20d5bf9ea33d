"""What a recorded function sees of a library's modules, functions and objects. None of them is ever changed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from .functions import MODELLED, by_model
from .operands import foreign, is_unknown, name_of
from .purity import home_of, is_pure
from .values import OPERATORS, Array, Recording, StandIn, revealed
from .wrappers import Operand

RANDOM_CURE = "Draw the numbers before the solve, or write an SDE."
# By their identities, since a callable object may have a hash that raises.
_MODELLED = frozenset(map(id, MODELLED))


class Viewer(Protocol):
    """It makes the stand-in of any object."""

    recording: Recording

    def __call__(self, x: Any) -> Any: ...

    def made(self, x: Any) -> Any: ...

    def for_library(self, x: Any) -> Any: ...


class Foreign(Operand):
    """It is called for real, if that has no side effect and its arguments are known."""

    __slots__ = ("_original", "_view")

    def __init__(self, original: Any, view: Viewer) -> None:
        self._original, self._view = original, view

    def __getattr__(self, name: str) -> Any:
        return self._view(getattr(self._original, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") or not hasattr(type(self), name):
            self._change()
        object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **options: Any) -> Any:
        fn, recording = self._original, self._view.recording
        if not is_pure(fn, options):
            home = home_of(fn).split(".")
            cure = RANDOM_CURE if "random" in home or name_of(fn) in ("rvs", "sample") else ""
            recording.refuse_effect(f"calls `{name_of(fn)}` of `{'.'.join(x for x in home[:2] if x[:1] != '_')}`", cure)
        _refuse_outputs((), options)
        args, options = self._view.for_library((args, options))
        if (found := foreign(recording, fn, args, options)) is None and name_of(fn) != "get":
            recording.refuse_effect(f"calls `{name_of(fn)}`, which returns nothing")
        return self._made(found, getattr(fn, "__self__", None))

    def _made(self, found: Any, owner: Any) -> Any:
        """An object may give out an array of its own."""
        is_objects = type(found) is Array and not isinstance(owner, type(np) | None)
        if is_objects and (found.like.base is not None or home_of(owner).startswith("pandas")):
            found.lend()
        return self._view.made(found)

    def _apply(self, fn: Callable[..., Any], *args: Any) -> Any:
        return self._made(foreign(self._view.recording, fn, args, {}), self._original)

    def __getitem__(self, index: Any) -> Any:
        def indexing(x: Any, index: Any) -> Any:
            return x[index]

        name = type(self._original).__name__  # That of pandas' `.iloc` is `_iLocIndexer`.
        indexing.__name__ = f".{name[1:-7].lower()}[...]" if name.endswith("Indexer") else f"{name}[...]"
        return self._apply(indexing, self, index)

    def __contains__(self, x: Any) -> bool:
        return self._apply(type(self._original).__contains__, self, x)

    def __iter__(self) -> Iterator[Any]:
        return map(self._view, self._original)

    def __len__(self) -> int:
        return len(self._original)

    def __bool__(self) -> bool:
        return bool(self._original)

    def __float__(self) -> float:
        return float(self._original)

    def __hash__(self) -> int:
        return hash(self._original)

    def __format__(self, spec: str) -> str:
        return format(self._original, spec)

    def __repr__(self) -> str:
        return repr(self._original)

    def __str__(self) -> str:
        return str(self._original)

    def _change(self, *_: Any) -> None:
        self._view.recording.refuse_effect(f"changes a `{type(self._original).__name__}`")

    __setitem__ = __delitem__ = __delattr__ = _change

    def _operate(self, fn: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        return self._apply(fn, *operands)

    def _as_array(self, recording: Recording) -> Any:
        if type(found := super()._as_array(recording)) is Array:
            found.lend()
        return found

    def _in_ufunc(self, recording: Recording, fn: np.ufunc, method: str, inputs: Any, options: Any) -> Any:
        _refuse_outputs(inputs[:1] if method == "at" else inputs[fn.nin :], options)
        return self._view.made(super()._in_ufunc(recording, fn, method, inputs, options))

    def _in_function(self, recording: Recording, fn: Any, args: Any, options: Any) -> Any:
        _refuse_outputs((), options)
        return super()._in_function(recording, fn, args, options)


for _name in OPERATORS:
    setattr(Foreign, f"__i{_name}__", Foreign._change)


def _refuse_outputs(outputs: Sequence[Any], options: dict[str, Any]) -> None:
    """A library's object among the `outputs` of a call, or in its option `out`, would be changed."""
    out = options.get("out")
    for x in (*outputs, *(out if type(out) is tuple else [out])):
        if issubclass(type(x), Foreign) and not callable(x._original):
            x._change()


class Modelled(Foreign):
    """A function with a `model`, which takes the recording and then its arguments. It serves if any is unknown."""

    __slots__ = ("_model",)

    def __init__(self, original: Any, view: Viewer, model: Callable[..., Any]) -> None:
        super().__init__(original, view)
        self._model = model

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not is_unknown([*args, options]):
            return super().__call__(*args, **options)
        return by_model(self._view.recording, self._original, self._model, args, options)


class Ufunc(Foreign):
    """A ufunc, or one of its methods."""

    __slots__ = ()

    def __call__(self, *args: Any, **options: Any) -> Any:
        fn, view = self._original, self._view
        if type(fn) is np.ufunc:
            found = view.recording.ufunc(fn, "__call__", args, options)
        else:
            found = view.recording.ufunc(fn.__self__, fn.__name__, args, options)
        return view.made(found)


class NumPyFunction(Foreign):
    __slots__ = ()

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._view.made(self._view.recording.function(self._original, args, options))


class _Rows(Foreign):
    """`np.r_`."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        parts, recording = index if type(index) is tuple else (index,), self._view.recording
        if any(isinstance(x, str | slice | StandIn) for x in parts):
            return super().__getitem__(index)
        return recording.function(np.concatenate, [[recording.function(np.atleast_1d, [x], {}) for x in parts]], {})


class _ErrorState(Foreign):
    """`np.errstate`. A recording never warns."""

    __slots__ = ()

    def __call__(self, *args: Any, **options: Any) -> Any:
        if args or not {"ignore", "warn"}.issuperset(map(revealed, options.values())):
            self._view.recording.refuse("asks NumPy to raise its floating-point errors")
        return contextlib.nullcontext()


def of_numpy(x: Any) -> type[Foreign] | None:
    """The class of its stand-in, if it is one of NumPy's functions that has a rule."""
    if type(x) is np.ufunc or type(getattr(x, "__self__", None)) is np.ufunc:
        return Ufunc
    if x is np.r_ or x is np.errstate:
        return _Rows if x is np.r_ else _ErrorState
    return NumPyFunction if id(x) in _MODELLED else None
