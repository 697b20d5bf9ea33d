"""An `Event` bound to a solve. Its conditions' elements are numbered in the order of the pytree's leaves."""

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
from .._core.closure import closure_convert
from .._core.direction import directed
from .._core.errors import InputError
from .._core.flow import branch, switch, when
from .._core.trees import cast, is_numeric, read_row, select, stop_gradient, widest_dtype
from .._core.types import Packed, PyTree, Scalar
from .._linalg.implicit import root_of
from .._solvers.stepper import Interval, Stepper
from .._terms.conform import conform
from .crossings import Sides, crossed, fires, first_index, moved, search, sides_at
from .events import Event, accepted_keywords, entries, mirror
from .kinks import with_slope_before_jump


class Hit(NamedTuple):
    index: Scalar  # Of the element that fired, or -1.
    t: Array
    inside: Scalar  # Whether it cuts the step short, or lies at a root at its end. Otherwise it is where the step ends.
    at_root: Scalar  # If inside and not at a root, a jump in the state carried it across zero as the step began.


class Found(NamedTuple):
    hit: Hit
    sides: Sides
    unresolved: Scalar
    is_nan: Scalar


def _residual(t: Array, condition: Partial) -> Array:
    return condition(t)


def _solve(t: Array, condition: Partial, b: Array) -> Array:
    """A condition that jumps across zero has no slope there, and its root no derivative."""
    slope = jax.grad(lambda t: condition(t))(t)
    return b * jnp.where(slope == 0, 0, 1 / jnp.where(slope == 0, 1, slope))


