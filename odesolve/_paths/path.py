"""The base class of everything that is a function of time."""

import abc
from typing import TYPE_CHECKING, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.types import PyTree, Scalar

Value = TypeVar("Value")


class AbstractPath(eqx.Module, Generic[Value]):
    """A function of time on `[t0, t1]`. Subclass it and define `evaluate`."""

    if not TYPE_CHECKING:  # A subclass may define them as properties, which a type checker would take for fields.
        t0: eqx.AbstractVar[Scalar]
        t1: eqx.AbstractVar[Scalar]

    @abc.abstractmethod
    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> Value:
        """The value at `t0`, or the increment from `t0` to `t1`. At a jump, `left` picks the earlier side."""

    def derivative(self, t: Scalar, left: bool = True) -> Value:
        """The derivative of `evaluate` at `t`."""
        t = as_time(t)
        return jax.jvp(lambda t: self.evaluate(t, left=left), (t,), (jnp.ones_like(t),))[1]


def as_time(t: Scalar) -> jax.Array:
    t = jnp.asarray(t)
    return t if jnp.issubdtype(t.dtype, jnp.floating) else t.astype(float)


def increment(start: PyTree, end: PyTree) -> PyTree:
    return jax.tree.map(jnp.subtract, end, start)
