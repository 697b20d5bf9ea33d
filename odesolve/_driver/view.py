"""A lifted DAE as the user sees it. Their functions, tolerances and results know nothing of its further unknowns."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.base import AbstractAdaptiveStepSizeController, AbstractStepSizeController, Adapted
from .._control.clip import ClipStepSizeController
from .._control.fixed import ConstantStepSize, StepTo
from .._control.pid import PIDController
from .._control.tolerance import per_component
from .._core.kinds import is_numeric
from .._core.overrides import keeps, replace_fields
from .._core.types import PyTree, Scalar
from .._events.event import Event, accepted_keywords
from .._paths.dense import ClippedInterpolation, DenseInterpolation
from .._terms.conform import conform
from .._terms.lifting import Lifted, lifted_terms
from .positivity import NEGATIVE
from .problem import Outcome, Problem
from .saveat import SaveAt, is_sub


class View:
    """That of a solve which is not lifted."""

    def state(self, u: PyTree) -> PyTree:
        return u

    def rows(self, tree: PyTree) -> PyTree:
        """`tree`, with the user's state in place of each array that is a stack of lifted ones."""
        return tree

    def flags(self, flags: PyTree) -> PyTree:
        return flags

    def outcome(self, outcome: Outcome) -> Outcome:
        return outcome


class _LiftedView(View):
    def __init__(self, lifted: Lifted, y0: PyTree) -> None:
        self._flat, self._size, self._y0 = lifted.flat, len(lifted.u0), y0

    def state(self, u: Array) -> PyTree:
        return self._flat.unravel_tree(u[: self._flat.size])

    def rows(self, tree: PyTree) -> PyTree:
        def of_stack(x: Array) -> PyTree:
            return self.state(x) if x.ndim == 1 else jax.vmap(of_stack)(x)

        return jax.tree.map(lambda x: of_stack(x) if x.shape[-1:] == (self._size,) else x, tree)

    def flags(self, flags: Array) -> PyTree:
        return self._flat.like_state(flags[: self._flat.components])

    def outcome(self, outcome: Outcome) -> Outcome:
        mask, ts, ys, indices = outcome.events
        stats = {name: self.flags(x) if name == NEGATIVE else x for name, x in outcome.stats.items()}
        dense = outcome.interpolation and self._dense(outcome.interpolation)
        return outcome._replace(interpolation=dense, events=(mask, ts, self.rows(ys), indices), stats=stats)

    def _dense(self, dense: DenseInterpolation) -> DenseInterpolation:
        dense = replace_fields(dense, infos=self.rows(dense.infos), y0_if_trivial=self.state(dense.y0_if_trivial))
        if not isinstance(dense, ClippedInterpolation):
            return dense
        clipping: Any = dense.clipping
        floors = self._flat.like_state(clipping.floors[: self._flat.components])
        return replace_fields(dense, clipping=replace_fields(clipping, mask=self.flags(clipping.mask), floors=floors))

    def tolerance(self, name: str, given: PyTree) -> PyTree:
        """The further unknowns get the loosest, which only scales them: no norm counts their error."""
        if is_numeric(given) and np.ndim(given) == 0:
            return given
        own = self._flat.spread(per_component(name, given, self._y0, self._flat.dtype))
        return jnp.concatenate([own, jnp.full(self._size - len(own), jnp.max(own))])

    def mask(self, given: PyTree) -> Array:
        return jnp.pad(
            per_component("nonnegative", given, self._y0, np.dtype(bool)), (0, self._size - self._flat.components)
        )

    def reading(self, fn: Callable[..., PyTree] | None) -> Any:
        return fn and (lambda t, u, args: fn(t, self.state(u), args))

    def changing(self, fn: Callable[..., PyTree], source: str) -> Callable[..., Array]:
        """The further unknowns stay, as guesses for the new start."""

        def effect(*given: Any) -> Array:
            *first, u, args = given
            new = conform(fn(*first, y := self.state(u), args), y, source)
            return jnp.concatenate([self._flat.ravel_tree(new), u[self._flat.size :]])

        return effect


