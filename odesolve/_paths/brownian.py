"""Brownian motions."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.checks import show
from .._core.conditions import Condition, enforce
from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.kinds import is_array, is_traced, real_dtype
from .._core.random import Words, derive, normal
from .._core.results import RESULTS
from .._core.time_checks import require_real_scalar, rounding_slack
from .._core.trees import cast, scale, stop_gradient, widest_dtype
from .._core.types import PyTree, Scalar
from .._tracing.jaxprs import CONTINUOUS
from .._tracing.jit import cached_jit
from .levy import LEVY_AREAS, BrownianIncrement, traversed
from .path import AbstractPath
from .wavelets import BLOCK, MOST_BLOCKS, moments

# The tree has at least so many levels below `tol`, so that steps somewhat shorter than it are still exact.
_SPARE_LEVELS = 8
# W, H and K are these multiples of the Legendre moments of white noise.
_FACTORS = (1, -1 / 2, 1 / 12)
# (keys, the dtype to work in) to each moment over an interval, divided by the root of a unit of time.
Draw = Callable[[Words, Any], list[Array]]


class AbstractBrownianPath(AbstractPath):
    """A Brownian motion. An equation whose terms hold one is an SDE. Subclass it to supply your own noise."""

    levy_area: eqx.AbstractVar[type]

    @abc.abstractmethod
    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True, use_levy: bool = False) -> PyTree:
        """The increment from `t0` to `t1`, or from the start to `t0`; with `use_levy`, as a `levy_area`."""


def _as_shapes(shape: PyTree) -> PyTree:
    if isinstance(shape, tuple) and all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        return jax.ShapeDtypeStruct(tuple(map(int, shape)), jnp.result_type(float))
    leaves = jax.tree.leaves(shape)
    if not all(hasattr(x, "shape") and jnp.issubdtype(getattr(x, "dtype", int), jnp.inexact) for x in leaves):
        raise InputError(
            "`shape` must be a tuple such as `()` or `(3,)`, or a pytree of `jax.ShapeDtypeStruct`s with "
            f"floating-point dtypes, but got {show(shape)}."
        )
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)), shape)


def _key_data(key: Any) -> Array:
    """Plain integers, which every loop can carry."""
    is_typed = is_array(key) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(key) if is_typed else key
    if not (is_array(data) and data.dtype == np.uint32 and data.shape in ((2,), (4,))):
        cure = " For many paths, use `jax.vmap`." if np.ndim(data) > 1 else ""
        raise InputError(f"`key` must be one key, such as `jax.random.key(0)`, but got {show(data)}.{cure}")
    return data


def _checked_area(levy_area: Any) -> type:
    if levy_area not in LEVY_AREAS:
        names = ", ".join(f"`{kind.__name__}`" for kind in LEVY_AREAS)
        raise InputError(f"`levy_area` must be one of the classes {names}, but got {show(levy_area)}.")
    return levy_area


def _seed(key: Any) -> Words:
    data = jnp.unstack(jnp.asarray(_key_data(key)))
    return (data[0], data[1]) if len(data) == 2 else derive((data[0], data[1]), (data[2], data[3]))


def _sampled(path: Any, seed: Words, draw: Draw, unit: Array, length: Array) -> PyTree:
    """The path's `levy_area` over an interval of this signed `length`, which alone may have a derivative.

    The noise stretches with the root of the length, which makes the derivative of an expectation unbiased.
    """
    size = stop_gradient(length)
    stretch = jnp.sqrt(unit) * (1 + (length - size) / jnp.where(size == 0, np.inf, 2 * size))

    def leaf(index: int, struct: Any) -> list[Array]:
        is_complex, real = jnp.issubdtype(struct.dtype, jnp.complexfloating), real_dtype(struct.dtype)
        components = lax.iota(np.uint32, math.prod(struct.shape) * (1 + is_complex))
        found = draw(derive(seed, (components, np.uint32(index))), widest_dtype([real, np.float32]))
        found = [lax.complex(*jnp.split(x * 0.5**0.5, 2)) for x in found] if is_complex else found
        parts = [scale(factor * stretch, x).reshape(struct.shape) for factor, x in zip(_FACTORS, found, strict=False)]
        return [cast(length, real), *(cast(x, struct.dtype) for x in parts)]

    structs, structure = jax.tree.flatten(path.shape)
    leaves = [leaf(index, struct) for index, struct in enumerate(structs)]
    fields = [structure.unflatten([parts[i] for parts in leaves]) for i in range(_order(path) + 1)]
    return path.levy_area(*fields)


def _order(path: Any) -> int:
    return LEVY_AREAS.index(path.levy_area) + 1


def _ordered(t0: Array, t1: Array) -> tuple[Array, Array, Array]:
    forwards = t0 <= t1
    return jnp.where(forwards, t0, t1), jnp.where(forwards, t1, t0), jnp.where(forwards, 1, -1)


def _as_query(t: Scalar, name: str, dtype: Any) -> Any:
    require_real_scalar(name, t)
    return t if is_array(t) else np.asarray(t, dtype)


class _AbstractBuiltInPath(AbstractBrownianPath):
    def derivative(self, t: Scalar, left: bool = True) -> PyTree:
        raise InputError("A Brownian motion has no derivative. Solve its `ControlTerm` as it is, without `to_ode`.")


class UnsafeBrownianPath(_AbstractBuiltInPath):
    """Independent noise for each interval. It is the cheapest, and right as long as no two intervals overlap.

    Choose it for constant steps, when other steps need not see the same path. It refuses adaptive steps and
    `BacksolveAdjoint`. The arguments are those of `VirtualBrownianTree`.

    Example:
        >>> import jax
        >>> from odesolve import UnsafeBrownianPath
        >>> UnsafeBrownianPath((3,), jax.random.key(0)).evaluate(0.0, 0.1).shape
        (3,)
    """

    shape: PyTree = eqx.field(static=True)
    levy_area: type = eqx.field(static=True)
    key: Array

    def __init__(self, shape: PyTree, key: Array, levy_area: type = BrownianIncrement) -> None:
        self.shape, self.key, self.levy_area = _as_shapes(shape), _key_data(key), _checked_area(levy_area)

    @property
    def t0(self) -> float:
        return -math.inf

    @property
    def t1(self) -> float:
        return math.inf

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True, use_levy: bool = False) -> PyTree:
        dtype = time_dtype([t0, t1])
        ends = [_as_query(t, name, dtype) for name, t in (("t0", t0), ("t1", t1)) if t is not None]
        with jax.named_scope(CONTINUOUS):
            area = _independent(self, *[np.zeros((), dtype), *ends][-2:])
        return area if use_levy else area.W


@cached_jit
def _independent(path: UnsafeBrownianPath, t0: Array, t1: Array) -> PyTree:
    dtype = widest_dtype([time_dtype([t0, t1]), np.float32])
    start, end, direction = _ordered(cast(t0, dtype), cast(t1, dtype))
    seed = _seed(path.key)
    for t in stop_gradient((start, end)):
        bits = jnp.ravel(lax.bitcast_convert_type(t, np.uint32))
        seed = derive(seed, (bits[0], bits[-1]))

    def draw(keys: Words, dtype: Any) -> list[Array]:
        """Two numbers make each one, for longer tails than single precision gives."""
        pairs = [[cast(normal(keys, np.uint32([k, i])), dtype) for i in range(2)] for k in range(_order(path))]  # type: ignore[arg-type]
        return [(first + second) * (4 * k + 2) ** -0.5 for k, (first, second) in enumerate(pairs)]

    return traversed(direction, _sampled(path, seed, draw, stop_gradient(end - start), end - start))


def _is_interval(xp: Any, t0: Any, t1: Any, tol: Any) -> Scalar:
    return xp.isfinite(t1 - t0) & (t0 < t1) & (tol > 0)


def _covers(xp: Any, path_t0: Any, path_t1: Any, t0: Any, t1: Any) -> Scalar:
    t0, t1 = 1.0 * t0, 1.0 * t1
    slack = rounding_slack(xp, path_t0, path_t1, t1)
    return ~(xp.minimum(t0, t1) < path_t0 - slack) & ~(xp.maximum(t0, t1) > path_t1 + slack)


def _blocks_for(xp: Any, span: Any, tol: Any) -> Scalar:
    """As many as it takes to reach `tol`, and the spare ones."""
    spare = _SPARE_LEVELS // BLOCK
    reached = 2.0 ** (-BLOCK * np.arange(1, MOST_BLOCKS - spare))
    return 1 + spare + xp.sum(tol < span * reached.astype(span.dtype), dtype=np.int32)


class VirtualBrownianTree(_AbstractBuiltInPath):
    """One Brownian path on `[t0, t1]`, which can be read at any times, in any order, without being stored.

    Choose it by default. The key fixes the path whatever the steps, so it serves adaptive steps, convergence studies
    and every adjoint. A query outside the interval raises if its times are known, and is otherwise NaN.

    Args:
        t0: The start, where the path is zero.
        t1: The end.
        tol: About the shortest step that you will take. The law is exact at every time, and jointly for times that
            are `resolution` apart, which is at most `tol / 256`. The cost grows with log(1 / `tol`).
        shape: A tuple, or a pytree of `jax.ShapeDtypeStruct`s. A complex component has E|W(t)|² = t.
        key: A JAX random key.
        levy_area: `BrownianIncrement`, `SpaceTimeLevyArea` or `SpaceTimeTimeLevyArea`: what the solver needs.
            Each gives another path for the same key.

    Example:
        >>> import jax
        >>> from odesolve import VirtualBrownianTree
        >>> path = VirtualBrownianTree(0, 1, 1e-3, (), jax.random.key(0))
        >>> bool(abs(path.evaluate(0.1, 0.4) + path.evaluate(0.4, 0.7) - path.evaluate(0.1, 0.7)) < 1e-6)
        True
    """

    t0: Scalar
    t1: Scalar
    tol: Scalar
    shape: PyTree = eqx.field(static=True)
    levy_area: type = eqx.field(static=True)
    key: Array

    def __init__(
        self, t0: Scalar, t1: Scalar, tol: Scalar, shape: PyTree, key: Array, levy_area: type = BrownianIncrement
    ) -> None:
        dtype = time_dtype([t0, t1])
        given = {name: _as_query(x, name, dtype) for name, x in {"t0": t0, "t1": t1, "tol": tol}.items()}
        self.t0, self.t1, self.tol = (cast(x, dtype) if is_traced(x) else np.asarray(x, dtype) for x in given.values())
        self.shape, self.key, self.levy_area = _as_shapes(shape), _key_data(key), _checked_area(levy_area)
        if not is_traced(*given.values()):
            enforce([self._is_valid()])

    @property
    def resolution(self) -> Scalar:
        """The length of a leaf of the tree. Within one, the path is smooth."""
        span = self.t1 - self.t0
        return span * 2.0 ** (-BLOCK * _blocks_for(jnp if is_traced(span, self.tol) else np, span, self.tol))

    def _is_valid(self) -> Condition:
        return Condition(RESULTS.invalid_brownian_tree, _is_interval, {"t0": self.t0, "t1": self.t1, "tol": self.tol})

    def _covers(self, t0: Scalar, t1: Scalar) -> Condition:
        values = {"path_t0": self.t0, "path_t1": self.t1, "t0": t0, "t1": t1}
        return Condition(RESULTS.outside_brownian_tree, _covers, values)

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True, use_levy: bool = False) -> PyTree:
        as_query = functools.partial(_as_query, dtype=self.t0.dtype)
        ends = (self.t0, as_query(t0, "t0")) if t1 is None else (as_query(t0, "t0"), as_query(t1, "t1"))
        if not is_traced(self.t0, self.t1, *ends):
            enforce([self._covers(*ends)])
        with jax.named_scope(CONTINUOUS):
            area = _from_tree(self, *ends)
        return area if use_levy else area.W


@cached_jit
def _from_tree(path: VirtualBrownianTree, t0: Array, t1: Array) -> PyTree:
    reals = [real_dtype(x.dtype) for x in jax.tree.leaves(path.shape)]
    dtype = widest_dtype([time_dtype([t0, t1, path.t0]), np.float32, *reals])
    with jax.numpy_dtype_promotion("standard"):
        path = stop_gradient(path)
        is_known = _covers(jnp, path.t0, path.t1, t0, t1) & _is_interval(jnp, path.t0, path.t1, path.tol)
    start, end, direction = _ordered(cast(t0, dtype), cast(t1, dtype))
    origin, span = cast(path.t0, dtype), cast(path.t1, dtype) - cast(path.t0, dtype)
    a, b = (jnp.clip((t - origin) / span, 0, 1) for t in stop_gradient((start, end)))
    blocks = _blocks_for(jnp, path.t1 - path.t0, path.tol)

    def draw(keys: Words, dtype: Any) -> list[Array]:
        return moments(_order(path), keys, a, b, blocks, dtype)

    return traversed(direction, _sampled(path, _seed(path.key), draw, jnp.where(is_known, span, np.nan), end - start))
