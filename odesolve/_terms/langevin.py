"""The terms of underdamped Langevin dynamics: dx = v dt, dv = −γ v dt − u ∇f(x) dt + √(2γu) dW."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._core.checks import require_function, require_instance, show
from .._core.errors import InputError
from .._core.kinds import broadcasts_to, is_numeric
from .._core.trees import cast, scale, zeros_like
from .._core.types import PyTree, Scalar
from .._paths.brownian import AbstractBrownianPath
from .base import AbstractTerm
from .conform import conform


def position_and_velocity(y: PyTree) -> tuple[PyTree, PyTree]:
    if not (isinstance(y, tuple) and len(y) == 2 and _shapes(y[0]) == _shapes(y[1])):
        raise InputError(f"Langevin dynamics need `y0` to be a tuple `(x, v)` of like shapes, but it has {_shapes(y)}.")
    return y[0], y[1]


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)


def per_leaf(name: str, value: PyTree, x: PyTree) -> PyTree:
    """A pytree like `x`, from one that mirrors its upper levels. A number stays a scalar."""

    def fitted(part: Any, leaf: Any) -> Any:
        if not (is_numeric(part) and broadcasts_to(jnp.shape(part), jnp.shape(leaf))):
            raise ValueError
        part = cast(part, jnp.result_type(leaf, float))
        return jnp.broadcast_to(part, jnp.shape(leaf)) if part.ndim else part

    try:
        return jax.tree.map(lambda part, tree: jax.tree.map(lambda leaf: fitted(part, leaf), tree), value, x)
    except ValueError:
        raise InputError(
            f"`{name}` must broadcast to the position, of shape {_shapes(x)}, but got {show(value)}."
        ) from None


def noise_like(noise: PyTree, x: PyTree) -> PyTree:
    if _shapes(noise) != _shapes(x):
        raise InputError(f"`bm` must have the shape of the position, {_shapes(x)}, but it has {_shapes(noise)}.")
    return jax.tree.map(lambda w, leaf: cast(w, jnp.result_type(leaf)), noise, x)


class UnderdampedLangevinDriftTerm(AbstractTerm):
    """The drift (v, −γ v − u ∇f(x)) dt of a state `(x, v)`. Add an `UnderdampedLangevinDiffusionTerm` to it.

    The position then samples the density exp(−f). `ALIGN`, `ShOULD` and `QUICSORT` are made for these terms.

    Args:
        gamma: The friction: a number, an array that broadcasts to `x`, or a pytree that mirrors it.
        u: The inverse mass, in the same forms.
        grad_f: ∇f, as a function of `(x, args)`.

    Example:
        >>> import odesolve
        >>> drift = odesolve.UnderdampedLangevinDriftTerm(1.0, 2.0, lambda x, args: x)
        >>> [float(part) for part in drift.vf(0.0, (3.0, 1.0), None)]
        [1.0, -7.0]
    """

    gamma: PyTree
    u: PyTree
    grad_f: Callable[[PyTree, PyTree], PyTree]

    def __check_init__(self) -> None:
        require_function("grad_f", self.grad_f, "x", "args")

    def _gradient(self, x: PyTree, args: PyTree) -> PyTree:
        return conform(self.grad_f(x, args), x, "`grad_f`")

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> tuple[PyTree, PyTree]:
        x, v = position_and_velocity(y)
        parts = per_leaf("gamma", self.gamma, v), per_leaf("u", self.u, v), v, self._gradient(x, args)
        return v, jax.tree.map(lambda gamma, u, v, gradient: -gamma * v - u * gradient, *parts)

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> Scalar:
        return t1 - t0

    def prod(self, vf: PyTree, control: Scalar) -> PyTree:
        return jax.tree.map(lambda x: scale(control, jnp.asarray(x)), vf)


class UnderdampedLangevinDiffusionTerm(AbstractTerm):
    """The noise (0, √(2γu) dW) of a state `(x, v)`. `gamma` and `u` are the drift's, and `bm` has the shape of `x`."""

    gamma: PyTree
    u: PyTree
    control: AbstractBrownianPath

    def __init__(self, gamma: PyTree, u: PyTree, bm: AbstractBrownianPath) -> None:
        require_instance("bm", bm, AbstractBrownianPath, "VirtualBrownianTree(t0, t1, tol, shape, key)")
        self.gamma, self.u, self.control = gamma, u, bm

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
        _, v = position_and_velocity(y)
        parts = per_leaf("gamma", self.gamma, v), per_leaf("u", self.u, v), v
        return jax.tree.map(lambda gamma, u, v: jnp.broadcast_to(jnp.sqrt(2 * gamma * u), jnp.shape(v)), *parts)

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> PyTree:
        return self.control.evaluate(t0, t1, **kwargs)

    def prod(self, vf: PyTree, control: PyTree) -> tuple[PyTree, PyTree]:
        kick = jax.tree.map(jnp.multiply, vf, noise_like(control, vf))
        return zeros_like(kick), kick
