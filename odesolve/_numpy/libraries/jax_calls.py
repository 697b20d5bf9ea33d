"""JAX's functions of arrays, in a function that is otherwise written for NumPy."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.lazy import jax
from ..calls import applied
from ..foreign import Foreign
from ..graph import CALL, Call, Node, blank, kind
from ..operands import name_of, recorded, value_of
from ..templates import template
from ..values import Recording, Value, revealed


class Function(Foreign):
    """What NumPy has too is recorded as NumPy's. A function of the user's that JAX has wrapped is left to JAX."""

    __slots__ = ()

    def __call__(self, *args: Any, **options: Any) -> Any:
        fn, recording = self._original, self._view.recording
        name, recording.uses_jax = getattr(fn, "__name__", ""), True
        for ours, theirs in ((jax.numpy, np), (jax.numpy.linalg, np.linalg), (jax.numpy.fft, np.fft)):
            if getattr(ours, name, None) is fn and hasattr(theirs, name):
                return self._view(getattr(theirs, name))(*args, **options)
        if not any(getattr(sys.modules.get(x), name, None) is fn for x in ("jax.nn", "jax.scipy.special")):
            recording.refuse(
                f"calls `{name_of(fn)}`, which only JAX can trace", "Write the whole function with JAX alone."
            )
        return of_jax(recording, fn, args, options)


def of_jax(recording: Recording, fn: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The call of a function that JAX can trace, and that returns one array."""
    nodes = list[Node]()
    if any(callable(revealed(x)) for x in (*args, *options.values())):
        recording.refuse("hands a function to JAX", "Write the whole function with JAX alone.")
    call = Call(fn, template((args, options), lambda x: x.node if isinstance(x, Value) else None, nodes), None)
    avals = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in map(kind, nodes)]
    aval = jax.eval_shape(lambda *x: applied(fn, call, x), *avals)
    return value_of(recording, recorded(recording, CALL, nodes, blank(aval.shape, aval.dtype), call))
