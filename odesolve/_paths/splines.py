"""Piecewise polynomials through data, which drive controlled equations."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import show
from .._core.errors import InputError
from .._core.kinds import is_array, is_numeric, is_traced
from .._core.time_checks import as_times
from .._core.trees import cast, horner, read_row, widest_dtype
from .._core.types import PyTree, Scalar
from .._tracing.jaxprs import CONTINUOUS
from .._tracing.jit import cached_jit
from .path import AbstractPath, as_time, increment

# Up to so many knots, comparing with all of them is quicker than bisection.
_COMPARED_KNOTS = 128


class AbstractGlobalInterpolation(AbstractPath):
    """A path that is made of a piece between each two of the first `ts_size` of the times `ts`."""

    if not TYPE_CHECKING:
        ts: eqx.AbstractVar[Array]
        ts_size: eqx.AbstractVar[Scalar]

    @property
    def t0(self) -> Scalar:
        return self.ts[0]  # type: ignore[attr-defined]

    @property
    def t1(self) -> Scalar:
        return self.ts[-1]  # type: ignore[attr-defined]


def as_knots(ts: Any) -> Any:
    ts = as_times("ts", ts)
    if len(ts) < 2:
        raise InputError(f"`ts` must hold at least two times, but got {show(ts)}.")
    return ts


def require_rows(name: str, tree: PyTree, rows: int, each: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_array(leaf) or leaf.shape[:1] != (rows,):
            came = f"shape {leaf.shape}" if is_array(leaf) else show(leaf)
            cure = " Make a list of numbers an array." if is_numeric(leaf) and not is_array(leaf) else ""
            raise InputError(
                f"`{name}{jax.tree_util.keystr(path)}` must be an array with {rows} rows, one for each {each}, but got "
                f"{came}.{cure}"
            )


class _AbstractSpline(AbstractGlobalInterpolation):
    """Beyond its ends, it continues the first and last pieces."""

    ts: eqx.AbstractVar[Array]

    def __check_init__(self) -> None:
        if not is_traced(self.ts) and not np.all(np.diff(self.ts) >= 0):
            raise InputError(f"`ts` must be sorted and hold no NaN, but got {show(self.ts)}.")

    @property
    def ts_size(self) -> int:
        return self.ts.shape[0]

    def _polynomial(self, index: Array, dtype: Any) -> list[PyTree]:
        """A piece's coefficients in the time since its start, from the constant upwards."""
        raise NotImplementedError

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> PyTree:
        """The value at `t0`, or the increment from `t0` to `t1`. At a knot, `left` picks the earlier piece."""
        value = _evaluate(self, as_time(t0), left, False)
        return value if t1 is None else increment(value, _evaluate(self, as_time(t1), left, False))

    def derivative(self, t: Scalar, left: bool = True) -> PyTree:
        """The derivative at `t`. At a knot, `left` picks the earlier piece."""
        return _evaluate(self, as_time(t), left, True)


@cached_jit
def _evaluate(spline: _AbstractSpline, t: Array, left: bool, derivative: bool) -> PyTree:
    dtype = widest_dtype([t, spline.ts])
    ts = cast(spline.ts, dtype)

    def leaf(elapsed: Array, *coefficients: Array) -> Array:
        common = widest_dtype([elapsed, *coefficients])
        terms = [cast(c, common) for c in coefficients]
        return horner([i * c for i, c in enumerate(terms)][1:] if derivative else terms, cast(elapsed, common))

    def at(t: Array) -> PyTree:
        method = "compare_all" if len(ts) <= _COMPARED_KNOTS else "scan"
        index = jnp.clip(jnp.searchsorted(ts, t, "left" if left else "right", method=method) - 1, 0, len(ts) - 2)
        elapsed = t - read_row(ts, index)
        return jax.tree.map(lambda *x: leaf(elapsed, *x), *spline._polynomial(index, dtype))

    for _ in range(t.ndim):
        at = jax.vmap(at)
    if derivative and isinstance(spline, LinearInterpolation):
        return at(cast(t, dtype))
    with jax.named_scope(CONTINUOUS):
        return at(cast(t, dtype))


class LinearInterpolation(_AbstractSpline):
    """Straight lines through the rows of `ys`, an array or a pytree of them, at the sorted times `ts`.

    Choose it for a `ControlTerm` whose steps land on `ts`, or give those as `jump_ts`. Fill in missing values with
    `linear_interpolation` first.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import LinearInterpolation
        >>> print(LinearInterpolation(jnp.array([0.0, 2.0]), jnp.array([1.0, 5.0])).evaluate(0.5))
        2.0
    """

    ts: Array = eqx.field(converter=as_knots)
    ys: PyTree

    def __check_init__(self) -> None:
        require_rows("ys", self.ys, len(self.ts), "of `ts`")

    def _polynomial(self, index: Array, dtype: Any) -> list[PyTree]:
        (t0, y0), (t1, y1) = (read_row((cast(self.ts, dtype), self.ys), i) for i in (index, index + 1))

        def slope(y0: Array, y1: Array) -> Array:
            common = widest_dtype([y0, dtype])
            return (cast(y1, common) - cast(y0, common)) / cast(jnp.where(t1 == t0, 1, t1 - t0), common)

        # A piece of no length, as `rectilinear_interpolation` ends with, has its later value.
        return [jax.tree.map(lambda a, b: jnp.where(t1 == t0, b, a), y0, y1), jax.tree.map(slope, y0, y1)]


class CubicInterpolation(_AbstractSpline):
    """The cubic a + b s + c s² + d s³ in s = t − `ts[i]` on each interval, where `coeffs` is `(d, c, b, a)`.

    Choose it for adaptive steps, which need a smooth path. `backward_hermite_coefficients` fits `coeffs` to data.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import CubicInterpolation, backward_hermite_coefficients
        >>> ts, ys = jnp.array([0.0, 1.0, 2.0]), jnp.array([0.0, jnp.nan, 4.0])
        >>> print(CubicInterpolation(ts, backward_hermite_coefficients(ts, ys)).evaluate(1.5))
        3.0
    """

    ts: Array = eqx.field(converter=as_knots)
    coeffs: tuple[PyTree, PyTree, PyTree, PyTree]

    def __check_init__(self) -> None:
        if not (isinstance(self.coeffs, tuple | list) and len(self.coeffs) == 4):
            raise InputError(
                f"`coeffs` must be `(d, c, b, a)`, as `backward_hermite_coefficients(ts, ys)` gives, but got "
                f"{show(self.coeffs)}."
            )
        require_rows("coeffs", self.coeffs, len(self.ts) - 1, "interval of `ts`")

    def _polynomial(self, index: Array, dtype: Any) -> list[PyTree]:
        return list(read_row(self.coeffs, index))[::-1]
