"""Terms that a path drives: a Brownian motion, or data."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax import Array

from .._core.checks import require_function, show
from .._core.errors import InputError
from .._core.kinds import is_array, is_numeric
from .._core.trees import cast, widest_dtype
from .._core.types import PyTree, Scalar
from .._paths.path import AbstractPath
from .base import AbstractTerm, Control, Field, ODETerm
from .conform import conform

_DIAGONAL = "To drive each component by its own channel, return `lineax.DiagonalLinearOperator(values)`."


class FunctionPath(AbstractPath):
    """A control that is given as a function from `(t0, t1)` to its increment."""

    function: Callable[..., PyTree]

    @property
    def t0(self) -> float:
        return -math.inf

    @property
    def t1(self) -> float:
        return math.inf

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True, **kwargs: Any) -> PyTree:
        return self.function(t0, t1, **kwargs)

    def derivative(self, t: Scalar, left: bool = True) -> PyTree:
        t = jnp.asarray(t, jnp.result_type(t, float))
        return jax.jvp(lambda end: self.function(t, end), (t,), (jnp.ones_like(t),))[1]


def _is_operator(x: Any) -> bool:
    return isinstance(x, lx.AbstractLinearOperator)


def _product(vf: Any, control: PyTree) -> PyTree:
    if _is_operator(vf):
        shapes = [jax.tree.map(jnp.shape, x) for x in (vf.in_structure(), control)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"The operator of a `ControlTerm` takes shape {shapes[0]}, but its control has {shapes[1]}."
            )
        with jax.numpy_dtype_promotion("standard"):
            return vf.mv(control)
    dtype, rank = widest_dtype([vf, control]), jnp.ndim(control)
    vf, control = cast(vf, dtype), cast(control, dtype)
    if vf.shape[max(vf.ndim - rank, 0) :] != control.shape:
        raise InputError(
            f"The vector field of a `ControlTerm` must have the shape of the state followed by that of the control, "
            f"{control.shape}, but it has shape {vf.shape}. {_DIAGONAL}"
        )
    return jnp.tensordot(vf, control, rank, precision="highest") if rank else vf * control


def as_change_of(y: PyTree, product: PyTree) -> PyTree:
    """A term's product, which must not broadcast: that would turn a diagonal that was meant into one shared noise."""
    if [jnp.shape(x) for x in jax.tree.leaves(product)] != [jnp.shape(x) for x in jax.tree.leaves(y)]:
        came, expected = (jax.tree.map(jnp.shape, x) for x in (product, y))
        raise InputError(
            f"A term's vector field times its control has shape {came}, but the state has {expected}. In a "
            f"`ControlTerm`, return an array with the state's shape followed by the control's. {_DIAGONAL}"
        )
    return conform(product, y, "A term's product")


class ControlTerm(AbstractTerm[Field, Control]):
    """The term g(t, y, args) dx(t), for a Brownian motion or another path x.

    Args:
        vector_field: Returns g in one of three forms. An array has the state's shape followed by the control's. A
            Lineax operator maps the control to the state, and keeps structure such as a diagonal. A pytree like the
            state holds either, each for the matching part of a pytree control, or all for one array.
        control: An `AbstractPath`, or a function from `(t0, t1)` to the increment.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import ControlTerm, Tsit5, diffeqsolve
        >>> term = ControlTerm(lambda t, y, args: y, lambda t0, t1: jnp.sin(t1) - jnp.sin(t0))
        >>> round(float(diffeqsolve(term, Tsit5(), 0, jnp.pi / 2, 0.1, 1.0).ys[0]), 4)
        2.7183
    """

    vector_field: Callable[[Scalar, PyTree, PyTree], Field]
    control: AbstractPath

    def __init__(
        self, vector_field: Callable[[Scalar, PyTree, PyTree], Field], control: AbstractPath | Callable[..., Control]
    ) -> None:
        require_function("vector_field", vector_field, "t", "y", "args")
        if not isinstance(control, AbstractPath):
            if not callable(control) or isinstance(control, type):
                raise InputError(
                    "`control` must be a path, such as a `VirtualBrownianTree` or a `LinearInterpolation(ts, ys)`, "
                    f"or a function of `(t0, t1)`, but got {show(control)}."
                )
            require_function("control", control, "t0", "t1")
            control = FunctionPath(control)
        self.vector_field, self.control = vector_field, control

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> Any:
        value = self.vector_field(t, y, args)
        return jnp.asarray(value) if is_array(y) and isinstance(value, list | tuple) else value

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> Control:
        return self.control.evaluate(t0, t1, **kwargs)

    def prod(self, vf: Field, control: Control) -> PyTree:
        fields, structure = jax.tree.flatten(vf, is_leaf=_is_operator)
        if _is_operator(vf) or is_numeric(control):
            controls = [control] * len(fields)
        elif jax.tree.structure(control) == structure or all(map(_is_operator, fields)):
            controls = structure.flatten_up_to(control)
        else:
            raise InputError(
                f"The vector field of a `ControlTerm` must be a Lineax operator or a pytree like its control, "
                f"{jax.tree.structure(control)}, but it is {structure}."
            )
        return structure.unflatten(list(map(_product, fields, controls)))

    def vf_prod(self, t: Scalar, y: PyTree, args: PyTree, control: Control) -> PyTree:
        return as_change_of(y, self.prod(self.vf(t, y, args), control))

    def to_ode(self) -> ODETerm:
        """The term g(t, y, args) x′(t) dt. Choose it for a smooth control: solvers then keep their full order."""
        return ODETerm(_AlongPath(self))


class _AlongPath(eqx.Module):
    term: ControlTerm

    def __call__(self, t: Array, y: PyTree, args: PyTree) -> PyTree:
        return self.term.vf_prod(t, y, args, self.term.control.derivative(t))


class _Diagonal(eqx.Module):
    vector_field: Callable[[Scalar, PyTree, PyTree], PyTree]

    def __call__(self, t: Array, y: PyTree, args: PyTree) -> lx.DiagonalLinearOperator:
        return lx.DiagonalLinearOperator(self.vector_field(t, y, args))


def WeaklyDiagonalControlTerm(
    vector_field: Callable[[Scalar, PyTree, PyTree], PyTree], control: AbstractPath | Callable[..., PyTree]
) -> ControlTerm:
    """A `ControlTerm` whose field multiplies the control elementwise. Deprecated, as in Diffrax."""
    require_function("vector_field", vector_field, "t", "y", "args")
    warnings.warn(f"`WeaklyDiagonalControlTerm` is deprecated. Use `ControlTerm`. {_DIAGONAL}", stacklevel=2)
    return ControlTerm(_Diagonal(vector_field), control)