class Triggers:
    def __init__(self, event: Event, stepper: Stepper, keywords: dict[str, Any]) -> None:
        self.event, self.stepper, self.equation = event, stepper, stepper.equation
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
        self.locates = self.has_reals and (self.continues or event.root_finder is not None)
        if not sum(sizes):
            raise InputError("`cond_fn` must return at least one value, but it returned only empty arrays.")

    def _arguments(self, t: Scalar, y: Packed) -> tuple[Any, ...]:
        return directed(self.equation.direction, t), self.equation.layout.unpack(y), self.equation.args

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
        values = self._function(*(stop_gradient(arguments) if frozen else arguments))
        dtype = self._dtype if real else bool
        chosen = [cast(x.ravel(), dtype) for x, is_real in zip(values, self._is_real, strict=True) if is_real == real]
        return jnp.concatenate(chosen) if chosen else jnp.zeros(0, dtype)

    def stops(self, index: Scalar) -> Scalar:
        return (index >= 0) & (read_row(jnp.asarray(self._stops), jnp.maximum(index, 0)) if self.continues else True)

    def _true_boolean(self, t: Scalar, y: Packed, among: Any = True) -> Scalar:
        return (
            _numbered(self._booleans, first_index(self._values(t, y, False) & among))
            if len(self._booleans)
            else jnp.int32(-1)
        )

    def stopping_at_start(self, t: Scalar, y: Packed) -> Scalar:
        return self._true_boolean(t, y, self._stops[self._booleans])

    def first_sides(self, t: Array, y: Packed, length: Array) -> Sides:
        """A condition that starts at zero does not fire there."""
        sides = sides_at(self._values(t, y, True))
        at_root = sides.values == 0
        return (
            when(jnp.any(at_root), lambda _: self._leaving(t, y, length, sides, at_root, 0), sides)
            if self.has_reals
            else sides
        )

    def _leaving(self, t: Array, y: Packed, length: Array, sides: Sides, candidates: Array, residual: Scalar) -> Sides:
        """Those `candidates` that are at a root take the side to which the field is carrying them."""
        rate, values = self.stepper.rate(t, y), sides.values

        def change(span: Array) -> Array:
            return (
                self._values(t + span, [x + cast(span, x.dtype) * f for x, f in zip(y, rate, strict=True)], True)
                - values
            )

        near, far, farthest = (change(reach * length) for reach in (1e-3, 1, 1e3))
        heading = jnp.sign(jnp.where(near != 0, near, jnp.where(far != 0, far, farthest)))
        heading = jnp.where(jnp.isnan(heading), 0, heading)
        at_root = abs(values) <= jnp.maximum(2 * residual, 1e3 * float(jnp.finfo(values.dtype).eps) ** 0.8 * abs(near))
        signs = jnp.where(candidates, jnp.where(at_root, heading, jnp.sign(values)), sides.signs)
        leaving = candidates & at_root & (signs * values <= 0)
        return Sides(values, signs, jnp.where(leaving, signs * values, jnp.where(candidates, np.nan, sides.floors)))

    def sides_after(self, sides: Sides, fired: Scalar, t: Array, old: Packed, y: Packed, length: Array) -> Sides:
        """After the state has jumped from `old` to `y`. `fired` is the element whose effect that was, or -1."""
        # The search and the arrival round the interpolant differently, so each has its own residual.
        own, residual = self._reals == fired, jnp.maximum(abs(sides.values), abs(self._values(t, old, True)))
        return self._leaving(t, y, length, sides._replace(values=self._values(t, y, True)), own, residual)

    def find(
        self, step: Interval, y0: Packed, y1: Packed, stages: PyTree, before: Sides, sides: Sides, wanted: Scalar
    ) -> Found:
        """The first event of a step that starts with `sides`, which were `before` ahead of any jump."""
        no = jnp.array(False)
        found = Found(Hit(self._true_boolean(step.t1, y1), step.t1, no, no), sides, no, no)
        if not self.has_reals:
            return found
        interpolant, length = self.stepper.interpolant(step, y0, stages), step.t1 - step.t0

        def time(theta: Array) -> Array:
            return jnp.where(theta >= 1, step.t1, step.t0 + theta * length)

        def values_at(theta: Array) -> Array:
            return self._values(time(theta), self.stepper.interpolate(step, interpolant, time(theta)), True)

        at_once, at_root = jnp.int32(-1), ~no
        if sides is not before:
            at_once = first_index(fires(sides, sides.values, self._ways))
            at_root = (at_once < 0) | read_row(crossed(before, before.values), jnp.maximum(at_once, 0))
            sides = select(at_once < 0, moved(sides, sides.values), sides)
        eps = float(jnp.finfo(length.dtype).eps)
        precision = eps * jnp.maximum(abs(step.t1) / length, 1)
        theta, _, sides, index, unresolved = search(
            values_at, sides, self._ways, precision, wanted & (at_once < 0) & (length > 0)
        )
        index = jnp.where(at_once < 0, index, at_once)
        # A root a few floats short of the end would leave a step too short to take.
        t = time(jnp.where(1 - theta <= 16 * precision, jnp.ceil(theta), theta))
        located = jnp.array(self.locates)
        hit = Hit(_numbered(self._reals, index), t if self.locates else step.t1, located, located & at_root)
        return Found(select(index >= 0, hit, found.hit), sides, unresolved, jnp.any(jnp.isnan(sides.values)))

    def arrival(
        self, hit: Hit, step: Interval, y0: Packed, stages: PyTree, end: tuple[Array, Packed], replayed: bool
    ) -> tuple[Array, Packed]:
        """The time and state at which a step ends, if not at `end`. Once `replayed` they have their derivatives."""
        if not self.locates:
            return end

        def at_event() -> tuple[Array, Packed]:
            interpolant = self.stepper.interpolant(step, y0, stages)

            def state(t: Array) -> Packed:
                return list(self.stepper.interpolate(step, interpolant, t))

            if not replayed:
                t = jnp.where(hit.at_root, hit.t, step.t0)
                return t, state(t)
            approach = with_slope_before_jump(state, self.stepper.rate, hit.t, step)
            place = jnp.sum(self._reals < hit.index, dtype=np.int32)

            def condition(t: Array) -> Array:
                values = self._values(t, approach(t), True, frozen=False)
                return cast(jnp.sum(jnp.where(np.arange(len(values), dtype=np.int32) == place, values, 0)), t.dtype)

            root = root_of(_residual, _solve, hit.t, Partial(*closure_convert(condition, hit.t)))
            t = jnp.where(hit.at_root, root, step.t0)
            return t, approach(t)

        return branch(hit.inside, at_event, lambda: (end[0], list(end[1])))

    def apply(self, index: Scalar, t: Array, y: Packed) -> Packed:
        """The effect of element `index`, or nothing for -1."""

        def changed(effect: Callable[..., PyTree]) -> Packed:
            arguments = self._arguments(t, y)
            return self.equation.layout.pack(conform(effect(*arguments), arguments[1], "An event's `effect`"))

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
