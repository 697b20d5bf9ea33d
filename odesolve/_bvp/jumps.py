"""How a node moves if the field jumps there: with the jump, whatever the rest of the mesh does.

A *switch* is an operation whose result can jump, such as a comparison. It does so where its *margin* is zero.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .._core.trees import cast, select, stop_gradient, with_tangent_of
from .._core.types import Leaves, Scalar
from .._native.hints import most_of_batch
from .._tracing.flow import frozen, zeros_unless
from .._tracing.jaxprs import apply_equation, called, callee, walk
from .._tracing.primitives import CALLS, CONTROL_FLOW, ROUNDING
from .collocation import Collocation, beside
from .mesh import Mesh, Unknowns
from .refine import Assessed

_COMPARISONS = frozenset({"ge", "gt", "le", "lt"})
_STAIRS = ROUNDING | {"rem", "sign"}


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _may_jump(equation: JaxprEqn) -> bool:
    """It rounds a float, or makes a flag or an integer of one."""
    is_discrete = not all(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in equation.outvars)  # type: ignore[attr-defined]
    is_switch = equation.primitive.name in _STAIRS or (
        is_discrete and equation.primitive.name not in CALLS | CONTROL_FLOW
    )
    return is_switch and any(_is_float(x.aval) for x in equation.invars)


def _margin(equation: JaxprEqn, operands: Leaves) -> Array | None:
    """It is `None` where the switch is hidden, as in a loop."""
    name, first = equation.primitive.name, jnp.asarray(operands[0])
    if name in _COMPARISONS:
        return first - operands[1]
    if name == "jit" and len(operands) == 2 and first.ndim == 1:  # It is `searchsorted`.
        return jnp.ravel(operands[1])[:, None] - first[None]
    if name in (*_STAIRS, "convert_element_type"):
        level = first / operands[1] if name == "rem" else first
        return level if name == "sign" else level - jnp.round(2 * level) / 2
    return None


class _Run:
    """The field at a point. Switch k has its results from `forced[1]` if k < `turned`, and else from `forced[0]`."""

    def __init__(self, closed: Any, x: Array, y: Array, p: Array, forced: Any = None, turned: Scalar = 0) -> None:
        self._forced, self._turned, self.results = forced, turned, list[Leaves]()
        self.margins, self.inputs = list[Array | None](), list[Leaves]()
        points, values, _ = (jnp.zeros(x.shape, x.dtype) for x in closed.in_avals)
        self.slope = called(closed, [points + x, values + y[:, None], p], self._apply)[0][:, 0]

    def _apply(self, equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        if equation.primitive.name in CALLS and equation.params.get("name") != "searchsorted":
            return called(callee(equation), operands, self._apply)
        results, k = list(apply_equation(equation, operands)), len(self.results)
        if not any(map(_may_jump, walk([equation]))):
            return results
        self.results.append(results)
        self.margins.append(_margin(equation, operands))
        self.inputs.append([x for x in map(jnp.asarray, operands) if _is_float(x)])
        return results if self._forced is None else select(k < self._turned, self._forced[1][k], self._forced[0][k])


def _shares(run: Any, x: Array, sides: list[_Run]) -> Array:
    """Each switch's, in the jump. They are turned one after another, since several may lie at one node."""
    forced = [side.results for side in sides]
    slopes = lax.map(lambda k: run(x, forced=forced, turned=k).slope, np.arange(len(forced[0]) + 1, dtype=np.int32))
    parts, size = slopes[1:] - slopes[:-1], jnp.max(abs(slopes[-1] - slopes[0]))
    whole = (slopes[-1] - slopes[0]) / size
    shares = jnp.sum(parts / size * whole[None], 1) / jnp.sum(whole * whole)
    return jnp.where(abs(shares) > float(jnp.finfo(x.dtype).eps) ** 0.25, shares, 0)


def _place(closed: Any, points: Array, y: Array, p: Array) -> tuple[Array, Array]:
    """Of the jump at a node, and the share of it that this explains. The `points` are just before, at and after it."""
    run, x = functools.partial(_Run, closed, y=y, p=p), points[1]

    def located() -> tuple[Array, list[Array | None]]:
        before, after = sides = [run(points[0]), run(points[2])]
        pairs = zip(before.margins, after.margins, strict=True)
        return _shares(run, x, sides), [None if a is None or b is None else (a * b <= 0) & (a != b) for a, b in pairs]

    shares, flips = frozen(located)

    def newton(x: Array) -> Array:
        margins, slopes = jax.jvp(lambda x: run(x).margins, (x,), (jnp.ones_like(x),))
        for share, flags, margin, slope in zip(shares, flips, margins, slopes, strict=True):
            if flags is not None:
                steps = jnp.where(flags, margin, 0) / jnp.where(flags & (slope != 0), slope, 1)
                x -= share * cast(jnp.sum(steps), x.dtype) / cast(jnp.maximum(jnp.sum(flags), 1), x.dtype)
        return x

    # A hidden switch stays where it is, unless what it reads is differentiated. The derivative is then NaN.
    hidden = [(shares[k], own) for k, own in enumerate(run(x).inputs) if flips[k] is None]
    doubts = (jnp.where(share != 0, np.nan, 0) * cast(jnp.sum(z), x.dtype) for share, own in hidden for z in own)
    return with_tangent_of(sum(doubts, newton(newton(x))), x), jnp.sum(shares)


def following_jumps(equations: Collocation, mesh: Mesh, z: Unknowns, found: Assessed, x: Array) -> Array:
    """The nodes `x`, of which those at a jump get its derivatives. Unused ones must be finite."""
    size, points, length, *_ = equations.form
    columns = jnp.zeros((size, points * length), x.dtype)
    closed = jax.make_jaxpr(equations.field)(columns[0], columns, z.p)
    if not any(map(_may_jump, walk(closed.eqns))):
        return x
    is_inner, fixed = (np.arange(1, len(x) - 1, dtype=np.int32) < mesh.count)[:, None], stop_gradient(x)
    before, after = (jnp.where(is_inner, slopes, 0) for slopes in (found.end_slopes[:-2, 1], found.end_slopes[1:-1, 0]))
    least = float(jnp.finfo(x.dtype).eps) ** 0.5 * jnp.max(jnp.maximum(abs(before), abs(after)), 0)
    jumps = jnp.any(abs(after - before) > least[None], 1)
    around = jnp.stack([beside(fixed[1:-1], fixed[:-2]), fixed[1:-1], beside(fixed[1:-1], fixed[2:])], 1)

    @jax.checkpoint
    def change(given: tuple[Array, Array, Array, Array]) -> Array:
        is_jump, points, y, node = given

        def moved() -> Array:
            place, share = _place(closed, jnp.where(is_jump, points, fixed[0]), jnp.where(is_jump, y, first), z.p)
            return jnp.where(is_jump & (share != 0), place - node, 0)

        return zeros_unless(most_of_batch(cast(is_jump, np.int32)) > 0, moved)

    first, rows = z.rows[0, :size], (jumps, around, z.rows[1:-1, :size], x[1:-1])
    changes = zeros_unless(most_of_batch(cast(jnp.any(jumps), np.int32)) > 0, lambda: lax.map(change, rows))
    return with_tangent_of(x + jnp.pad(changes, 1), fixed)
