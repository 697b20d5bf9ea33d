"""Which rule records a call of one of NumPy's functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import sparse, tables
from .calls import call
from .composites import COMPOSITES, is_close, nearest
from .constructors import CONSTRUCTORS
from .gates import GATED
from .intervals import flags_of
from .operands import foreign, is_unknown, name_of
from .signatures import SIGNATURES
from .values import UNKNOWN, Recording, StandIn

_COMPOSITES = COMPOSITES | {np.interp: tables.interp}
# The length of their result follows from the values of a mask.
_PLACES = frozenset({np.argwhere, np.flatnonzero, np.nonzero, np.where})
MODELLED = frozenset({*CONSTRUCTORS, *_COMPOSITES, *_PLACES, *SIGNATURES})
# These see only the plain array in whatever they are given.
_CONVERTING = frozenset({np.array, np.asarray, np.ascontiguousarray, np.digitize, np.interp})
_signature_of = functools.cache(inspect.signature)


def by_model(recording: Recording, fn: Any, model: Callable[..., Any], args: Sequence[Any], options: Any) -> Any:
    """`model(recording, *args, **options)`. An argument that it has no parameter for is refused."""
    try:
        return model(recording, *args, **options)
    except TypeError:
        try:
            _signature_of(model).bind(recording, *args, **options)
        except TypeError:
            if is_unknown([*args, options]):
                names = ", ".join(f"`{name}`" for name in options) or f"{len(args)} arguments"
                recording.refuse(f"calls `{name_of(fn)}` with {names}, on {UNKNOWN}")
            return foreign(recording, fn, args, options)
        raise


def _stand_in_among(args: Sequence[Any]) -> StandIn | None:
    """One in place of an array. A type or a function is an option."""
    parts = [*args, *(args[0] if args and type(args[0]) in (list, tuple) else ())]
    found = [x for x in parts if issubclass(type(x), StandIn) and (x._is_unknown or not callable(x._original))]
    return max(found, key=is_unknown, default=None)


def function(recording: Recording, fn: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if fn not in _CONVERTING and (other := _stand_in_among([*args, *options.values()])) is not None:
        return other._in_function(recording, fn, args, options)
    if fn in CONSTRUCTORS:
        return by_model(recording, fn, CONSTRUCTORS[fn], args, options)
    if fn in _COMPOSITES and (fn in (np.clip, np.piecewise, np.take) or is_unknown([*args, options])):
        return by_model(recording, fn, _COMPOSITES[fn], args, options)
    if (
        fn is np.dot
        and len(args) == 2
        and not options
        and (found := sparse.if_mostly_zero(recording, *args)) is not None
    ):
        return found
    if fn is np.argmin and len(args) == 1 and not options and (found := nearest(recording, *args)) is not None:
        return found
    if fn is np.isclose and len(args) == 2 and (found := is_close(args[0], args[1], options)) is not None:
        return found
    if fn in _PLACES and len(args) == 1 and (flags := flags_of(args[0])) is not None:
        return foreign(recording, fn, [flags], options)
    if fn in GATED and args:
        args = GATED[fn](recording, *args)
    if (signature := SIGNATURES.get(fn)) is None:
        return foreign(recording, fn, args, options)
    return call(recording, fn, signature, args, options)
