"""The term of an implicit equation."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import require_function, show
from .._core.errors import InputError
from .._core.kinds import is_numeric
from .._core.trees import cast, scale
from .._core.types import PyTree, Scalar
from .._linalg.pattern import as_sparsity
from .base import AbstractTerm


class ResidualTerm(AbstractTerm):
    """The implicit equation F(t, y, y′, args) = 0. Choose it when the rates are not written out, or not linearly.

    It may be a DAE of any index that its pattern shows. `Radau5` and `BDF` solve it, as do the `Rodas` methods.

    Args:
        residual: F(t, y, yp, args), where `yp` is like `y`. It returns an equation for each component of `y`, in any
            order and in any pytree.
        yp0: A guess at y′ at the start, like `y0`, to choose among several roots. By default it is zero.
        jacobian_sparsity: An array or SciPy sparse matrix that is nonzero wherever ∂F/∂y or ∂F/∂y′ can be. It is
            needed only if the pattern cannot be detected.

    Example:
        >>> from odesolve import PIDController, Radau5, ResidualTerm, diffeqsolve
        >>> term = ResidualTerm(lambda t, y, yp, args: yp**3 + yp - 2)
        >>> solution = diffeqsolve(term, Radau5(), 0, 3, None, 0.0, stepsize_controller=PIDController(1e-5, 1e-5))
        >>> round(float(solution.ys[0]), 4)
        3.0
    """

    residual: Callable[[Scalar, PyTree, PyTree, PyTree], PyTree]
    yp0: PyTree = None
    jacobian_sparsity: Any = eqx.field(default=None, kw_only=True, converter=as_sparsity, static=True)

    def __check_init__(self) -> None:
        require_function("residual", self.residual, "t", "y", "yp", "args")

    def equations(self, t: Scalar, y: PyTree, yp: PyTree, args: PyTree) -> PyTree:
        """The residual, in the form of `y`."""
        return _in_form_of(self.residual(t, y, yp, args), y)

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
        """−F at y′ = 0, which is f if F = M y′ − f, and vanishes at a steady state."""
        return jax.tree.map(jnp.negative, self.equations(t, y, jax.tree.map(jnp.zeros_like, y), args))

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> Scalar:
        return t1 - t0

    def prod(self, vf: PyTree, control: Scalar) -> PyTree:
        return jax.tree.map(functools.partial(scale, control), vf)


def _in_form_of(value: PyTree, y: PyTree) -> PyTree:
    parts, (leaves, structure) = jax.tree.leaves(value), jax.tree.flatten(y)
    if not (parts and all(map(is_numeric, parts))):
        hint = " Is a `return` missing?" if value is None else ""
        raise InputError(f"`residual` must return arrays, but it returned {show(value)}.{hint}")
    sizes, count = list(map(np.size, leaves)), sum(map(np.size, parts))
    if count != sum(sizes):
        raise InputError(
            f"`residual` must return an equation for each of the {sum(sizes)} components of `y0`, not {count}."
        )
    if list(map(np.size, parts)) != sizes:
        parts = jnp.split(jnp.concatenate([jnp.ravel(x) for x in parts]), np.cumsum(sizes)[:-1])
    if any(jnp.iscomplexobj(x) > jnp.iscomplexobj(leaf) for x, leaf in zip(parts, leaves, strict=True)):
        raise InputError("`residual` returned complex values for a real `y0`. Make it complex, as in `y0 + 0j`.")
    shaped: list[Array] = [
        cast(x, jnp.result_type(leaf)).reshape(jnp.shape(leaf)) for x, leaf in zip(parts, leaves, strict=True)
    ]
    return structure.unflatten(shaped)
