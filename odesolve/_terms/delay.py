"""The term of a delay equation."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import require_function, show
from .._core.errors import InputError
from .._core.kinds import is_numeric, is_traced
from .._core.trees import cast, scale
from .._core.types import PyTree, Scalar
from .base import AbstractTerm, MultiTerm, ODETerm
from .conform import conform
from .directed import summands


def as_delays(value: Any, source: str = "be") -> Any:
    leaves = jax.tree.leaves(value)
    is_plain = is_numeric(value) or (isinstance(value, list | tuple) and all(np.ndim(x) == 0 for x in leaves))
    if is_plain and leaves and all(map(is_numeric, leaves)):
        delays = jnp.asarray(value) if is_traced(*leaves) else np.asarray(value)
        if delays.ndim == 1 and delays.size and not np.iscomplexobj(delays) and delays.dtype != bool:
            return delays
    cure = " For one delay, write `[delay]`." if is_numeric(value) and np.ndim(value) == 0 else ""
    raise InputError(f"`delays` must {source} a one-dimensional array of real numbers, but got {show(value)}.{cure}")


def _as_delays_or_function(value: Any) -> Any:
    return value if callable(value) else as_delays(value)


class DelayTerm(AbstractTerm):
    """The term f(t, y, delayed, args) dt of a delay equation, where `delayed[j]` is the state at t − `delays[j]`.

    Solve it with any explicit or stiff method, forwards in time. It may stand in a `MultiTerm` beside `ODETerm`s.

    Args:
        vector_field: f(t, y, delayed, args). `delayed` is like `y`, with a leading axis over the delays in each leaf.
        delays: A one-dimensional array, or a function of `(t, y, args)` that gives one. A delay may be zero.
        history: A function of `(t, args)` for the state before `t0`. `y0` may differ from it.

    Example:
        >>> from odesolve import DelayTerm, PIDController, Tsit5, diffeqsolve
        >>> term = DelayTerm(lambda t, y, delayed, args: -delayed[0], [1.0], lambda t, args: 1.0)
        >>> solution = diffeqsolve(term, Tsit5(), 0, 2, None, 1.0, stepsize_controller=PIDController(1e-6, 1e-6))
        >>> round(float(solution.ys[0]), 4)
        -0.5
    """

    vector_field: Callable[[Scalar, PyTree, PyTree, PyTree], PyTree]
    delays: Any = eqx.field(converter=_as_delays_or_function)
    history: Callable[[Scalar, PyTree], PyTree]

    def __check_init__(self) -> None:
        require_function("vector_field", self.vector_field, "t", "y", "delayed", "args")
        require_function("history", self.history, "t", "args")
        if callable(self.delays):
            require_function("delays", self.delays, "t", "y", "args")

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
        raise InputError("A `DelayTerm` reads the past, which only `diffeqsolve` keeps. It cannot be stepped by hand.")

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> Scalar:
        return t1 - t0

    def prod(self, vf: PyTree, control: Scalar) -> PyTree:
        return jax.tree.map(lambda x: scale(control, x), vf)


def delay_terms(terms: PyTree) -> list[DelayTerm]:
    return [] if type(terms) is ODETerm else [x for x in summands(terms) if isinstance(x, DelayTerm)]


def delays_at(term: DelayTerm, t: Array, y: PyTree, args: PyTree) -> Array:
    return cast(as_delays(term.delays(t, y, args), "return") if callable(term.delays) else term.delays, t.dtype)


def history_at(term: DelayTerm, t: Array, like: PyTree, args: PyTree) -> PyTree:
    return conform(term.history(t, args), like, "`history`")


def with_past(terms: PyTree, delayed: Callable[[Array, PyTree], PyTree] | None = None) -> PyTree:
    """The `DelayTerm` as an `ODETerm` that reads `delayed(t, y)`. By default, that is its history."""
    if type(terms) is MultiTerm:
        return MultiTerm(*(with_past(term, delayed) for term in terms.terms))
    if not isinstance(terms, DelayTerm):
        return terms

    def field(t: Array, y: PyTree, args: PyTree) -> PyTree:
        if delayed is not None:
            return terms.vector_field(t, y, delayed(t, y), args)
        before = jax.vmap(lambda t: history_at(terms, t, y, args))(t - delays_at(terms, t, y, args))
        return terms.vector_field(t, y, before, args)

    return ODETerm(field)