class _Condition:
    def __init__(self, view: _LiftedView, fn: Callable[..., Any], keywords: dict[str, Any]) -> None:
        self._view, self._fn = view, functools.partial(fn, **accepted_keywords(fn, keywords))
        self.event = getattr(fn, "event", fn)  # It tells whether this tests for a steady state.

    def __call__(self, t: Scalar, u: Array, args: PyTree) -> Any:
        return self._fn(t, self._view.state(u), args)


def _event(view: _LiftedView, event: Event, keywords: dict[str, Any]) -> Event:
    effects: dict[int, Any] = {}

    def effect(fn: Any) -> Any:
        return effects.setdefault(id(fn), view.changing(fn, "An event's `effect`"))

    conditions = jax.tree.map(lambda fn: _Condition(view, fn, keywords), event.cond_fn, is_leaf=callable)
    return replace_fields(event, cond_fn=conditions, effect=jax.tree.map(effect, event.effect, is_leaf=callable))


def _saveat(view: _LiftedView, saveat: SaveAt) -> SaveAt:
    subs = jax.tree.map(lambda sub: replace_fields(sub, fn=view.reading(sub.fn)), saveat.subs, is_leaf=is_sub)
    return replace_fields(saveat, subs=subs, integrand=view.reading(saveat.integrand))


class _Viewing(AbstractStepSizeController):
    """A user's own controller."""

    inner: Any
    view: _LiftedView = eqx.field(static=True)

    def wrap(self, direction: Scalar) -> "_Viewing":
        return replace_fields(self, inner=self.inner.wrap(direction))

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: Array, dt0: Any, args: PyTree, *others: Any) -> Any:
        (func, error_order), view = others, self.view

        def of_state(_: PyTree, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
            return view.state(func(terms, t, view.changing(lambda *_: y, "The state")(y0, args), args))

        return self.inner.init(terms, t0, t1, view.state(y0), dt0, args, of_state, error_order)

    def adapt_step_size(self, t0: Scalar, t1: Scalar, y0: Array, y1: Array, args: PyTree, *others: Any) -> Adapted:
        y0, y1, error = self.view.rows((y0, y1, others[0]))
        return self.inner.adapt_step_size(t0, t1, y0, y1, args, error, *others[1:])


class _ViewingAdaptive(_Viewing, AbstractAdaptiveStepSizeController):
    rtol: PyTree
    atol: PyTree
    norm: Any


def _controller(view: _LiftedView, given: Any) -> Any:
    def is_plain(*kinds: type) -> bool:
        return any(keeps(given, kind, "init", "adapt_step_size") for kind in kinds)

    if is_plain(ClipStepSizeController):
        return replace_fields(given, controller=_controller(view, given.controller))
    if not isinstance(given, AbstractAdaptiveStepSizeController):
        return given if is_plain(ConstantStepSize, StepTo) else _Viewing(given, view)
    measure = {name: view.tolerance(name, getattr(given, name)) for name in ("rtol", "atol")}
    measure["norm"] = lambda error: given.norm(view.state(error))
    return replace_fields(given, **measure) if is_plain(PIDController) else _ViewingAdaptive(given, view, **measure)


def lifted_problem(problem: Problem) -> tuple[Problem, View]:
    if (lifted := lifted_terms(problem.terms, problem.args, problem.t0, problem.y0)) is None:
        return problem, View()
    view, impulses = _LiftedView(lifted, problem.y0), problem.impulses
    if impulses is not None:
        impulses = replace_fields(impulses, effect=view.changing(impulses.effect, "The `effect` of `impulses`"))
    new = problem._replace(
        terms=lifted.term,
        y0=lifted.u0,
        saveat=_saveat(view, problem.saveat),
        controller=_controller(view, problem.controller),
        event=problem.event and _event(view, problem.event, problem.keywords),
        impulses=impulses,
        nonnegative=None if problem.nonnegative is None else view.mask(problem.nonnegative),
    )
    return new, view
