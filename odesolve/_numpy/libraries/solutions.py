"""The result of an earlier solve, SciPy's or ours, and its `sol` as a function of time."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.lazy import jax, jnp
from ..foreign import Foreign
from ..operands import as_array, foreign, is_tracer, is_unknown, own, plain
from ..tables import polynomials
from ..values import Recording
from .arguments import doubles
from .jax_calls import of_jax
from .sampling import Pieces, of_fractions, sampled

# For each solution, what tells if its steps have been changed, and its pieces.
_sampled: weakref.WeakKeyDictionary[Any, tuple[Hashable, Pieces | None]] = weakref.WeakKeyDictionary()
_converted: weakref.WeakKeyDictionary[Any, Pieces | None] = weakref.WeakKeyDictionary()


def _pieces(sol: Any) -> Pieces | None:
    steps = np.asarray(sol.ts).tobytes(), *getattr(sol, "interpolants", ())
    if sol not in _sampled or _sampled[sol][0] != steps:
        pieces = sampled(sol, sol.ts)
        if pieces is not None and getattr(sol, "side", None) == "left":  # A knot belongs to the step below it.
            pieces = pieces._replace(knots=np.nextafter(pieces.knots, np.inf))
        _sampled[sol] = steps, pieces
    return _sampled[sol][1]


@dataclass(frozen=True)
class _DenseOutput:
    """A `method` of a `DenseInterpolation` with this `structure`, as a function of its leaves and the time."""

    structure: Any
    dtypes: tuple[np.dtype | None, ...]  # Of the leaves that are flags or integers, which may come as floats.
    method: str

    def __call__(self, leaves: list[Any], t: Any) -> Any:
        as_jax = jnp.asarray
        return getattr(self.structure.unflatten(map(as_jax, leaves, self.dtypes)), self.method)(as_jax(t)).T


def _in_jax(recording: Recording, dense: Any, method: str, t: Any) -> Any:
    leaves, structure = jax.tree.flatten(dense)
    dtypes = tuple(x if x.kind in "biu" else None for x in map(jax.numpy.result_type, leaves))
    fn, args = (
        _DenseOutput(structure, dtypes, method),
        [[own(recording, x if is_tracer(x) else np.asarray(x)) for x in leaves], t],
    )
    if is_unknown(args):
        found = of_jax(recording, fn, args, {})
        return found.astype(np.result_type(found.dtype, float), copy=False)
    with jax.core.eval_context():
        return own(recording, np.array(fn(*plain(args))))


def _of_polynomials(recording: Recording, dense: Any, t: Any) -> Any:
    """`dense` has ours, in the fraction of each step."""
    if dense not in _converted:
        _converted[dense] = of_fractions(np.resize(dense.ts, len(dense.lengths) + 1), dense.lengths, dense.coefficients)
    if (pieces := _converted[dense]) is None:
        recording.refuse("calls an `OdeSolution` that is not finite")
    ys = polynomials(recording, *pieces, True, t)
    return (ys if dense.nonnegative is None else np.where(dense.nonnegative, np.maximum(ys, 0), ys)).T


def _times(recording: Recording, t: Any) -> Any:
    if (t := doubles(recording, "t", t)).ndim > 1:
        raise ValueError("`t` must be a time or a vector of times.")
    return t


class _Solution(Foreign):
    """One that is not traced."""

    __slots__ = ()

    def __call__(self, t: Any) -> Any:
        sol, recording = self._original, self._view.recording
        recording.reads_outside = True
        if not all(type(x).__module__.startswith("scipy.integrate.") for x in getattr(sol, "interpolants", ())):
            recording.refuse("calls an `OdeSolution` whose interpolants are not SciPy's")
        if not is_unknown(t):
            return foreign(recording, lambda t: np.array(sol(t)), [t], {})
        t, dense = _times(recording, t), getattr(sol, "_dense", None)
        if hasattr(dense, "coefficients"):
            return _of_polynomials(recording, dense, t if sol._sign > 0 else -t)
        # With `nonnegative`, ours is clipped within a step.
        if not hasattr(dense, "clipping") and (pieces := _pieces(sol)) is not None:
            return polynomials(recording, *pieces, True, t).T
        if dense is None:
            recording.refuse("calls an `OdeSolution` that is too large, or is not finite")
        return _in_jax(recording, dense, "_extrapolate", sol._sign * t)


class _TracedSolution(Foreign):
    """Its arrays are operands, so derivatives flow back to the solve that made it."""

    __slots__ = ()

    def __call__(self, t: Any) -> Any:
        recording = self._view.recording
        recording.uses_jax = recording.reads_outside = True
        return _in_jax(recording, self._original.dense, "evaluate", as_array(recording, t, float))


class _Result(Foreign):
    """Its entries are outside the function, like its attributes."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return self._view(self._original[index])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self._original else default


FUNCTIONS: dict[str, Callable[..., Any]] = {}
OBJECTS: dict[str, Callable[..., Any]] = {
    "odesolve.OdeResult": _Result,
    "odesolve.OdeSolution": _Solution,
    "odesolve.TracedSolution": _TracedSolution,
    "scipy.integrate.OdeResult": _Result,
    "scipy.integrate.OdeSolution": _Solution,
}
