"""Terms in solver time, as a solver's own `step` and a controller's `init` receive them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.direction import directed, is_forward
from .._core.overrides import keeps
from .._core.types import PyTree, Scalar
from .._paths.levy import traversed
from .base import AbstractTerm, MultiTerm, ODETerm, is_term


class Tally:
    """Counts evaluations of the vector field while a step is being traced."""

    def __init__(self) -> None:
        self.calls = 0

    def during(self, fn: Callable[[], Any]) -> tuple[Any, int]:
        before = self.calls
        return fn(), self.calls - before


class DirectedTerm(AbstractTerm):
    """`term`, for a solver whose time always increases."""

    term: AbstractTerm
    direction: Scalar
    tally: Tally | None = eqx.field(default=None, static=True)

    def _true(self, t: Scalar) -> Scalar:
        return t if is_forward(self.direction) else directed(self.direction, jnp.asarray(t))

    def _count(self) -> None:
        if self.tally is not None:
            self.tally.calls += 1

    def _interval(self, t0: Scalar, t1: Scalar) -> tuple[Scalar, Scalar]:
        t0, t1 = self._true(t0), self._true(t1)
        if is_forward(self.direction):
            return t0, t1
        return jnp.where(self.direction > 0, t0, t1), jnp.where(self.direction > 0, t1, t0)

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
        self._count()
        return self.term.vf(self._true(t), y, args)

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> PyTree:
        return traversed(self.direction, self.term.contr(*self._interval(t0, t1), **kwargs))

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        return self.term.prod(vf, control)

    def vf_prod(self, t: Scalar, y: PyTree, args: PyTree, control: PyTree) -> PyTree:
        self._count()
        return self.term.vf_prod(self._true(t), y, args, control)

    def is_vf_expensive(self, t0: Scalar, t1: Scalar, y: PyTree, args: PyTree) -> bool:
        return self.term.is_vf_expensive(*self._interval(t0, t1), y, args)


def direct(terms: PyTree, direction: Scalar, tally: Tally) -> PyTree:
    """Wrap each term, inside any `MultiTerm`. An evaluation of all the terms counts once, on the first."""
    unused = [tally]

    def wrap(term: AbstractTerm) -> AbstractTerm:
        if type(term) is MultiTerm:
            return MultiTerm(*map(wrap, term.terms))
        return DirectedTerm(term, direction, unused.pop() if unused else None)

    return jax.tree.map(wrap, terms, is_leaf=is_term)


def summands(terms: PyTree) -> list[AbstractTerm]:
    """Every term in a pytree of them, with each `MultiTerm` opened."""
    leaves = jax.tree.leaves(terms, is_leaf=is_term)
    return [part for term in leaves for part in (summands(term.terms) if type(term) is MultiTerm else [term])]


def undirect(terms: PyTree) -> tuple[PyTree, Scalar, Tally | None]:
    """The inverse of `direct`, for the terms that a user's solver passes on to a built-in one."""
    parts: list[Any] = summands(terms)
    if not (parts and all(isinstance(part, DirectedTerm) for part in parts)):
        return terms, 1, None

    def unwrap(term: Any) -> AbstractTerm:
        return MultiTerm(*map(unwrap, term.terms)) if type(term) is MultiTerm else term.term

    return jax.tree.map(unwrap, terms, is_leaf=is_term), parts[0].direction, parts[0].tally


def is_ode(terms: PyTree, *, in_any_time: bool = True) -> bool:
    """Whether every control is time and every product is a plain multiplication."""

    def check(term: AbstractTerm) -> bool:
        if isinstance(term, DirectedTerm):
            return (in_any_time or is_forward(term.direction)) and check(term.term)
        if type(term) is MultiTerm:
            return all(map(check, term.terms))
        return isinstance(term, ODETerm) and keeps(term, ODETerm, "contr", "prod", "vf_prod")

    return all(map(check, jax.tree.leaves(terms, is_leaf=is_term)))
