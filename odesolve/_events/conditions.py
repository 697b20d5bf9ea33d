"""The conditions and effects of an `Event`, bound to a solve. Elements are numbered in the order of the leaves."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .._core.avals import vary, varying_axes
from .._core.checks import show
from .._core.direction import directed
from .._core.errors import InputError
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import cast, is_numeric, read_row, select, stop_gradient, widest_dtype
from .._core.types import Packed, PyTree, Scalar
from .._linalg.implicit import root_of
from .._solvers.method import Interval, Method, Trial
from .._terms.conform import conform
from .._tracing.closure import closure_convert
from .._tracing.flow import branch, switch, when
from .crossings import Signs, crossed, fires, first_index, moved, search, signs_at
from .event import Event, accepted_keywords, entries, locates_roots, mirror, tests_steadiness
from .kinks import with_slope_before_jump

End = tuple[Array, Packed]
"""A time and the state then."""


class Hit(NamedTuple):
    index: Scalar  # Of the element that fired, or -1.
    t: Array
    inside: Scalar  # Whether it cuts the step short, or lies at a root at its end. Otherwise it is where the step ends.
    at_root: Scalar  # If inside and not at a root, a jump in the state carried it across zero as the step began.


class Seen(NamedTuple):
    """What the conditions carry from step to step."""

    signs: Signs
    count: Scalar  # Of the events so far.


class Found(NamedTuple):
    hit: Hit | None
    seen: Seen | None
    code: Scalar


def residual_of(t: Array, condition: Partial) -> Array:
    return condition(t)


def solved_by_slope(t: Array, condition: Partial, b: Array) -> Array:
    """A condition that jumps across zero has no slope there, and its root no derivative."""
    slope = jax.grad(lambda t: condition(t))(t)
    return b * jnp.where(slope == 0, 0, 1 / jnp.where(slope == 0, 1, slope))


class NoConditions:
    continues = has_reals = locates = False

    def init(self, first: Interval, y0: Packed) -> tuple[Seen | None, Scalar | None]:
        """What to carry, and the element that stops the solve before its first step, or -1."""
        return None, None

    def apply(self, index: Scalar, t: Array, y: Packed) -> Packed:
        """The effect of element `index`, or nothing for -1."""
        return list(y)

    def restart(self, seen: Any, step: Interval, fired: Scalar, old: Packed, y: Packed, length: Array) -> Any:
        """The signs after any jump from `old` to `y`, by the effect of the element `fired`, or -1 for another cause."""
        return None

    def locate(
        self, step: Interval, y0: Packed, trial: Trial, end: End, seen: Any, signs: Any, wanted: Scalar
    ) -> Found:
        """The first event in a step that starts with `signs`, up to its `end`."""
        return Found(None, None, SUCCESS)

    def arrival(self, hit: Any, step: Interval, y0: Packed, trial: Trial, end: End, replayed: bool) -> End:
        """Where a step ends: at `end`, or at an event before it. Once `replayed` that has its derivatives."""
        return end


class Conditions(NoConditions):
    def __init__(self, event: Event, method: Method, keywords: dict[str, Any]) -> None:
        self.event, self.equation = event, method.dynamics.equation
        self._dense, self._rate = method.dense, method.dynamics.rate
        self._conditions = [(fn, accepted_keywords(fn, keywords)) for fn in entries(event.cond_fn)]
        converted, self._constants = closure_convert(self._evaluate, self.equation.t0, self.equation.y0)
        self._function = jax.jit(lambda *arguments: converted(*arguments))
        self._shapes = [aval.shape for aval in converted.out_avals]
        sizes = list(map(math.prod, self._shapes))
        self._is_real = [aval.dtype != bool for aval in converted.out_avals]
        self._owners, is_real = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), np.repeat(self._is_real, sizes)
        self._reals, self._booleans = (np.flatnonzero(flags).astype(np.int32) for flags in (is_real, ~is_real))
        ways = [0 if way is None else 1 if way else -1 for way in entries(event.direction)]
        self._ways = np.repeat(ways, sizes)[self._reals]
        self._effects = entries(event.effect)
        self._stops = np.repeat([effect is None for effect in self._effects], sizes)
        self._dtype = widest_dtype([self.equation.t0, *(x.dtype for x in converted.out_avals if x.dtype != bool)])
        self.continues = not self._stops.all()
        self.has_reals = len(self._reals) > 0
        self.locates = self.has_reals and locates_roots(event)
        if not sum(sizes):
            raise InputError("`cond_fn` must return at least one value, but it returned only empty arrays.")

    def _arguments(self, t: Scalar, y: Packed) -> tuple[Any, ...]:
        return directed(self.equation.direction, t), self.equation.state(y), self.equation.args

    def _evaluate(self, t: Scalar, y: Packed) -> list[Array]:
        values = [fn(*self._arguments(t, y), **keywords) for fn, keywords in self._conditions]
        for value in values:
            if not (is_numeric(value) and jnp.isdtype(jnp.result_type(value), ("bool", "real floating"))):
                raise InputError(
                    f"`cond_fn` must return a boolean or real floating-point array, but got {show(value)}."
                )
        return [jnp.asarray(value) for value in values]

    def _values(self, t: Scalar, y: Packed, real: bool, frozen: bool = True) -> Array:
        arguments = self._constants, *vary((t, list(y)), varying_axes(self.equation.t0))
        return self._joined(self._function(*(stop_gradient(arguments) if frozen else arguments)), real)

    def _joined(self, values: list[Array], real: bool) -> Array:
        dtype = self._dtype if real else bool
        chosen = [cast(x.ravel(), dtype) for x, is_real in zip(values, self._is_real, strict=True) if is_real == real]
        return jnp.concatenate(chosen) if chosen else jnp.zeros(0, dtype)

    def _true_boolean(self, t: Scalar, y: Packed, among: Any = True) -> Scalar:
        return (
            _numbered(self._booleans, first_index(self._values(t, y, False) & among))
            if len(self._booleans)
            else jnp.int32(-1)
        )

    def init(self, first: Interval, y0: Packed) -> tuple[Seen, Scalar]:
        """A condition that starts at zero does not fire there."""
        t, length, y = stop_gradient((first.t0, first.t1 - first.t0, list(y0)))
        signs = signs_at(self._values(t, y, True))
        at_root = signs.values == 0
        if self.has_reals:
            signs = when(jnp.any(at_root), lambda old: self._leaving(t, y, length, old, at_root, 0), signs)
        return Seen(signs, jnp.int32(0)), self._true_boolean(t, y, self._stops[self._booleans])

    def _leaving(self, t: Array, y: Packed, length: Array, signs: Signs, candidates: Array, residual: Scalar) -> Signs:
        """Those `candidates` that are at a root take the side to which the field is carrying them."""
        rate, values = self._rate(t, y), signs.values

        def change(span: Array) -> Array:
            return (
                self._values(t + span, [x + cast(span, x.dtype) * f for x, f in zip(y, rate, strict=True)], True)
                - values
            )

        near, far, farthest = (change(reach * length) for reach in (1e-3, 1, 1e3))
        heading = jnp.sign(jnp.where(near != 0, near, jnp.where(far != 0, far, farthest)))
        heading = jnp.where(jnp.isnan(heading), 0, heading)
        at_root = abs(values) <= jnp.maximum(2 * residual, 1e3 * float(jnp.finfo(values.dtype).eps) ** 0.8 * abs(near))
        held = jnp.where(candidates, jnp.where(at_root, heading, jnp.sign(values)), signs.held)
        leaving = candidates & at_root & (held * values <= 0)
        return Signs(values, held, jnp.where(leaving, held * values, jnp.where(candidates, np.nan, signs.floors)))

    def restart(self, seen: Seen, step: Interval, fired: Scalar, old: Packed, y: Packed, length: Array) -> Signs:
        def after(signs: Signs) -> Signs:
            # The search and the arrival round the interpolant differently, so each has its own residual.
            t, own = step.t0, self._reals == fired
            residual = jnp.maximum(abs(signs.values), abs(self._values(t, old, True)))
            return self._leaving(t, y, length, signs._replace(values=self._values(t, y, True)), own, residual)

        return when(self.has_reals and step.after_jump, after, seen.signs)

    def locate(
        self, step: Interval, y0: Packed, trial: Trial, end: End, seen: Seen, signs: Signs, wanted: Scalar
    ) -> Found:
        no = jnp.array(False)
        hit, unresolved = Hit(self._true_boolean(*end), end[0], no, no), no
        if self.has_reals:
            root, signs, unresolved = self._first_root(step, y0, trial.stages, end[0], seen.signs, signs, wanted)
            hit = select(root.index >= 0, root, hit)
        hit = hit._replace(index=jnp.where(wanted, hit.index, -1), inside=hit.inside & wanted)
        fired = hit.index >= 0
        stops = read_row(jnp.asarray(self._stops), jnp.maximum(hit.index, 0)) if self.continues else True
        code = first_failure(SUCCESS, wanted & jnp.any(jnp.isnan(signs.values)), RESULTS.nonfinite_condition)
        code = first_failure(code, fired & stops, RESULTS.event_occurred)
        if self.continues:
            code = first_failure(code, fired & unresolved, RESULTS.events_piled_up)
        if self.continues and not self.event._drops_overflow:
            code = first_failure(code, fired & (seen.count >= self.event.max_events), RESULTS.max_events_reached)
        return Found(hit, Seen(signs, seen.count + cast(fired, np.int32)), code)

    def _first_root(
        self, step: Interval, y0: Packed, stages: PyTree, end: Array, before: Signs, signs: Signs, wanted: Scalar
    ) -> tuple[Hit, Signs, Scalar]:
        """Also whether it came back to its last root unseen. The signs were `before` ahead of any jump."""
        interpolant, length = self._dense.interpolant(step, y0, stages), end - step.t0

        def time(theta: Array) -> Array:
            return jnp.where(theta >= 1, end, step.t0 + theta * length)

        def values_at(theta: Array) -> Array:
            return self._values(time(theta), self._dense.evaluate(step, interpolant, time(theta)), True)

        at_once, at_root = jnp.int32(-1), jnp.array(True)
        if signs is not before:
            at_once = first_index(fires(signs, signs.values, self._ways))
            at_root = (at_once < 0) | read_row(crossed(before, before.values), jnp.maximum(at_once, 0))
            signs = select(at_once < 0, moved(signs, signs.values), signs)
        eps = float(jnp.finfo(length.dtype).eps)
        precision = eps * jnp.maximum(abs(end) / length, 1)
        theta, _, signs, index, unresolved = search(
            values_at, signs, self._ways, precision, wanted & (at_once < 0) & (length > 0)
        )
        index = jnp.where(at_once < 0, index, at_once)
        # A root a few floats short of the end would leave a step too short to take.
        t = time(jnp.where(1 - theta <= 16 * precision, jnp.ceil(theta), theta))
        located = jnp.array(self.locates)
        hit = Hit(_numbered(self._reals, index), t if self.locates else end, located, located & at_root)
        return hit, signs, unresolved

    def arrival(self, hit: Hit, step: Interval, y0: Packed, trial: Trial, end: End, replayed: bool) -> End:
        def at_event() -> End:
            interpolant = self._dense.interpolant(step, y0, trial.stages)

            def state(t: Array) -> Packed:
                return list(self._dense.evaluate(step, interpolant, t))

            if not replayed:
                t = jnp.where(hit.at_root, hit.t, step.t0)
                return t, state(t)
            approach = with_slope_before_jump(state, self._rate, hit.t, step)
            place = jnp.sum(self._reals < hit.index, dtype=np.int32)

            def condition(t: Array) -> Array:
                values = self._values(t, approach(t), True, frozen=False)
                return cast(jnp.sum(jnp.where(np.arange(len(values), dtype=np.int32) == place, values, 0)), t.dtype)

            root = root_of(residual_of, solved_by_slope, hit.t, Partial(*closure_convert(condition, hit.t)))
            t = jnp.where(hit.at_root, root, step.t0)
            return t, approach(t)

        return branch(self.locates and hit.inside, at_event, lambda: end)

    def slope(self, index: Scalar, t: Array, y: Packed, change: Packed) -> Array:
        """Of the real element `index` along a `change` of the state. For any other it is zero."""
        function = functools.partial(self._function, stop_gradient(self._constants), t)
        slopes = jax.jvp(lambda y: self._joined(function(y), True), (list(y),), (list(change),))[1]
        return jnp.sum(jnp.where(self._reals == index, slopes, 0))

    def is_steady(self, index: Scalar) -> Scalar:
        """Whether element `index` is a test for a steady state. It is a Python `False` if none is."""
        owners = [i for i, (fn, _) in enumerate(self._conditions) if tests_steadiness(fn)]
        return bool(owners) and jnp.any(np.flatnonzero(np.isin(self._owners, owners)).astype(np.int32) == index)

    def apply(self, index: Scalar, t: Array, y: Packed) -> Packed:
        def changed(effect: Callable[..., PyTree]) -> Packed:
            arguments = self._arguments(t, y)
            return self.equation.layout.pack(conform(effect(*arguments), arguments[1], "An event's `effect`"))

        if not self.continues:
            return list(y)
        distinct = list({id(effect): effect for effect in self._effects if effect is not None}.values())
        numbers = [next((i + 1 for i, x in enumerate(distinct) if x is effect), 0) for effect in self._effects]
        which = read_row(jnp.asarray(np.array([0, *np.array(numbers)[self._owners]], np.int32)), index + 1)
        return switch(which, [lambda: list(y), *(functools.partial(changed, x) for x in distinct)])

    def mask(self, index: Scalar) -> PyTree:
        flags = np.arange(len(self._owners), dtype=np.int32) == jnp.asarray(index)
        parts = lax.split(flags, list(map(math.prod, self._shapes)))
        return mirror(self.event, [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)])


def _numbered(numbers: np.ndarray, place: Scalar) -> Scalar:
    """The number of the element at `place` among the real or boolean ones, or -1."""
    if numbers[-1] == len(numbers) - 1:
        return place
    return jnp.where(place < 0, -1, read_row(jnp.asarray(numbers), jnp.maximum(place, 0)))
