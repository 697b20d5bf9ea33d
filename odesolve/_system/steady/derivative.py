"""The derivative of a steady state.

The equation f(y) = 0 gives it in the modes that decay. In the others it is that of an earlier state: of the start, if
they are totals that every state and parameter conserves, and otherwise of the path that led here. The final size of an
epidemic is of the second kind.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..._core.avals import avals_of, zeros_of
from ..._core.derivatives import is_differentiated
from ..._core.norms import largest
from ..._core.trees import pick, put, stop_gradient, with_tangent_of
from ..._core.types import PyTree, Scalar
from ..._tracing.flow import branch, fold, when, zeros_unless
from ..system import System
from .relaxation import CORRECTIONS, Finish, Relaxed, finish
from .totals import Totals

# A state is taken for a steady one if that is within this share of its size, or of the start's.
_NEAR = 0.1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Path:
    """From the start to the steady state."""

    end: Callable[[Scalar], Array]  # Given whether it is wanted.
    # Of `(t, y)`, with the user's own parameters. Those that the system derives from them cannot move on their own.
    field: Callable[[Array, Array], Array]
    has_effects: bool = dataclasses.field(metadata={"static": True})  # Whether anything else changes the state.
    is_dear: bool = dataclasses.field(default=False, metadata={"static": True})  # Whether the field is itself a solve.


class Settling(NamedTuple):
    system: System
    t: Array
    start: Array
    is_steady: Scalar = True  # If not, the derivative is the start's or the path's as it is.
    path: Path | None = None  # Without one, the start is at its end.


@jax.custom_jvp
def settled(y: Array, settling: Settling) -> Array:
    """`y`, with the derivatives of the steady state that it is at or near."""
    return y


def _finished(y: Array, settling: Settling) -> tuple[Finish, Scalar]:
    """Also whether that found a steady state."""
    system, reach = settling.system.for_derivatives(), _NEAR * jnp.maximum(largest(y), largest(settling.start))
    least = system.tolerances((settling.t, y))

    def is_near(relaxed: Relaxed) -> Scalar:
        has_converged = (relaxed.last <= 1) | jnp.all(abs(relaxed.first) <= least)
        return has_converged & jnp.all(abs(relaxed.y - y) <= jnp.maximum(reach, least))

    found = finish(system, settling.t, y, is_near)
    return found, settling.is_steady & is_near(found.relaxed)


def _is_path_needed(totals: Totals, path: Path, is_moved: PyTree, is_higher: Scalar) -> tuple[Scalar, Scalar]:
    """Also whether any mode does not decay. A derivative `is_higher` if it is not the first."""
    keeps_any, is_slow = totals.left_over()
    is_needed = is_slow | (keeps_any & (is_higher | path.has_effects))
    is_open = keeps_any & ~is_needed & jnp.any(totals.y != totals.start)
    return when(is_open, lambda _: ~totals.are_conserved(path.field, is_moved), is_needed), keeps_any


def _corrected(found: Finish, system: System, t: Array, earlier: Array) -> Array:
    """Its value is of no use. Each correction brings its derivatives nearer to those of the steady state."""

    def step(y: Array, _: Array) -> Array:
        """JAX 0.10 drops the rule of a `with_tangent_of` in a scan, and the second derivative with it."""
        new = y + found.relaxation.correction(system(t, y))
        return found.relaxed.y + (new - stop_gradient(new))

    return fold(step, with_tangent_of(earlier, found.relaxed.y), np.arange(CORRECTIONS))


@functools.partial(settled.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (y, settling), (value, fixed) = primals, stop_gradient(primals)
    is_moved = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents[1])
    if not any(jax.tree.leaves(is_moved)):
        return settled(*primals), zeros_of(avals_of(y))
    found, settles = _finished(value, fixed)
    if (path := fixed.path) is not None:
        totals = Totals(found.relaxation, fixed.t, fixed.start, found.relaxed.y, path.is_dear)
        is_needed, keeps_any = _is_path_needed(totals, path, is_moved.path.field, is_differentiated(settling))
        is_needed |= ~settles

    def of_moved(*chosen: Array) -> Array:
        system, _, earlier, _, path = put(settling, is_moved, chosen)
        if path is not None:
            start = earlier + zeros_unless(keeps_any & ~is_needed, lambda: totals.shift(system))
            earlier = branch(is_needed, lambda: path.end(is_needed), lambda: start)
        return branch(settles, lambda: _corrected(found, system, fixed.t, earlier), lambda: earlier)

    return settled(*primals), jax.jvp(of_moved, pick(settling, is_moved), pick(tangents[1], is_moved))[1]
